"""An action that is one choice among several."""

import numpy as np
from gymnasium import spaces

from keras_noisy.actions._categorical import Categorical
from keras_noisy.actions._choices import ChoiceActions
from keras_noisy.actions._distribution import Distribution


class DiscreteActions(ChoiceActions):
    """A `Discrete` space. The network's form is `(B,)`."""

    space_class = spaces.Discrete
    discrete = True
    description = "Discrete actions"
    suitable_agents = "`kn.agents.DQN` or `PPO`"

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space, shape=(), counts=space.n, first=space.start)
        self._starts_at_zero = bool(space.start == 0)

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return isinstance(space, spaces.Discrete)

    def to_list(self, actions: np.ndarray) -> list[int]:
        if self._starts_at_zero:
            return actions.tolist()
        return self.to_env(actions).tolist()

    def imitation_distribution(self) -> Distribution:
        return Categorical()
