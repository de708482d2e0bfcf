"""A softmax over the legal choices of each entry of an action."""

from typing import Any

import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy.actions._distribution import Distribution

Tensor = Any


class Categorical(Distribution):
    """A softmax for an action that is one choice. Its subclasses have several entries."""

    # The bonus stops a softmax from collapsing early.
    entropy_coef = 0.01

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Returns `(B, A)` logits, in which illegal choices are very low."""
        return losses.mask_illegal(outputs, mask)

    def best(self, scores: Tensor) -> Tensor:
        """Returns the action with the highest of `(B, A)` scores."""
        return losses.best_action(scores)

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        logits = self.logits(outputs, mask)
        return {"action": self.best(logits), "logits": logits}

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # The largest sum of a logit and Gumbel noise is a sample of the softmax.
        return rng.gumbel(size=shape).astype(np.float32)

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        return (decided["logits"] + drawn).argmax(-1)

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        action = ops.reshape(action, (-1,))
        return losses.categorical_log_probability(self.logits(outputs, mask), action)

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return losses.categorical_entropy(self.logits(outputs, mask))

    def imitation_loss(self, outputs: Tensor, labels: Any, mask: Tensor | None) -> Tensor:
        return -self.log_probability(outputs, self.best(-labels.costs), mask)
