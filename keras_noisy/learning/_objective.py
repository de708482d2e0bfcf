"""What an algorithm minimises, and how the values that its loss returns are read."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.learning._step import Step
from keras_noisy.runtime import Tensors


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss, the weights that it trains, and how often.

    An update runs the objectives in order, each on the weights that the one before left. Each has
    its own optimizer state. The regularizers of the networks that it trains are added to its loss.

    Attributes:
        name: With several objectives, each is logged as `NAME_loss`.
        loss: `loss(batch, step)` returns a scalar or a value for each example, `(B,)`, or a dict
            with that under `"loss"`. Its other entries are logged as means, except these:
            `"priority"`, `(B,)`, is for a prioritized replay; a true `"stop"` ends a rollout's
            updates; and a name that starts with `_` reaches `after_updates` alone.
        trains: Names of networks, or layers, or variables. `None` is every trainable weight.
        every: It runs in one update of this many.
        learning_rate_scale: Its learning rate, as a multiple of that of `agent.optimizer`.
        raw_rewards: Whether its rewards stay in the environment's units. Otherwise they are
            divided by `step.return_scale`.
    """

    name: str
    loss: Callable[[Any, Step], Any]
    trains: Sequence[Any] | None = None
    every: int = 1
    learning_rate_scale: float = 1.0
    raw_rewards: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier() and callable(self.loss)):
            raise ValueError(
                "An objective takes a one-word name and a function `loss(batch, step)`. "
                f"Received: {self.name!r} and {self.loss!r}"
            )
        if not isinstance(self.trains, list | tuple | None):
            raise TypeError(f"`trains` must be a list or None. Received: trains={self.trains!r}")
        checks.integer("every", self.every)
        checks.number("learning_rate_scale", self.learning_rate_scale)


class Minibatch(NamedTuple):
    """What a feed makes of one update's tensors.

    Attributes:
        batch: What a loss gets.
        weight: Each example's part in a loss, `(B,)`, or `None` if only scalars are taken.
        share: How much of a whole update this is, which scales the regularizers too.
    """

    batch: Any
    weight: Any = None
    share: Any = 1.0


class Batching(Protocol):
    """The side of a feed that an update uses. `Feed` describes it."""

    prioritized: bool

    def example(self) -> Any: ...
    def prepare(self, shared: Tensors, step: Step) -> Tensors: ...
    def minibatch(self, tensors: Tensors) -> Minibatch: ...


def evaluate(objective: Objective, minibatch: Minibatch, step: Step) -> Tensors:
    """Calls a loss. Every result is then a scalar, except "priority"."""
    returned, weight = objective.loss(minibatch.batch, step), minibatch.weight
    results = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if results.get("loss") is None:
        raise ValueError(
            f'The objective {objective.name!r} must return a loss, or a dict with "loss". '
            f"Received: {returned!r:.200}"
        )
    allowed = [()] if weight is None else [(), tuple(weight.shape)]
    for name, value in results.items():
        results[name] = value = tf.convert_to_tensor(value)
        if tuple(value.shape) not in allowed or (name == "priority" and not value.shape.rank):
            wanted = allowed[-1] if name == "priority" else " or ".join(map(str, allowed))
            raise ValueError(
                f"The {name!r} of the objective {objective.name!r} must have shape {wanted}. A "
                f"`Dense(1)` gives (B, 1): take `[:, 0]`. Received: shape {tuple(value.shape)}"
            )
        if value.shape.rank and name != "priority":
            value = value if value.dtype.is_floating else tf.cast(value, tf.float32)
            parts = tf.cast(weight, value.dtype)
            total = tf.reduce_sum(value * parts)
            results[name] = total if name == "loss" else total / tf.reduce_sum(parts)
    dtype = results["loss"].dtype
    for penalty in step._penalties():
        results["loss"] += tf.cast(minibatch.share, dtype) * tf.cast(tf.reduce_sum(penalty), dtype)
    return results
