"""Finds the noisy layers that a callback logs."""

from collections.abc import Iterator
from typing import NamedTuple

import keras

from keras_noisy.agents import Agent, Summary
from keras_noisy.layers import NoisyLayer, layer_sigma_stats, noisy_layers


class FoundLayer(NamedTuple):
    """A noisy layer, and where it is. `network` is "online" or "target"."""

    network: str
    path: str
    layer: NoisyLayer


class Watched:
    """An agent or a plain model, and any target network that the user keeps beside it."""

    def __init__(self, model: keras.Model, target: keras.Model | None = None) -> None:
        self.model = model
        self._target = target
        self._layers: list[FoundLayer] = []

    def layers(self) -> list[FoundLayer]:
        """Returns the noisy layers that have weights. A model may get them during `fit`."""
        if not self._layers and self.model.built:
            for role, prefix, network in self._networks():
                for path, layer in noisy_layers(network).items():
                    if layer.built:
                        self._layers.append(FoundLayer(role, prefix + path, layer))
        return self._layers

    def sigma_logs(self) -> dict[str, float]:
        """Returns the mean absolute kernel sigma of each layer, as `sigma/NETWORK/PATH`."""
        return {
            f"sigma/{network}/{path}": layer_sigma_stats(layer)["kernel"]["mean_abs"]
            for network, path, layer in self.layers()
        }

    def _networks(self) -> Iterator[tuple[str, str, keras.Model]]:
        """Yields each network's role, what goes before its layers' paths, and the network."""
        if isinstance(self.model, Agent):
            for role, name, model in Summary(self.model).models():
                yield role, "" if name == "network" else f"{name}/", model
            return
        yield "online", "", self.model
        if self._target is not None:
            yield "target", "", self._target
