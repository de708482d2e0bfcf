"""The agents' maths, as pure functions that return one value for each example."""

from keras_noisy.losses._distributional import categorical_loss, project, quantile_loss
from keras_noisy.losses._imitation import (
    any_good_action_loss,
    max_advantage_loss,
    single_action_loss,
)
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
    conservative_penalty,
    huber,
    mask_illegal,
    munchausen_bonus,
    select,
    soft_bonus,
    td_target,
    weighted_mean,
)

__all__ = [
    "any_good_action_loss",
    "best_action",
    "categorical_entropy",
    "categorical_log_probability",
    "categorical_loss",
    "clipped_policy_loss",
    "conservative_penalty",
    "discounted_returns",
    "gaussian_entropy",
    "gaussian_log_probability",
    "generalized_advantages",
    "huber",
    "mask_illegal",
    "max_advantage_loss",
    "munchausen_bonus",
    "policy_gradient_loss",
    "project",
    "quantile_loss",
    "select",
    "single_action_loss",
    "standardize",
    "td_target",
    "weighted_mean",
]


def __dir__() -> list[str]:
    return __all__
