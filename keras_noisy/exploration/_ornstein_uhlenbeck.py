"""Noise on continuous actions that drifts over an episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.schedule import ScheduleLike
from keras_noisy.exploration._gaussian import GaussianNoise
from keras_noisy.exploration._strategy import Context


@register
class OrnsteinUhlenbeck(GaussianNoise):
    """Adds `x` to a continuous action, where `x = (1 - theta) x + stddev z` starts at 0.

    Args:
        stddev: As in `GaussianNoise`.
        theta: How fast `x` returns to 0.
    """

    def __init__(self, stddev: ScheduleLike, theta: float = 0.15) -> None:
        super().__init__(stddev)
        self.theta = checks.number("theta", theta, 0, 1)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        shape = (context.num_envs, context.action_size)
        context.memory(self).setdefault("drift", np.zeros(shape))[list(envs)] = 0

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        memory = context.memory(self)
        memory["drift"] = super().choose(context, (1 - self.theta) * memory["drift"])
        return actions + memory["drift"]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"theta": self.theta}
