"""Gaussian noise on continuous actions."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._strategy import Context, Needs, Strategy


@register
class GaussianNoise(Strategy):
    """Adds independent normal noise to a continuous action.

    Args:
        stddev: In the network's units, in which a finite range is [-1, 1]. A number, or
            `(step, value)` points.
    """

    needs = Needs(Box)
    stddev = Scheduled()
    _stddev: Schedule

    def __init__(self, stddev: ScheduleLike) -> None:
        self.stddev = stddev

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        return actions + context.rng.normal(0, self._stddev(context.step), actions.shape)

    def logs(self, step: int) -> dict[str, float]:
        return {"action_noise_stddev": self._stddev(step)}

    def get_config(self) -> dict[str, Any]:
        return {"stddev": self.stddev}
