"""The agents' maths, as pure functions that return one value for each example."""

from keras_noisy.losses._distributional import categorical_loss, project, quantile_loss
from keras_noisy.losses._policy import (
    categorical_entropy,
    categorical_log_probability,
    clipped_policy_loss,
    gaussian_entropy,
    gaussian_log_probability,
    policy_gradient_loss,
)
from keras_noisy.losses._returns import discounted_returns, generalized_advantages, standardize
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
    "categorical_entropy",
    "categorical_log_probability",
    "categorical_loss",
    "clipped_policy_loss",
    "discounted_returns",
    "gaussian_entropy",
    "gaussian_log_probability",
    "generalized_advantages",
    "huber",
    "mask_illegal",
    "policy_gradient_loss",
    "project",
    "quantile_loss",
    "select",
    "standardize",
    "td_target",
    "weighted_mean",
]
