"""Noisy layers and fast reinforcement-learning agents for TensorFlow 2 and Keras 3."""

__version__ = "0.3.0"

from keras_noisy import (
    agents,
    callbacks,
    distributed,
    envs,
    exploration,
    layers,
    losses,
    planning,
    plots,
    replay,
    stats,
)
from keras_noisy.feeds import Rollout
from keras_noisy.imitation import Problem
from keras_noisy.replay import Dataset, Transition
from keras_noisy.training import Interaction

__all__ = [
    "Dataset",
    "Interaction",
    "Problem",
    "Rollout",
    "Transition",
    "agents",
    "callbacks",
    "distributed",
    "envs",
    "exploration",
    "layers",
    "losses",
    "planning",
    "plots",
    "replay",
    "stats",
]


def __dir__() -> list[str]:
    return __all__
