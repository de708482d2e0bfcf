"""An agent's networks by name, with their targets and the observations' statistics."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.envs import Spaces
from keras_noisy.networks._network import Network
from keras_noisy.networks._normalizer import Normalizer
from keras_noisy.runtime import Arrays


@dataclasses.dataclass(frozen=True)
class Target:
    """How a network's target follows it.

    Attributes:
        tau: The share of the way that it moves each time; 1 copies.
        every: The updates between moves. `None` leaves them to `update_target`.
    """

    tau: float = 1.0
    every: int | None = 1

    def __post_init__(self) -> None:
        checks.positive("tau", self.tau, 1)
        checks.optional_integer("every", self.every)


class Networks:
    """Holds the networks of one agent. The one called "network" acts.

    Attributes:
        online, targets: The networks, and the targets of those that have one, by name.
        schedules: How each target moves.
        models: Every model and layer, in the order of the file.
    """

    def __init__(self, spaces: Spaces, normalize: bool) -> None:
        self.spaces, self.normalizer = spaces, Normalizer(spaces) if normalize else None
        self.online: dict[str, Network] = {}
        self.targets: dict[str, Network] = {}
        self.schedules: dict[str, Target] = {}
        self.models: list[keras.layers.Layer] = []

    def add(self, name: str, model: Any, target: Target | None, *options: Any) -> Network:
        """Adds a network. `options` are those of `Network`."""
        if not (isinstance(name, str) and name.isidentifier()) or name in self.online:
            raise ValueError(f"A network needs a one-word name of its own. Received: {name!r}")
        if not isinstance(model, keras.layers.Layer):
            raise TypeError(f"The network {name!r} must be a Keras model. Received: {model!r}")
        if not isinstance(target, Target | None):
            raise TypeError(f"`target` must be a `kn.agents.Target` or None. Received: {target!r}")
        network = self.online[name] = Network(model, self.spaces, self.normalizer, *options)
        self.models.append(model)
        if name == "network" and self.normalizer is not None:
            self.models.append(self.normalizer)
        if target is not None:
            self.targets[name], self.schedules[name] = network.frozen_copy(), target
            self.models.append(self.targets[name].model)
        return network

    def get(self, name: str, target: bool = False) -> Network:
        known = self.targets if target else self.online
        if name not in known:
            kind = "target networks" if target else "networks"
            raise ValueError(f"The agent's {kind} are {list(known)}. Received: {name!r}")
        return known[name]

    def acting_weights(self) -> list[keras.Variable]:
        """Returns the acting network's, the statistics, and those that `decide` may read."""
        layers = [model for model in self.models if not isinstance(model, keras.Model)]
        return [w for model in (self.online["network"].model, *layers) for w in model.weights]

    def move_target(self, name: str, rate: Any) -> None:
        """Moves every weight, statistics too, by the share `rate`. At 0 and 1 that is exact."""
        pairs = zip(self.targets[name].model.weights, self.online[name].model.weights, strict=True)
        for slow, fast in pairs:
            if "float" in slow.dtype:
                share = tf.cast(rate, slow.dtype)
                slow.assign((1 - share) * slow.value + share * fast.value)
            else:
                slow.assign(tf.where(rate > 0, fast.value, slow.value))

    def wanted(self, steps: Arrays | None) -> Arrays | None:
        """Returns what `observe` needs of some steps."""
        if steps is None or self.normalizer is None:
            return None
        return {name: steps[name] for name in (*self.spaces.fields, "valid")}

    def observe(self, steps: Arrays) -> bool:
        """Takes collected steps into the statistics, and says whether that changed a weight."""
        if self.normalizer is not None:
            self.normalizer.update([steps[name][steps["valid"]] for name in self.spaces.fields])
        return self.normalizer is not None
