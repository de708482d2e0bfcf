"""An agent's networks by name, with their targets."""

import dataclasses
from collections.abc import Sequence

import keras
from gymnasium.spaces import Box

from keras_noisy._common import checks
from keras_noisy.envs import Spaces
from keras_noisy.layers import Standardize
from keras_noisy.networks._inputs import standardizer_for
from keras_noisy.networks._network import Network
from keras_noisy.runtime import WeightsVersion


@dataclasses.dataclass(frozen=True)
class Target:
    """How a target network is updated from its online network.

    Attributes:
        tau: The Polyak averaging rate; 1 is a hard copy.
        every: Training updates per target update. `None` leaves that to `update_target`.
    """

    tau: float = 1.0
    every: int | None = 1

    def __post_init__(self) -> None:
        checks.positive("tau", self.tau, 1)
        checks.optional_integer("every", self.every)


class Networks:
    """Holds the networks of one agent. The one called "network" chooses the actions.

    Attributes:
        online, targets: The networks, and the targets of those that have one, by name.
        schedules: How each target network is updated.
        models: Every model and layer, in the order in which they are saved.
        standardizers: With `standardizes`, a layer for each `Box` leaf by its index, which comes
            before every network.
        value_names: The networks, other than the acting one, whose output estimates a return.
        version: Counts the changes of the weights, for the policy's snapshot.
    """

    def __init__(self, spaces: Spaces, standardizes: bool) -> None:
        self.spaces = spaces
        self.standardizers = _standardizers(spaces) if standardizes else {}
        self.value_names: list[str] = []
        self.online: dict[str, Network] = {}
        self.targets: dict[str, Network] = {}
        self.schedules: dict[str, Target] = {}
        self.models: list[keras.layers.Layer] = []
        self.version = WeightsVersion()

    def add(
        self,
        name: str,
        model: keras.layers.Layer,
        target: Target | None,
        inputs: Sequence[Sequence[int]] | None,
        is_recurrent: bool,
        draws: int | None,
    ) -> Network:
        """Adds a network. The last three arguments are those of `Network`."""
        if not (isinstance(name, str) and name.isidentifier()) or name in self.online:
            raise ValueError(f"A network needs a one-word name of its own. Received: {name!r}")
        if not isinstance(model, keras.layers.Layer):
            raise TypeError(f"The network {name!r} must be a Keras model. Received: {model!r}")
        if not isinstance(target, Target | None):
            raise TypeError(f"`target` must be a `kn.agents.Target` or None. Received: {target!r}")
        network = Network(model, self.spaces, self.standardizers, inputs, is_recurrent, draws)
        self.online[name] = network
        self.models.append(model)
        if name == "network":
            self.models += self.standardizers.values()
        if target is not None:
            self.targets[name] = network.frozen_copy()
            self.schedules[name] = target
            self.models.append(self.targets[name].model)
        return network

    def get(self, name: str, target: bool = False) -> Network:
        known = self.targets if target else self.online
        if name not in known:
            kind = "target networks" if target else "networks"
            raise ValueError(f"The agent's {kind} are {list(known)}. Received: {name!r}")
        return known[name]

    def acting_weights(self) -> list[keras.Variable]:
        """Returns the acting network's weights, the statistics, and others `decide` may read."""
        layers = [model for model in self.models if not isinstance(model, keras.Model)]
        return [w for model in (self.online["network"].model, *layers) for w in model.weights]

    def target_pairs(self, name: str) -> list[tuple[keras.Variable, keras.Variable]]:
        """Returns `(target weight, online weight)` pairs."""
        slow = self.targets[name].model.weights
        fast = self.online[name].model.weights
        return list(zip(slow, fast, strict=True))


def _standardizers(spaces: Spaces) -> dict[int, Standardize]:
    layers = {
        index: standardizer_for(leaf, name=f"standardize_{leaf.name}")
        for index, leaf in enumerate(spaces.leaves)
        if isinstance(leaf.space, Box) and leaf is not spaces.mask_leaf
    }
    if not layers:
        raise ValueError(
            "`normalize_observations` needs an observation with a Box in it. "
            f"Received: {spaces.observation_space}"
        )
    return layers
