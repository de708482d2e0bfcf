"""What an algorithm's `build_networks` adds to its agent, and how a failed build is undone."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_noisy.networks import Networks


@dataclasses.dataclass
class Additions:
    """What one call of `build_networks` has added so far. A later build replaces all of it.

    Attributes:
        networks: From `add_network`.
        saved: The build config of the file that the agent is built for, or `None`.
        layers: Those that it has assigned to attributes. Keras could never forget them, so they
            bypass its tracking.
        variables: From `add_weight`. Keras tracks these, since that decides their saved order.
    """

    networks: Networks
    saved: dict[str, Any] | None
    layers: list[keras.layers.Layer] = dataclasses.field(default_factory=list)
    variables: list[keras.Variable] = dataclasses.field(default_factory=list)

    def layer_weights(self) -> list[keras.Variable]:
        return [weight for layer in self.layers for weight in layer.weights]


def swap_variables(
    model: keras.Model, old: Sequence[keras.Variable], new: Sequence[keras.Variable]
) -> None:
    """Has Keras forget some variables of a model and track others, by way of an attribute."""
    for variable in old:
        vars(model)["swapped_variable"] = variable
        delattr(model, "swapped_variable")
    for variable in new:
        keras.Model.__setattr__(model, "swapped_variable", variable)
        del vars(model)["swapped_variable"]


@contextlib.contextmanager
def attributes_restored_on_error(*owners: object) -> Iterator[None]:
    """Puts each owner's attributes back if the block fails, whatever a hook has assigned."""
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    except BaseException:
        for owner, attributes in zip(owners, before, strict=True):
            vars(owner).clear()
            vars(owner).update(attributes)
        raise
