"""Epsilon-greedy exploration."""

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

    def get_config(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}
