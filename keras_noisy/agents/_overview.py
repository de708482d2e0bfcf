"""A read-only view of a built agent, for `summary` and for callbacks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_noisy.acting import Actor
from keras_noisy.exploration import Strategy
from keras_noisy.layers import DuelingHead, layers_by_path, noisy_layers
from keras_noisy.learning import Learner
from keras_noisy.networks import Networks, describe_images
from keras_noisy.runtime import trace_side_by_side
from keras_noisy.training import Progress


class Overview(NamedTuple):
    """Says what an agent is made of, and how it runs.

    Attributes:
        given: The constructor's arguments.
        resolved: What its `None` arguments came to.
        run_id: Tells this run from every other. A saved agent keeps it.
        step: The position on the x-axis of the curves.
        get_learner: Compiles the agent if need be.
        make_actor: Returns an exploring actor for one environment.
    """

    given: dict[str, Any]
    resolved: dict[str, Any]
    seed: int
    run_id: str
    networks: Networks
    strategies: Sequence[Strategy]
    progress: Progress
    step: int
    get_learner: Callable[[], Learner]
    make_actor: Callable[[], Actor]

    def models(self) -> Iterator[tuple[str, str, keras.Model]]:
        """Yields "online" or "target", the name and the model of each network."""
        for role, group in (("online", self.networks.online), ("target", self.networks.targets)):
            for name, network in group.items():
                yield role, name, network.model

    def settings(self) -> dict[str, Any]:
        """Returns the constructor's and `compile`'s arguments, with each default filled in."""
        network, statistics = self.networks.online["network"].model, self.networks.statistics
        layers, learner = layers_by_path(network), self.get_learner()
        settings = self.given | self.resolved | {"seed": self.seed, "exploration": self.strategies}
        found = {
            "noisy": bool(noisy_layers(network)),
            "dueling": any(isinstance(layer, DuelingHead) for layer in layers.values()),
            "hidden_units": tuple(
                layer.units
                for path, layer in layers.items()
                if hasattr(layer, "units") and not path.startswith("head")
            ),
            "normalize_observations": bool(statistics.inputs or statistics.normalizer),
            "normalize_rewards": bool(statistics.returns),
        }
        settings |= {name: value for name, value in found.items() if name in settings}
        if "network" not in self.resolved:
            settings.pop("hidden_units", None)
        settings["steps_per_execution"] = learner.feed.burst_length
        return settings | {"jit_compile": learner.mode() == "xla"}

    def describe(self) -> dict[str, str]:
        """Returns the lines that `summary` prints below the network."""
        learner, actor = self.get_learner(), self.make_actor()
        network, length = self.networks.online["network"].model, learner.feed.burst_length
        mode = learner.mode().replace("xla", "XLA")
        beside = ", while it collects" if learner.overlaps(actor) else ""
        is_default = "network" in self.resolved
        return {
            **(describe_images(self.networks.spaces, network) if is_default else {}),
            "Exploration": ", ".join(map(repr, self.strategies)) or "none",
            "Acts with": actor.exploring.description,
            "Learns with": f"{mode}, up to {length} updates in a burst{beside}",
        } | learner.feed.describe()

    def graph(self) -> tf.Graph:
        """Traces the exploring policy and one update, outside any loop, and runs neither."""
        update = self.get_learner().graph()
        return trace_side_by_side({"policy": self.make_actor().graph(), "update": update})
