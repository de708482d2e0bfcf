"""Gives each run a TensorBoard folder of its own."""

import dataclasses
import json

import tensorflow as tf

from keras_noisy._common import locks, paths
from keras_noisy.callbacks._event_files import last_step_in
from keras_noisy.callbacks._runs import CurveEnd, Fit

# This file in a run's folder holds its `CurveEnd`.
_RECORD = "keras_noisy_run.json"


class RunFolder:
    """The folder of one `fit`: `root`, or its subfolder `run_2`, `run_3` and so on.

    Attributes:
        path: The folder, once it is claimed.
    """

    def __init__(self, root: str, fit: Fit) -> None:
        self._root = root
        self._fit = fit
        self._run_id = fit.new_run_id()
        self.path = root

    def claim(self, step: int, fingerprint: str) -> None:
        """Takes the folder whose curve this `fit` goes on with, or else a new one."""
        with paths.os_errors(), locks.exclusive(f"{self._root}/{_RECORD}"):
            records = {folder: _read(folder) for folder in self._folders()}
            ends = {folder: end for folder, end in records.items() if end is not None}
            found = self._fit.curve_to_extend(ends, step, fingerprint)
            if found is None:
                self.path = self._unused_folder()
            else:
                self.path = found
                self._run_id = ends[found].run_id
                step = max(step, ends[found].step)
            # With no fingerprint, the folder does not look free to a fork that starts meanwhile.
            self._record(step, fingerprint="")

    def advance(self, step: int, fingerprint: str) -> None:
        """Records that the curve reaches `step`. If a fork has claimed the folder, it moves."""
        with paths.os_errors(), locks.exclusive(f"{self._root}/{_RECORD}"):
            end = _read(self.path)
            if end is not None and end.fit_id != self._fit.fit_id:
                self.path = self._unused_folder()
                self._run_id = self._fit.new_run_id()
            self._record(step, fingerprint)

    def _folders(self) -> list[str]:
        """Also finds the folders after one that was deleted."""
        names = [name.rstrip("/").rpartition("/")[2] for name in tf.io.gfile.listdir(self._root)]
        numbered = [name for name in names if name.startswith("run_") and name[4:].isdigit()]
        return [self._root, *(f"{self._root}/{name}" for name in sorted(numbered))]

    def _unused_folder(self) -> str:
        if _read(self._root) is None and last_step_in(self._root) < 0:
            return self._root
        number = 2
        while tf.io.gfile.exists(f"{self._root}/run_{number}"):
            number += 1
        return f"{self._root}/run_{number}"

    def _record(self, step: int, fingerprint: str) -> None:
        end = CurveEnd(
            run_id=self._run_id,
            fit_id=self._fit.fit_id,
            unit=self._fit.unit,
            step=step,
            fingerprint=fingerprint,
        )
        # `atomic_path` would wait for the disk at every epoch. A lost record only ends a curve.
        path = f"{self.path}/{_RECORD}"
        tf.io.gfile.makedirs(self.path)
        with tf.io.gfile.GFile(f"{path}.partial", "w") as file:
            file.write(json.dumps(dataclasses.asdict(end)))
        tf.io.gfile.rename(f"{path}.partial", path, overwrite=True)


def _read(folder: str) -> CurveEnd | None:
    """Returns `None` for a folder with no readable record. No run goes on in such a folder."""
    try:
        return CurveEnd(**json.loads(paths.read_bytes(f"{folder}/{_RECORD}")))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
