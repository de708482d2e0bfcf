"""Sigma, the logs and the graph, in TensorBoard."""

import math
import numbers
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy.agents import Agent
from keras_noisy.callbacks._event_files import EventFile
from keras_noisy.callbacks._graph import trace_graph
from keras_noisy.callbacks._sigma import SigmaCallback
from keras_noisy.layers import layer_sigma_stats, read


class NoisyTensorBoard(SigmaCallback):
    """Writes each noisy layer's sigma, the logs and the traced graph to TensorBoard.

    It works with an agent's `fit` and with a plain model's. The x-axis is environment steps, or
    a plain model's optimizer steps. Variables are read eagerly, so nothing is retraced.

    Args:
        log_dir: The folder to give to `tensorboard --logdir`. If it holds another run that got
            further, this one goes into its subfolder `run_2`, and so on.
        write_graph: Whether to write the graph, once.
        histogram_freq: Writes histograms of sigma every so many epochs; 0 is never.
        update_freq: `"epoch"`, or a number of steps after which sigma is written as well.

    Examples:
        >>> callback = kn.callbacks.NoisyTensorBoard("logs")
        >>> _ = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=[callback], verbose=0)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        write_graph: bool = True,
        histogram_freq: int = 0,
        update_freq: str | int = "epoch",
    ) -> None:
        super().__init__()
        self.log_dir = os.fspath(log_dir)
        self.write_graph = checks.flag("write_graph", write_graph)
        self.histogram_freq = checks.integer("histogram_freq", histogram_freq, 0)
        if isinstance(update_freq, str):
            checks.choice("update_freq", update_freq, ("epoch", "batch"))
        self.update_freq = (
            update_freq
            if isinstance(update_freq, str)
            else checks.integer("update_freq", update_freq)
        )
        if update_freq != "epoch":  # Only then does a batch cost anything.
            self.on_train_batch_end = self._write_if_due
        self._file: EventFile | None = None
        self._described: keras.Model | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        self.on_train_end()
        self._sigma_step = self._step()
        self._file = EventFile(Path(self.log_dir), self._sigma_step, self._is_resumed())
        self._logged_before = self._file.last_step
        if self.model.built:
            self._describe_once(self._file)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        assert self._file is not None
        self._describe_once(self._file)
        step, scalars, histograms = self._step(), {}, {}
        if step <= self._logged_before:
            return
        for key, value in (logs or {}).items():
            is_number = isinstance(value, numbers.Real) or np.shape(value) == ()
            if is_number and not key.startswith("sigma/") and not math.isnan(value):
                group = "validation" if key.startswith("val_") else "train"
                scalars[f"{group}/{key.removeprefix('val_')}"] = float(value)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            for network, path, layer in self._noisy_layers():
                for name, (_, sigma) in layer._means_and_sigmas().items():
                    histograms[f"sigma_histogram/{network}/{path}/{name}"] = read(sigma)
        if step > self._sigma_step:
            scalars |= self._sigma_scalars(step)
        self._file.write(step, scalars, histograms)

    def on_train_end(self, logs: Any = None) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _write_if_due(self, batch: int, logs: Any = None) -> None:
        assert self._file is not None
        step, every = self._step(), 1 if isinstance(self.update_freq, str) else self.update_freq
        if step // every > self._sigma_step // every and step > self._logged_before:
            self._file.write(step, self._sigma_scalars(step), {})

    def _sigma_scalars(self, step: int) -> dict[str, float]:
        self._sigma_step, scalars = step, {}
        for network, path, layer in self._noisy_layers():
            stats = layer_sigma_stats(layer)
            sigma = scalars[f"sigma/{network}/{path}"] = stats["kernel"]["mean_abs"]
            for variable, values in stats.items():
                for name, value in values.items():
                    scalars[f"sigma_stats/{network}/{path}/{variable}/{name}"] = value
            if sigma > 0:
                signal = np.abs(read(layer._means_and_sigmas()["kernel"][0])).mean()
                scalars[f"signal_to_noise/{network}/{path}"] = signal / sigma
        return scalars

    def _describe_once(self, file: EventFile) -> None:
        """Writes what does not change: the graph, the settings and the overlay charts."""
        if self._described is self.model:
            return
        self._described = model = self.model
        found = [f"{network}/{path}" for network, path, _ in self._noisy_layers()]
        if found:
            groups = ("sigma", "signal_to_noise")
            file.write_overlays({group: [f"{group}/{tail}" for tail in found] for group in groups})
        if isinstance(model, Agent):
            settings = model._settings | model._resolved
            lines = [f"{k} = {v!r}" for k, v in settings.items() if not isinstance(v, keras.Model)]
            file.write_settings(self._step(), "\n".join([type(model).__name__, *lines]))
        if self.write_graph:
            try:
                file.write_graph(trace_graph(model).as_graph_def().SerializeToString())
            except (TypeError, ValueError) as error:
                if isinstance(model, Agent):
                    raise
                warnings.warn(f"NoisyTensorBoard writes no graph: {error}", stacklevel=2)
