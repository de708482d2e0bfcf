"""Random choices among discrete actions."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._strategy import Context, Needs, Strategy


@register
class EpsilonGreedy(Strategy):
    """Takes a random legal action with probability `epsilon`.

    Args:
        epsilon: A number, or `(step, value)` points joined by straight lines.

    Examples:
        >>> kn.exploration.EpsilonGreedy([(0, 1.0), (1000, 0.0)]).logs(step=250)
        {'epsilon': 0.75}
    """

    needs = Needs(Discrete)
    epsilon = Scheduled(0, 1)
    _epsilon: Schedule
    _config_names = ("epsilon",)

    def __init__(self, epsilon: ScheduleLike) -> None:
        self.epsilon = epsilon

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        epsilon, random = self._epsilon(context.step), context.rng.random
        for env in range(context.num_envs):  # For a few environments, faster than arrays.
            if random() < epsilon:
                legal = () if context.mask is None else context.mask[env].nonzero()[0]
                choices: Any = legal if len(legal) else range(context.action_size)
                actions = actions.copy()
                actions[env] = choices[int(random() * len(choices))]
        return actions

    def logs(self, step: int) -> dict[str, float]:
        return {"epsilon": self._epsilon(step)}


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
    _config_names = ("temperature",)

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
