"""What an algorithm minimises, and how the values that its loss returns are read."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.learning._plan import Plans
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
    """

    name: str
    loss: Callable[[Any, Step], Any]
    trains: Sequence[str | keras.layers.Layer | keras.Variable] | None = None
    every: int = 1
    learning_rate_scale: float = 1.0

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


class AddOnObjective(Objective):
    """An add-on's objective. Its loss gets a `Transition`, and is no part of the logged `loss`."""


def checked_results(objective: Objective, returned: object, weight: tf.Tensor | None) -> Tensors:
    """Returns what a loss returned as a dict of tensors, or raises if a shape is wrong.

    `weight` has the shape of a value for each example. With `None`, only scalars are taken.
    """
    results = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if results.get("loss") is None:
        raise ValueError(
            f'The objective {objective.name!r} must return a loss, or a dict with "loss". '
            f"Received: {returned!r:.200}"
        )
    return checked_shapes(results, weight, owner=f"the objective {objective.name!r}")


def checked_shapes(
    results: Mapping[str, tf.Tensor], weight: tf.Tensor | None, owner: str
) -> Tensors:
    """Returns `results` as tensors, if each is a scalar or has a value for each example."""
    allowed = [()] if weight is None else [(), tuple(weight.shape)]
    tensors = {name: tf.convert_to_tensor(value) for name, value in results.items()}
    for name, value in tensors.items():
        if tuple(value.shape) not in allowed or (name == "priority" and not value.shape.rank):
            wanted = allowed[-1] if name == "priority" else " or ".join(map(str, allowed))
            raise ValueError(
                f"The {name!r} of {owner} must have shape {wanted}. A "
                f"`Dense(1)` gives (B, 1): take `[:, 0]`. Received: shape {tuple(value.shape)}"
            )
    return tensors


def reduced(results: Tensors, weight: tf.Tensor | None) -> Tensors:
    """Turns values for each example into a weighted sum for the loss, and means for the logs."""
    scalars = dict(results)
    for name, value in results.items():
        if value.shape.rank and name != "priority":
            if not value.dtype.is_floating:
                value = tf.cast(value, tf.float32)
            parts = tf.cast(weight, value.dtype)
            total = tf.reduce_sum(value * parts)
            scalars[name] = total if name == "loss" else total / tf.reduce_sum(parts)
    return scalars


def is_logged(result: str) -> bool:
    """Whether the mean of the result of this name goes into the logs."""
    return result not in ("priority", "stop") and not result.startswith("_")


def require_consistent(
    objectives: Mapping[str, Objective], plans: Plans, prioritized: bool
) -> None:
    """Refuses losses whose results clash, or that leave a prioritized replay with no priority."""
    names = plans.result_names
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise ValueError(
            f"Two objectives or add-ons return {sorted(repeated)}. Give each its own name."
        )
    ranking = [name for name, plan in plans.objectives.items() if "priority" in plan.zeros]
    if prioritized and [objectives[name].every for name in ranking] != [1]:
        raise ValueError('A prioritized replay needs a "priority" from a loss with `every=1`.')
