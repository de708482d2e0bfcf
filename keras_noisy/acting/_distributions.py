"""What a policy network's outputs mean: a distribution for each kind of action space."""

import itertools
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy.envs import Actions
from keras_noisy.exploration import Context, Strategy

Tensor = Any

# Draws for many steps are made in one go, up to this many values.
_VALUES_A_DRAW = 4096
# The tolerance for being at a bound, since converting to the environment's units and back rounds.
_ROUNDING = 1e-5


class Categorical:
    """A softmax over the legal actions, or one for each entry of a `MultiDiscrete`.

    An entry of a `MultiBinary` has one output, the logit of 1 against 0.
    """

    def __init__(self, actions: Actions) -> None:
        self._single, self._binary = actions.discrete, actions.binary
        ends = list(itertools.accumulate(actions.choices))
        self._parts = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        logits = self._logits(outputs, mask)
        return {"action": self.best(logits), "logits": logits}

    def best(self, scores: Tensor) -> Tensor:
        """Returns the action with the highest of `(B, A)` scores."""
        if self._binary:
            return ops.cast(scores[:, 1::2] > scores[:, ::2], "int32")
        best = [losses.best_action(part) for part in self._split(scores)]
        return best[0] if self._single else ops.stack(best, -1)

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        entries = [ops.reshape(action, (-1,))]
        entries = entries if self._single or self._binary else ops.unstack(action, axis=1)
        parts = self._split(self._logits(outputs, mask))
        return self._total(map(losses.categorical_log_probability, parts, entries))

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        parts = self._split(self._logits(outputs, mask))
        return self._total(map(losses.categorical_entropy, parts))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=shape).astype(np.float32)

    def sample(self, outputs: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        scores = outputs["logits"] + drawn  # The Gumbel-max trick.
        if self._single:
            return scores.argmax(-1)
        if self._binary:
            return scores.reshape(len(scores), -1, 2).argmax(-1)
        return np.stack([scores[:, part].argmax(-1) for part in self._parts], -1)

    def _logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if self._binary:
            pairs = ops.stack([ops.zeros_like(outputs), outputs], -1)
            outputs = ops.reshape(pairs, (-1, 2 * len(self._parts)))
        return losses.mask_illegal(outputs, mask)

    def _split(self, logits: Tensor) -> list[Tensor]:
        if self._binary:  # As one batch, since there may be hundreds of entries.
            return [ops.reshape(logits, (-1, 2))]
        return [logits] if self._single else [logits[:, part] for part in self._parts]

    def _total(self, values: Iterable[Tensor]) -> Tensor:
        total = sum(values)
        return ops.sum(ops.reshape(total, (-1, len(self._parts))), -1) if self._binary else total


class Gaussian(keras.layers.Layer):
    """A diagonal Gaussian around the outputs. Its deviation is learned, and ignores the state."""

    def __init__(self, actions: Actions, log_stddev: float, dtype: str) -> None:
        super().__init__(name="gaussian", dtype=dtype)
        self._low, self._high = actions.low + _ROUNDING, actions.high - _ROUNDING
        start = keras.initializers.Constant(log_stddev)
        self.log_stddev = self.add_weight(
            name="log_stddev", shape=(actions.size,), initializer=start
        )
        self.built = True

    def decide(self, outputs: Tensor, mask: None) -> dict[str, Tensor]:
        return {"action": outputs, "stddev": ops.exp(self.log_stddev)}

    def log_probability(self, outputs: Tensor, action: Tensor, mask: None) -> Tensor:
        bounds = self._low, self._high
        return losses.gaussian_log_probability(outputs, self.log_stddev, action, *bounds)

    def entropy(self, outputs: Tensor, mask: None) -> Tensor:
        log_stddev = ops.cast(self.log_stddev, outputs.dtype)
        return losses.gaussian_entropy(ops.zeros_like(outputs) + log_stddev)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def sample(self, outputs: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        return outputs["action"] + outputs["stddev"] * drawn


class PolicySampling(Strategy):
    """Draws each action from the policy, in place of its most likely one."""

    def __init__(self, distribution: Categorical | Gaussian) -> None:
        self._draw, self._sample = distribution.draw, distribution.sample

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        memory = context.memory(self)
        if not memory.get("drawn"):
            rows, size = context.num_envs, context.action_size
            steps = max(1, _VALUES_A_DRAW // (rows * size))
            memory["drawn"] = list(self._draw(context.rng, (steps, rows, size)))
        return self._sample(context.outputs, memory["drawn"].pop())
