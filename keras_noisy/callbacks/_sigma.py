"""What the sigma callbacks share."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_noisy.agents import Agent, Summary
from keras_noisy.layers import NoisyLayer, noisy_layers

#: What Keras hands to a hook.
Logs = dict[str, Any]


def run_name(run: object) -> str | None:
    if run is None:
        return None
    if not (isinstance(run, str | numbers.Integral) and str(run).strip()):
        raise ValueError(f"`run` must be a name, an integer or None. Received: run={run!r}")
    return str(run)


class FoundLayer(NamedTuple):
    """A noisy layer, and where it is. `network` is "online" or "target"."""

    network: str
    path: str
    layer: NoisyLayer


class SigmaCallback(keras.callbacks.Callback):
    """Finds the noisy layers of an agent or a plain model, and the step to log them at."""

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._found: list[FoundLayer] | None = None

    def _noisy_layers(self) -> list[FoundLayer]:
        """Looks for the layers at the first call, since a model may be built in `fit`."""
        if self._found is None:
            self._found = []
            for role, prefix, network in self._networks():
                for path, layer in noisy_layers(network).items():
                    if layer.built:
                        self._found.append(FoundLayer(role, prefix + path, layer))
        return self._found

    def _networks(self) -> Iterator[tuple[str, str, keras.Model]]:
        """Yields each network's role, what goes before its layers' paths, and the network."""
        if not isinstance(self.model, Agent):
            yield "online", "", self.model
            return
        for role, name, model in Summary(self.model).models():
            yield role, "" if name == "network" else f"{name}/", model

    def _step(self) -> int:
        if isinstance(self.model, Agent):
            return Summary(self.model).progress.log_step
        return int(self.model.optimizer.iterations.numpy())

    def on_train_abort(self) -> None:
        self.on_train_end()
