"""The agents' maths, as pure functions that return one value for each example."""

from keras_noisy.losses._distributional import categorical_loss, project, quantile_loss
from keras_noisy.losses._td import (
    best_action,
    huber,
    mask_illegal,
    select,
    td_target,
    weighted_mean,
)

__all__ = [
    "best_action",
    "categorical_loss",
    "huber",
    "mask_illegal",
    "project",
    "quantile_loss",
    "select",
    "td_target",
    "weighted_mean",
]
