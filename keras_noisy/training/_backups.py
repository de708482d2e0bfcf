"""Tells the backup of this `fit` from that of another."""

import dataclasses
import json
import os
from typing import Any

import tensorflow as tf

from keras_noisy._common import paths


@dataclasses.dataclass(frozen=True)
class ExpectedBackup:
    """What a backup must be of, for the `fit` that is starting to take it.

    Attributes:
        description: The JSON values that a rerun of the same program would repeat.
        last_began: When this agent began its last `fit`, which it may always finish.
    """

    description: dict[str, Any]
    last_began: float | None

    def is_own(self, saved_progress: dict[str, Any]) -> bool:
        """Whether this very agent wrote the backup."""
        return self.last_began is not None and saved_progress["fit_began"] == self.last_began

    def differences(self, saved_progress: dict[str, Any]) -> dict[str, Any]:
        """Returns the backup's value of each thing in which its `fit` differs from this one."""
        saved = saved_progress.get("fit_description", {})
        return {key: value for key, value in saved.items() if self.description.get(key) != value}


def drop_broken_metadata(folder: paths.PathLike) -> None:
    """Keras refuses a metadata file that a kill cut short. The weights file holds all of it."""
    for name in ("training_metadata.json", "training_metadata.json.bkp"):
        if tf.io.gfile.exists(path := os.path.join(folder, name)):
            try:
                json.loads(paths.read_bytes(path))["epoch"]
            except (ValueError, KeyError, TypeError):
                tf.io.gfile.remove(path)
