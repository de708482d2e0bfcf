"""An action of several entries, each one choice among several."""

from typing import Any

import numpy as np
from gymnasium import spaces
from keras import ops

from keras_noisy import losses
from keras_noisy.actions._categorical import Categorical
from keras_noisy.actions._choices import ChoiceActions
from keras_noisy.actions._distribution import Distribution

Tensor = Any


class MultiDiscreteActions(ChoiceActions):
    """A `MultiDiscrete` space. The network's form is `(B, entries)`."""

    space_class = spaces.MultiDiscrete
    description = "MultiDiscrete actions"
    suitable_agents = "`kn.agents.DQN` or `PPO`"

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        super().__init__(space, shape=(space.nvec.size,), counts=space.nvec, first=space.start)

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return isinstance(space, spaces.MultiDiscrete)

    def imitation_distribution(self) -> Distribution:
        return MultiCategorical(self)


class MultiCategorical(Categorical):
    """An independent softmax for each entry."""

    def __init__(self, actions: ChoiceActions) -> None:
        self._columns = [
            slice(start, start + count)
            for start, count in zip(actions.starts.tolist(), actions.choices, strict=True)
        ]

    def best(self, scores: Tensor) -> Tensor:
        return ops.stack([losses.best_action(entry) for entry in self.split(scores)], -1)

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        scores = decided["logits"] + drawn
        return np.stack([entry.argmax(-1) for entry in self.split(scores)], -1)

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        taken = ops.unstack(action, axis=1)
        logits = self.split(self.logits(outputs, mask))
        return sum(map(losses.categorical_log_probability, logits, taken))

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return sum(map(losses.categorical_entropy, self.split(self.logits(outputs, mask))))

    def split(self, scores: Tensor) -> list[Tensor]:
        """Returns the scores of each entry's choices."""
        return [scores[:, columns] for columns in self._columns]
