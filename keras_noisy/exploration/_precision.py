"""Action noise shaped by NAF's own advantage function."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._strategy import Context, Needs, Strategy


@register
class PrecisionNoise(Strategy):
    """Adds normal noise of covariance `scale * inverse(L L^T)`, for NAF's Cholesky factor `L`.

    The noise is widest in the directions in which Q falls least.

    Args:
        scale: A number, or `(step, value)` points.
    """

    needs = Needs(Box, ("cholesky",))
    scale = Scheduled()
    _scale: Schedule

    def __init__(self, scale: ScheduleLike) -> None:
        self.scale = scale

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        normal = context.rng.standard_normal((*actions.shape, 1))
        offset = np.linalg.solve(context.outputs["cholesky"].swapaxes(1, 2), normal)[..., 0]
        return actions + self._scale(context.step) ** 0.5 * offset

    def logs(self, step: int) -> dict[str, float]:
        return {"precision_noise_scale": self._scale(step)}

    def get_config(self) -> dict[str, Any]:
        return {"scale": self.scale}
