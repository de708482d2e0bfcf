"""Sigma, the logs and the graph, in TensorBoard."""

import contextlib
import math
import numbers
import re
import warnings
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api as hp

from keras_noisy._common import checks, paths
from keras_noisy.agents import Agent
from keras_noisy.callbacks._event_files import EventLog
from keras_noisy.callbacks._graph import traced_graph
from keras_noisy.callbacks._run_folder import RunFolder
from keras_noisy.callbacks._runs import begin_fit, digest
from keras_noisy.callbacks._settings import as_hparams, as_text, settings_of
from keras_noisy.callbacks._sigma import Logs, SigmaCallback, run_name
from keras_noisy.layers import layer_sigma_stats, read

# The HParams table shows the alphabetically first tags, so returns also get a tag that sorts early.
_SCORES = {
    "episode_return": "return/train",
    "val_episode_return": "return/validation",
}


class NoisyTensorBoard(SigmaCallback):
    """Writes each noisy layer's sigma, the logs and the traced graph to TensorBoard.

    It works with an agent's `fit` and with a plain model's. The x-axis is environment steps, or
    a plain model's optimizer steps. Variables are read eagerly, so nothing is retraced.

    Args:
        log_dir: The folder to give to `tensorboard --logdir`. If it holds another run, this one
            goes into its subfolder `run_2`, and so on. A later `fit` goes on in its own run's
            folder. It may be a URL that `tf.io.gfile` serves.
        run: Names this run: it goes into the subfolder of that name.
        write_graph: Whether to write the graph, once.
        histogram_freq: Writes histograms of sigma every so many epochs; 0 is never.
        update_freq: `"epoch"`, or a number of steps after which sigma is written as well.

    Examples:
        >>> callback = kn.callbacks.NoisyTensorBoard("logs")
        >>> _ = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=[callback], verbose=0)
    """

    def __init__(
        self,
        log_dir: paths.PathLike = "logs",
        *,
        run: str | int | None = None,
        write_graph: bool = True,
        histogram_freq: int = 0,
        update_freq: str | int = "epoch",
    ) -> None:
        super().__init__()
        self.log_dir = paths.resolve(log_dir)
        self.run = run_name(run)
        if self.run and {"", ".", ".."} & set(re.split(r"[/\\]", self.run)):
            raise ValueError(f"`run` must name a folder within `log_dir`. Received: run={run!r}")
        self.write_graph = checks.flag("write_graph", write_graph)
        self.histogram_freq = checks.integer("histogram_freq", histogram_freq, 0)
        self.update_freq = checks.choice_or_integer("update_freq", update_freq, ("epoch", "batch"))
        if update_freq != "epoch":  # Otherwise there is no per-batch overhead.
            self.on_train_batch_end = self._write_if_due
        self._log: EventLog | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self.on_train_end()
        self._sigma_step = self._step()
        root = paths.resolve(self.log_dir).rstrip("/") or "."
        if self.run is not None:
            root = f"{root}/{self.run}"
        self._folder = RunFolder(root, begin_fit(self.model, self.params))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Not in `on_train_begin`, where a callback later in the list may yet restore a backup.
        log = self._opened()
        if self.model.built:
            self._describe_once(log)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        step = self._step()
        if step <= self._opened().last_step:
            return
        log = self._advance(step, self._fingerprint())
        self._describe_once(log)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            log.add(tf.summary.histogram, self._sigma_histograms(), step)
        scalars = _log_scalars(logs or {})
        if step > self._sigma_step:
            scalars |= self._sigma_scalars(step)
        log.add(tf.summary.scalar, scalars, step)
        log.flush()

    def on_train_end(self, logs: Logs | None = None) -> None:
        log = self._log
        self._log = None
        if log is not None:
            log.close()

    def _opened(self) -> EventLog:
        if self._log is None:
            self._folder.claim(self._step(), self._fingerprint())
            self._log = EventLog(self._folder.path)
            self._is_described = False
        return self._log

    def _advance(self, step: int, fingerprint: str) -> EventLog:
        """Returns the log to write `step` to. It is a new one if a fork has taken the folder."""
        # If the folder cannot be written, the log says so when it is flushed.
        with contextlib.suppress(OSError):
            self._folder.advance(step, fingerprint)
        if self._opened().folder != self._folder.path:
            self.on_train_end()
            self._log = EventLog(self._folder.path)
            self._is_described = False
        return self._opened()

    def _fingerprint(self) -> str:
        weights = self.model.trainable_weights if self.model.built else []
        return digest(*(read(weight).tobytes() for weight in weights))

    def _write_if_due(self, batch: int, logs: Logs | None = None) -> None:
        step = self._step()
        every = 1 if isinstance(self.update_freq, str) else self.update_freq
        if step // every > self._sigma_step // every and step > self._opened().last_step:
            log = self._advance(step, fingerprint="")  # Reading all weights would be slow here.
            log.add(tf.summary.scalar, self._sigma_scalars(step), step)
            log.flush()

    def _sigma_scalars(self, step: int) -> dict[str, float]:
        self._sigma_step = step
        scalars = {}
        for network, path, layer in self._noisy_layers():
            stats = layer_sigma_stats(layer)
            sigma = stats["kernel"]["mean_abs"]
            scalars[f"sigma/{network}/{path}"] = sigma
            for variable, values in stats.items():
                for name, value in values.items():
                    scalars[f"sigma_stats/{network}/{path}/{variable}/{name}"] = value
            if sigma > 0:
                kernel, _ = layer.means_and_sigmas()["kernel"]
                signal = np.abs(read(kernel)).mean()
                scalars[f"signal_to_noise/{network}/{path}"] = signal / sigma
        return scalars

    def _sigma_histograms(self) -> dict[str, np.ndarray]:
        return {
            f"sigma_histogram/{network}/{path}/{name}": read(sigma)
            for network, path, layer in self._noisy_layers()
            for name, (_, sigma) in layer.means_and_sigmas().items()
        }

    def _describe_once(self, log: EventLog) -> None:
        """Writes the graph, the settings and the overlay charts, once per `fit`."""
        if self._is_described:
            return
        self._is_described = True
        step = self._step()
        if self._noisy_layers():
            log.add(_write_overlays, {"noise": ("sigma", "signal_to_noise")}, 0)
        if isinstance(self.model, Agent):
            settings = settings_of(self.model, (self.params or {}).get("env"))
            log.add(tf.summary.text, {"settings": as_text(settings)}, step)
            name = log.folder.removeprefix(self.log_dir).strip("/") or "."
            log.add(_write_hparams, {name: as_hparams(settings)}, step)
        if self.write_graph:
            self._add_graph(log)
        log.flush()

    def _add_graph(self, log: EventLog) -> None:
        try:
            definition, folders = traced_graph(self.model)
        except (TypeError, ValueError) as error:
            if isinstance(self.model, Agent):
                raise
            warnings.warn(f"NoisyTensorBoard writes no graph: {error}", stacklevel=2)
            return
        if log.folder not in folders or log.last_step < 0:
            folders.add(log.folder)
            log.add(lambda _, graph, step: tf.summary.graph(graph), {"graph": definition}, 0)


def _log_scalars(logs: Logs) -> dict[str, float]:
    """Returns the tag of each log that is a measured number. Sigma has tags of its own."""
    scalars = {}
    for key, value in logs.items():
        is_number = isinstance(value, numbers.Real) or np.shape(value) == ()
        if not is_number or key.startswith("sigma/") or math.isnan(value):
            continue
        group = "validation" if key.startswith("val_") else "train"
        scalars[f"{group}/{key.removeprefix('val_')}"] = float(value)
        if key in _SCORES:
            scalars[_SCORES[key]] = float(value)
    return scalars


def _write_overlays(title: str, groups: list[str], step: int) -> None:
    """Lays out the Custom Scalars tab. All runs write the same layout, so they share its charts."""
    category = layout_pb2.Category(title=title)
    for group in groups:
        category.chart.add(title=group).multiline.tag.append(f"^{group}/")
    summary = custom_scalar.pb(layout_pb2.Layout(category=[category]))
    tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)


def _write_hparams(name: str, values: dict[str, Any], step: int) -> None:
    hp.hparams(values, trial_id=name)  # With no id, runs with equal settings would be one row.
