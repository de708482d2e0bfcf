"""Sigma, the logs and the graph, in TensorBoard."""

import re
import warnings
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api as hp

from keras_noisy._common import checks, paths
from keras_noisy.agents import Agent
from keras_noisy.callbacks import _tags
from keras_noisy.callbacks._board_curve import BoardCurve
from keras_noisy.callbacks._event_files import EventLog
from keras_noisy.callbacks._graph import traced_graph
from keras_noisy.callbacks._runs import Fit, digest
from keras_noisy.callbacks._settings import as_hparams, as_text, settings_of
from keras_noisy.callbacks._sigma import Logs, SigmaCallback, run_name
from keras_noisy.callbacks._watched import Watched
from keras_noisy.layers import read


class _Reading(NamedTuple):
    """A model's sigma under its tags, and a hash in which forks of one checkpoint differ."""

    fingerprint: str
    scalars: dict[str, float]


class NoisyTensorBoard(SigmaCallback[BoardCurve]):
    """Shows in TensorBoard whether a model learns, whether its noise changes actions, and why.

    It writes the logs, each noisy layer's sigma from step 0, and the traced graph. Give it to an
    agent's `fit` or a plain model's, or call `write` from your own loop. The x-axis is environment
    steps, or a plain model's optimizer steps. Variables are read eagerly, so nothing is retraced.

    Args:
        log_dir: The folder to give to `tensorboard --logdir`. If it holds another run, this one
            goes into its subfolder `run_2`, and so on. A later `fit` goes on in its own run's
            folder. It may be a URL that `tf.io.gfile` serves.
        run: Names this run: it goes into the subfolder of that name.
        write_graph: Whether to write the graph, once.
        histogram_freq: Writes histograms of sigma every so many epochs, or calls of `write`;
            0 is never.
        update_freq: `"epoch"`, or a number of steps after which sigma is written as well.

    Examples:
        >>> callback = kn.callbacks.NoisyTensorBoard("logs")
        >>> _ = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=[callback], verbose=0)

        >>> model = keras.Sequential([keras.Input((4,)), kn.layers.NoisyDense(2)])
        >>> logs = callback.write(model, step=0, observations=np.ones((8, 4)))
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

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_begin(epoch)
        self._describe_once(*self._running())

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        curve, watched = self._running(logs)
        step = self._clock.after_epoch(logs or {})
        if step > curve.log.last_step:  # A resumed run repeats steps.
            self._add_point(curve, watched, step, self._layer_logs | (logs or {}), number=epoch)

    def _write_if_due(self, batch: int, logs: Logs | None = None) -> None:
        curve, watched = self._running(logs)
        step = self._clock.after_batch(logs or {})
        every = 1 if isinstance(self.update_freq, str) else self.update_freq
        if step // every > max(0, curve.sigma_step) // every:
            curve.advance(step, fingerprint="")
            curve.sigma_step = step
            curve.log.add_scalars(_tags.sigma_scalars(watched), step)
            curve.log.flush()

    def _prepare(self) -> None:
        with paths.os_errors():
            tf.io.gfile.makedirs(self._root())

    def _root(self) -> str:
        root = paths.resolve(self.log_dir).rstrip("/") or "."
        return root if self.run is None else f"{root}/{self.run}"

    def _read(self, watched: Watched) -> _Reading:
        scalars = _tags.sigma_scalars(watched)
        # Each read is an eager call, so the first and the last weight stand for the others.
        weights = watched.model.trainable_weights if watched.model.built else []
        ends = [read(weight).tobytes() for weight in weights[:1] + weights[-1:]]
        sigma = [value for tag, value in scalars.items() if tag.startswith("sigma/online/")]
        return _Reading(digest(repr(sigma).encode(), *ends), scalars)

    def _open(self, fit: Fit, step: int, reading: _Reading) -> BoardCurve:
        curve = BoardCurve(self._root(), fit, step, reading.fingerprint)
        if step > curve.sigma_step:
            curve.sigma_step = step
            curve.log.add_scalars(reading.scalars, step)
            curve.log.flush()
        return curve

    def _add_point(
        self, curve: BoardCurve, watched: Watched, step: int, logs: Logs, number: int | None = None
    ) -> None:
        """`number` is the epoch's. Without one, the points are counted."""
        reading = self._read(watched)
        curve.advance(step, reading.fingerprint)
        self._describe_once(curve, watched)
        number = curve.points if number is None else number
        curve.points += 1
        if self.histogram_freq and number % self.histogram_freq == 0:
            curve.log.add(tf.summary.histogram, _tags.sigma_histograms(watched), step)
        scalars = curve.tags.scalars(logs, has_noise=bool(watched.layers()))
        if step > curve.sigma_step:
            curve.sigma_step = step
            scalars |= reading.scalars
        curve.log.add_scalars(scalars, step)
        curve.log.flush()

    def _close(self, curve: BoardCurve) -> None:
        curve.log.close()

    def _describe_once(self, curve: BoardCurve, watched: Watched) -> None:
        """Writes the graph, the settings and the overlay charts, once per `fit`."""
        model = watched.model
        if curve.is_described or not model.built:
            return
        curve.is_described = True
        log = curve.log
        if watched.layers():
            log.add(_write_overlays, {"noise": _tags.OVERLAYS}, 0)
        if isinstance(model, Agent):
            settings = settings_of(model, (self.params or {}).get("env"))
            log.add(tf.summary.text, {"settings": as_text(settings)}, curve.sigma_step)
            name = log.folder.removeprefix(self.log_dir).strip("/") or "."
            log.add(_write_hparams, {name: as_hparams(settings)}, curve.sigma_step)
        if self.write_graph:
            _add_graph(log, model)
        log.flush()


def _add_graph(log: EventLog, model: keras.Model) -> None:
    try:
        definition, folders = traced_graph(model)
    except Exception as error:  # A model that runs only eagerly may fail in any way.
        if isinstance(model, Agent):
            raise
        warnings.warn(f"NoisyTensorBoard writes no graph: {error}", stacklevel=2)
        return
    if log.folder not in folders or log.last_step < 0:
        folders.add(log.folder)
        log.add(lambda _, graph, step: tf.summary.graph(graph), {"graph": definition}, 0)


def _write_overlays(title: str, charts: dict[str, list[str]], step: int) -> None:
    """Lays out the Custom Scalars tab. All runs write the same layout, so they share its charts."""
    category = layout_pb2.Category(title=title)
    for name, patterns in charts.items():
        category.chart.add(title=name).multiline.tag.extend(patterns)
    summary = custom_scalar.pb(layout_pb2.Layout(category=[category]))
    tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)


def _write_hparams(name: str, values: dict[str, Any], step: int) -> None:
    hp.hparams(values, trial_id=name)  # With no id, runs with equal settings would be one row.
