"""Environments that come with keras_noisy, and the way to add another kind."""

from keras_noisy._common.tables import (
    as_rows,
    decode_categories,
    in_order_of,
    pick_column,
    read_numbers,
    row_of,
)
from keras_noisy.envs._ale_stepper import AleStepper
from keras_noisy.envs._atari import atari
from keras_noisy.envs._checks import (
    Fault,
    NotFiniteError,
    discrete_range,
    read_masks,
    read_outcomes,
    read_reward,
    require_legal,
)
from keras_noisy.envs._deep_sea import DeepSea
from keras_noisy.envs._games import Game, GameStepper, Turn
from keras_noisy.envs._infos import SUCCESS, EpisodeInfos
from keras_noisy.envs._list_stepper import ListStepper
from keras_noisy.envs._opening import open_stepper, portable, register_stepper
from keras_noisy.envs._row_stepper import RowStepper
from keras_noisy.envs._spaces import MASK, Leaf, Spaces, View
from keras_noisy.envs._step_checker import StepChecker
from keras_noisy.envs._stepper import Outcome, Stepper, reported_return
from keras_noisy.envs._vector_stepper import VectorStepper

__all__ = ["DeepSea", "RowStepper", "atari", "register_stepper"]


def __dir__() -> list[str]:
    return __all__
