"""Environments that come with keras_noisy."""

from keras_noisy.envs._atari import atari
from keras_noisy.envs._checks import (
    Fault,
    NotFiniteError,
    read_masks,
    read_outcomes,
    read_reward,
    require_legal,
)
from keras_noisy.envs._deep_sea import DeepSea
from keras_noisy.envs._opening import open_stepper
from keras_noisy.envs._reports import Reports
from keras_noisy.envs._spaces import MASK, Leaf, Spaces, View
from keras_noisy.envs._stepper import ListStepper, Stepper, reported_return
from keras_noisy.envs._tables import as_rows, in_order_of, pick_column, read_numbers

__all__ = ["DeepSea", "atari"]


def __dir__() -> list[str]:
    return __all__
