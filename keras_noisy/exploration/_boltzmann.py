"""Softmax exploration."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._strategy import Context, Needs, Strategy


@register
class Boltzmann(Strategy):
    """Draws a legal action from `softmax(Q / temperature)`.

    It sets aside the choice of a strategy before it, so put it first in a list.

    Args:
        temperature: In the units of Q; 0 is greedy. A number, or `(step, value)` points.
    """

    needs = Needs(Discrete, ("values",))
    temperature = Scheduled()
    _temperature: Schedule

    def __init__(self, temperature: ScheduleLike) -> None:
        self.temperature = temperature

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        # The largest of Gumbel-perturbed values is a softmax draw, and nothing can overflow.
        values = context.outputs["values"]
        scores = values + self._temperature(context.step) * context.rng.gumbel(size=values.shape)
        if context.mask is not None:
            scores[~context.mask] = -np.inf
        return scores.argmax(-1)

    def logs(self, step: int) -> dict[str, float]:
        return {"temperature": self._temperature(step)}

    def get_config(self) -> dict[str, Any]:
        return {"temperature": self.temperature}
