"""An agent's networks by name, with their targets and their running statistics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_noisy import saving
from keras_noisy._common import checks
from keras_noisy.envs import Spaces
from keras_noisy.networks._network import Network
from keras_noisy.networks._normalizer import Normalizer
from keras_noisy.networks._statistics import Statistics, layers_of, scales_its_inputs
from keras_noisy.networks._units import ReturnScale, Standardize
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
        statistics: Running statistics of observations and returns, set by `track_units`.
        scales_outside: Whether returns are scaled, and the acting network does not carry the scale.
        version: Counts the changes of the weights, for the policy's snapshot.
    """

    statistics: Statistics

    def __init__(self, spaces: Spaces, normalizer: Normalizer | None) -> None:
        self.spaces = spaces
        self.normalizer = normalizer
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
        network = Network(model, self.spaces, self.normalizer, inputs, is_recurrent, draws)
        self.online[name] = network
        self.models.append(model)
        if name == "network" and self.normalizer is not None:
            self.models.append(self.normalizer)
        if target is not None:
            self.targets[name] = network.frozen_copy()
            self.schedules[name] = target
            self.models.append(self.targets[name].model)
        return network

    def track_units(
        self,
        given: list[keras.Model],
        observations: bool | str,
        rewards: bool | str,
        acts_on_returns: bool,
        gamma: float,
        least_scale: float | str,
    ) -> None:
        """Finds the observation and return scaling layers. Call it after adding all networks.

        Args:
            given: The user's own models.
            observations, rewards: The two `normalize_` arguments.
            acts_on_returns: Whether the acting network estimates returns.
            gamma, least_scale: As in `Statistics`.
        """
        for network in self.online.values():
            if isinstance(network.model, keras.Model) and network.model not in given:
                saving.note_default_network(network.model)
        inputs = self._followed(Standardize, given) if observations == "auto" else []
        returns = self._followed(ReturnScale, given) if rewards else []
        if returns:
            acting = layers_of(ReturnScale, [self.online["network"].model])
            carries_scale = bool(set(map(id, acting)) & set(map(id, returns)))
            self.scales_outside = acts_on_returns and not carries_scale
        else:
            self.scales_outside = rewards is True or (rewards == "auto" and not given)
        if self.scales_outside:
            returns.insert(0, ReturnScale(name="return_scale"))
            self.models.append(returns[0])
        watched = set()
        if observations == "auto" and not all(map(scales_its_inputs, given)):
            watched.add("normalize_observations")
        if rewards == "auto" and not layers_of(ReturnScale, self.models):
            watched.add("normalize_rewards")
        self.statistics = Statistics(
            self.spaces, self.normalizer, inputs, returns, gamma, least_scale, watched, self.version
        )

    @property
    def outside_scale(self) -> ReturnScale | None:
        """The layer with the scale of the returns, if the acting network does not carry it."""
        return self.statistics.returns[0] if self.scales_outside else None

    def _followed(self, kind: type, given: list[keras.Model]) -> list[Any]:
        """Returns the `kind` layers whose statistics training updates, target networks included.

        A user's model has such layers if it was another agent's default network. They are not
        updated if they are frozen, or are not directly at the model's inputs or outputs.
        """
        found: dict[int, Any] = {}
        for name, network in self.online.items():
            model = network.model
            target = self.targets.get(name, network).model
            for pair in zip(layers_of(kind, [model]), layers_of(kind, [target]), strict=True):
                if model not in given or (pair[0].trainable and pair[0].serves(model, self.spaces)):
                    found |= {id(layer): layer for layer in pair}
        return list(found.values())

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

    def shared_statistics(self) -> set[int]:
        """Returns the `id` of each weight that `statistics` writes to network and target alike."""
        return {id(x.statistics) for x in self.statistics.inputs + self.statistics.returns}
