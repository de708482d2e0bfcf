"""Says what a built agent is made of and how it runs, for `summary` and for callbacks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.acting import Actor
from keras_noisy.layers import DuelingHead, layers_by_path, noisy_layers
from keras_noisy.learning import Learner
from keras_noisy.networks import describe_images, has_screen
from keras_noisy.runtime import device_of, trace_side_by_side

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent


class Summary:
    """A read-only view of a built agent. Make a new one for each use.

    Attributes:
        progress: The agent's counters, and the id of its run.
    """

    def __init__(self, agent: "Agent") -> None:
        self.progress = agent._progress
        self._agent = agent
        self._parts = agent._built_parts()
        self._has_default_network = "network" in agent._settings.resolved

    def learner(self) -> Learner:
        """Compiles the agent if need be."""
        return self._agent._ready_learner()

    def models(self) -> Iterator[tuple[str, str, keras.Model]]:
        """Yields "online" or "target", the name and the model of each network."""
        for name, network in self._parts.networks.online.items():
            yield "online", name, network.model
        for name, network in self._parts.networks.targets.items():
            yield "target", name, network.model

    def settings(self) -> dict[str, Any]:
        """Returns the constructor's and `compile`'s arguments, with each default filled in."""
        settings = self._agent._settings.values | self._agent._settings.resolved
        settings["seed"] = self._agent._streams.seed
        settings["exploration"] = self._parts.strategies
        for name, value in self._found_in_network().items():
            if name in settings:
                settings[name] = value
        if settings["add_ons"] is None:
            del settings["add_ons"]
        if not self._has_default_network:
            settings.pop("hidden_units", None)
        if not has_screen(self._parts.spaces):
            del settings["augment"]
        if settings["encoder"] is None:
            del settings["encoder"]
        elif callable(settings["encoder"]):
            settings["encoder"] = "function"
        learner = self.learner()
        settings["steps_per_execution"] = learner.feed.burst_length
        settings["jit_compile"] = learner.mode() == "xla"
        return settings

    def describe(self) -> dict[str, str]:
        """Returns the lines that `Agent.summary` prints below the network."""
        learner = self.learner()
        actor = self._actor()
        lines: dict[str, str] = {}
        if self._has_default_network:
            has_encoder = callable(self._agent._settings.values["encoder"])
            lines |= describe_images(self._parts.spaces, self._agent.network, has_encoder)
        if self._parts.spaces.text_parts:
            lines["Text, which no network gets"] = ", ".join(self._parts.spaces.text_parts)
        lines["Exploration"] = ", ".join(map(repr, self._parts.strategies)) or "none"
        add_ons = self._agent._settings.values["add_ons"]
        if add_ons:
            lines["Add-ons"] = ", ".join(map(repr, add_ons))
        if len(tf.config.list_logical_devices()) > 1:
            lines["Weights on"] = str(device_of(self._agent.weights)).rpartition("device:")[2]
        lines["Acts with"] = actor.exploring.description
        mode = learner.mode().replace("xla", "XLA")
        lines["Learns with"] = f"{mode}, up to {learner.feed.burst_length} updates in a burst"
        if learner.overlaps(actor):
            lines["Learns with"] += ", while it collects"
        return lines | self._parts.feed.describe()

    def graph(self) -> tf.Graph:
        """Traces the exploring policy and one update, outside any loop, and runs neither."""
        update = self.learner().graph()
        return trace_side_by_side({"policy": self._actor().graph(), "update": update})

    def _actor(self) -> Actor:
        """Returns an actor that is only looked at. It has none of the agent's streams."""
        return self._parts.exploring_actor(1, np.random.default_rng(0), self.progress)

    def _found_in_network(self) -> dict[str, Any]:
        network = self._agent.network
        layers = layers_by_path(network)
        scaling = self._parts.scaling
        hidden = [layer for path, layer in layers.items() if not path.startswith("head")]
        return {
            "noisy": bool(noisy_layers(network)),
            "dueling": any(isinstance(layer, DuelingHead) for layer in layers.values()),
            "hidden_units": tuple(layer.units for layer in hidden if hasattr(layer, "units")),
            "normalize_observations": scaling.scales_observations,
            "normalize_rewards": scaling.scales_rewards,
        }
