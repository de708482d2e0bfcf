"""Writes one run's TensorBoard summaries, with steps that never go backwards."""

import contextlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_noisy._common import paths

#: Writes one summary of a tag and a value at a step, as `tf.summary.scalar` does.
Write = Callable[[str, Any, int], Any]

_PREFIX = "events.out.tfevents."


class _Summary(NamedTuple):
    """A summary that waits to be written."""

    write: Write
    tag: str
    value: Any
    step: int


class _End(NamedTuple):
    """A folder's last step that has a scalar (or -1), and that step's tags."""

    step: int
    tags: set[str]

    def holds(self, summary: _Summary) -> bool:
        """Whether the folder has these scalars already."""
        if summary.write is not _write_scalars or summary.step > self.step:
            return False
        return summary.step < self.step or summary.value.keys() <= self.tags


class EventLog:
    """Writes the event files of one `fit` into `folder`.

    Attributes:
        last_step: The last step that the folder held when it was opened, or -1.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._waiting: list[_Summary] = []
        with paths.os_errors():
            self.last_step = _end_of(folder).step
            self._writer: tf.summary.SummaryWriter | None = _new_writer(folder)

    def add(self, write: Write, values: dict[str, Any], step: int) -> None:
        """Queues a summary for each tag, until `flush`."""
        self._waiting += [_Summary(write, tag, value, step) for tag, value in values.items()]

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Queues one summary with all of them."""
        if scalars:
            self.add(_write_scalars, {"scalars": scalars}, step)

    def flush(self) -> None:
        """Writes the queued summaries. On failure, warns and keeps them for the next call."""
        try:
            self._write()
        except (OSError, tf.errors.OpError) as error:
            self._warn(f"It keeps its values, and tries again with the next ones: {error}")

    def close(self) -> None:
        """Writes what is still queued, into a temporary folder if it must, or else raises."""
        try:
            if self._waiting:
                self._write()
        except (OSError, tf.errors.OpError) as error:
            self._warn(f"Its last values are in '{self._save_elsewhere()}': {error}")
        self._drop_writer()

    def _save_elsewhere(self) -> str:
        try:
            other = EventLog(tempfile.mkdtemp(prefix="keras_noisy-"))
            other._waiting = self._waiting
            other._write()
            other._drop_writer()
        except (OSError, tf.errors.OpError) as error:
            raise OSError(
                f"NoisyTensorBoard cannot write its last values to '{self.folder}', nor to a "
                f"temporary folder: {error}. The model keeps what it has learned."
            ) from error
        return other.folder

    def _write(self) -> None:
        try:
            if self._writer is not None and not _event_files(self.folder):
                self._drop_writer()  # Its file was deleted, and it would write on into nothing.
            if self._writer is None:
                end = _end_of(self.folder)  # A failed write may be partly on disk.
                self._waiting = [summary for summary in self._waiting if not end.holds(summary)]
                self._writer = _new_writer(self.folder)
            with self._writer.as_default(), tf.summary.record_if(True):
                for write, tag, value, step in self._waiting:
                    write(tag, value, step)
            self._writer.flush()
            self._waiting = []
        finally:
            if self._waiting:  # Also after Ctrl-C.
                self._drop_writer()

    def _warn(self, outcome: str) -> None:
        message = f"NoisyTensorBoard cannot write to '{self.folder}'. {outcome}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _drop_writer(self) -> None:
        writer = self._writer
        self._writer = None
        if writer is not None:
            with contextlib.suppress(OSError, tf.errors.OpError):
                writer.close()


def _write_scalars(name: str, scalars: dict[str, float], step: int) -> None:
    """Writes what `tf.summary.scalar` does for each tag. One call costs as much as one of those."""
    summary = tf.compat.v1.Summary()
    for tag, number in scalars.items():
        value = summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = tf.float32.as_datatype_enum
        value.tensor.float_val.append(number)
    tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)


def _new_writer(folder: str) -> tf.summary.SummaryWriter:
    tf.io.gfile.makedirs(folder)
    before = _event_files(folder)
    writer = tf.summary.create_file_writer(folder, max_queue=10_000)
    # TensorBoard reads files in name order, and within one second file 10 sorts before file 9.
    if before and _event_files(folder)[-1] == before[-1] and f".{int(time.time())}." in before[-1]:
        writer.close()
        time.sleep(1 - time.time() % 1)
        return _new_writer(folder)
    return writer


def _event_files(folder: str) -> list[str]:
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.exists(folder) else []
    return sorted(name for name in map(os.path.basename, names) if name.startswith(_PREFIX))


def _end_of(folder: str) -> _End:
    for name in reversed(_event_files(folder)):
        tags: dict[int, set[str]] = {}
        with contextlib.suppress(tf.errors.DataLossError):  # A crash may truncate the last event.
            for record in tf.data.TFRecordDataset(f"{folder}/{name}").as_numpy_iterator():
                event = tf.compat.v1.Event.FromString(record)
                for value in event.summary.value:
                    # TensorBoard has two formats for a scalar, and any tool may have written here.
                    plugin = value.metadata.plugin_data.plugin_name
                    if plugin == "scalars" or value.HasField("simple_value"):
                        tags.setdefault(event.step, set()).add(value.tag)
        if tags:
            return _End(max(tags), tags[max(tags)])
    return _End(-1, set())


def last_step_in(folder: str) -> int:
    """Returns the last step that has a scalar, or -1."""
    return _end_of(folder).step
