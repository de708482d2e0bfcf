"""An action of several entries, each 0 or 1."""

import math
from typing import Any

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from keras_noisy import losses
from keras_noisy.actions._categorical import Categorical
from keras_noisy.actions._choices import ChoiceActions
from keras_noisy.actions._distribution import Distribution
from keras_noisy.layers import layers_by_path

Tensor = Any


class MultiBinaryActions(ChoiceActions):
    """A `MultiBinary` space. The network's form is `(B, entries)`.

    A mask has two columns for each entry. A policy network has one output: the logit of 1.
    """

    space_class = spaces.MultiBinary
    description = "MultiBinary actions"
    suitable_agents = "`kn.agents.DQN` or `PPO`"

    def __init__(self, space: spaces.MultiBinary) -> None:
        entries = math.prod(space.shape)
        super().__init__(space, shape=(entries,), counts=[2] * entries, first=[0] * entries)
        self.policy_size = entries

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return isinstance(space, spaces.MultiBinary)

    def signature(self) -> object:
        # MultiBinary(3) and MultiBinary((3,)) do not compare equal.
        return self.space.shape

    def adopt_network(self, network: keras.Model) -> None:
        last_layer = list(layers_by_path(network).values())[-1]
        if getattr(last_layer, "activation", None) is keras.activations.sigmoid:
            raise ValueError(
                f"'{network.name}' ends in a sigmoid, but the agent needs logits for "
                f"{self.space}. Remove the sigmoid from its last layer."
            )

    def imitation_distribution(self) -> Distribution:
        return Bernoulli(self.policy_size)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns each entry's probability of 1."""
        return super().probabilities(logits)[:, 1::2]


class Bernoulli(Categorical):
    """A softmax over 0 and 1 for each entry. The entries form one batch, as there may be many."""

    def __init__(self, entries: int) -> None:
        self._entries = entries

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        pairs = ops.stack([ops.zeros_like(outputs), outputs], -1)
        return losses.mask_illegal(ops.reshape(pairs, (-1, 2 * self._entries)), mask)

    def best(self, scores: Tensor) -> Tensor:
        return ops.cast(scores[:, 1::2] > scores[:, ::2], "int32")

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        scores = decided["logits"] + drawn
        return scores.reshape(len(scores), -1, 2).argmax(-1)

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        taken = ops.reshape(action, (-1,))
        pairs = ops.reshape(self.logits(outputs, mask), (-1, 2))
        return self._sum_over_entries(losses.categorical_log_probability(pairs, taken))

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        pairs = ops.reshape(self.logits(outputs, mask), (-1, 2))
        return self._sum_over_entries(losses.categorical_entropy(pairs))

    def _sum_over_entries(self, values: Tensor) -> Tensor:
        return ops.sum(ops.reshape(values, (-1, self._entries)), -1)
