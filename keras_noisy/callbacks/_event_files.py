"""Writes one run's TensorBoard summaries, with steps that never go backwards."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_noisy._common import paths

#: Writes one summary of a tag and a value at a step, as `tf.summary.scalar` does.
Write = Callable[[str, Any, int], Any]

SETTINGS_TAG = "settings"
_PREFIX = "events.out.tfevents."


class EventLog:
    """Writes the event files of a run that is currently at `step`.

    Runs take the folders `log_dir`, `log_dir/run_2`, and so on. A run that is past step 0 goes
    back to the one whose settings are most like its `settings`, and any other takes the last. If
    that holds later steps, which this run does not resume, it opens the next.

    Attributes:
        last_step: The last step that the folder held when it was opened, or -1.
    """

    def __init__(self, log_dir: str, step: int, resumed: bool, settings: str) -> None:
        def distance(end: _End) -> tuple[int, bool]:
            differing = set(end.settings.splitlines()) ^ set(settings.splitlines())
            return len(differing), end.step != step and not resumed

        self._waiting: list[tuple[Write, str, Any, int]] = []
        with paths.os_errors():
            folders = [log_dir]
            while tf.io.gfile.exists(later := f"{log_dir}/run_{len(folders) + 1}"):
                folders.append(later)
            ends = {name: _end_of(name) for name in reversed(folders if step else folders[-1:])}
            self.folder = min(ends, key=lambda name: distance(ends[name]))  # The newest, in a tie.
            self.last_step = ends[self.folder].step
            if self.last_step > step and not resumed:
                self.folder, self.last_step = later, -1
            self._writer = _new_writer(self.folder)

    def add(self, write: Write, values: dict[str, Any], step: int) -> None:
        """Queues a summary for each tag, until `flush`."""
        self._waiting += [(write, tag, value, step) for tag, value in values.items()]

    def flush(self) -> None:
        """Writes the queued summaries. On failure, warns and keeps them for the next call."""
        try:
            if self._writer is None:
                step, tags, _ = _end_of(self.folder)  # A failed write may be partly on disk.
                self._waiting = [
                    x
                    for x in self._waiting
                    if x[0] is not tf.summary.scalar or (x[3], x[1] not in tags) > (step, False)
                ]
                self._writer = _new_writer(self.folder)
            with self._writer.as_default(), tf.summary.record_if(True):
                for write, tag, value, step in self._waiting:
                    write(tag, value, step)
            self._writer.flush()
            self._waiting = []
        except (OSError, tf.errors.OpError) as error:
            warnings.warn(
                f"NoisyTensorBoard cannot write to '{self.folder}'. It keeps its values, and tries "
                f"again until the end of `fit`: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        finally:
            if self._waiting:  # Also after Ctrl-C.
                self._drop_writer()

    def close(self) -> None:
        if self._waiting:
            self.flush()
        self._drop_writer()

    def _drop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError, tf.errors.OpError):
                writer.close()


def _new_writer(folder: str) -> Any:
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


class _End(NamedTuple):
    """A folder's last step that has a scalar (or -1), that step's tags, and the last settings."""

    step: int
    tags: set[str]
    settings: str


def _end_of(folder: str) -> _End:
    last_settings = ""
    for name in reversed(_event_files(folder)):
        tags: dict[int, set[str]] = {}
        settings = ""
        with contextlib.suppress(tf.errors.DataLossError):  # A crash may truncate the last event.
            for record in tf.data.TFRecordDataset(f"{folder}/{name}").as_numpy_iterator():
                event = tf.compat.v1.Event.FromString(record)
                for value in event.summary.value:
                    is_old = value.HasField("simple_value")  # The scalar format of 0.1.0.
                    if is_old or value.metadata.plugin_data.plugin_name == "scalars":
                        tags.setdefault(event.step, set()).add(value.tag)
                    elif value.tag == SETTINGS_TAG and value.tensor.string_val:
                        settings = value.tensor.string_val[0].decode()
        last_settings = last_settings or settings
        if tags:
            return _End(max(tags), tags[max(tags)], last_settings)
    return _End(-1, set(), last_settings)
