"""The agents' maths, as pure functions that return one value for each example."""

from keras_noisy.losses._distributional import categorical_loss, project, quantile_loss
from keras_noisy.losses._imitation import (
    any_good_action_loss,
    max_advantage_loss,
    single_action_loss,
)
from keras_noisy.losses._td import (
    best_action,
    huber,
    mask_illegal,
    select,
    td_target,
    weighted_mean,
)

__all__ = [
    "any_good_action_loss",
    "best_action",
    "categorical_loss",
    "huber",
    "mask_illegal",
    "max_advantage_loss",
    "project",
    "quantile_loss",
    "select",
    "single_action_loss",
    "td_target",
    "weighted_mean",
]
