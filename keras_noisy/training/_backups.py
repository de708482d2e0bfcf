"""Starts a run under Keras's `BackupAndRestore`: afresh, or from where a backup left off."""

import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras.callbacks import BackupAndRestore

from keras_noisy._common import paths
from keras_noisy.training._budget import Budget
from keras_noisy.training._progress import Progress
from keras_noisy.training._run_lock import ExpectedBackup, OpenRun


def restore_or_start(
    backups: Sequence[BackupAndRestore],
    budget: Budget,
    progress: Progress,
    lock: OpenRun,
    describe: Callable[[], dict[str, Any]],
) -> None:
    """Lets the backups restore the agent, and then has `progress` say where the run ends."""
    start = budget.position()
    description = None
    if backups:
        description = describe()
        if budget.total is not None:
            description |= {f"{budget.unit}s": budget.total, "trained_before": start > 0}
        with lock.expecting(ExpectedBackup(description, progress.last_began)):
            for backup in backups:
                _drop_broken_metadata(backup.backup_dir)
                backup.on_train_begin()

    # An agent that finds the end of its own last `fit` is asked for a further one.
    is_own = progress.fit_began == progress.last_began
    is_further = is_own and progress.fit_end is not None and start >= progress.fit_end
    progress.resumed = progress.fit_end is not None and not is_further
    if progress.resumed:
        return
    progress.forget_fit()
    progress.fit_end = start + budget.length
    progress.fit_began = time.time()
    progress.fit_description = description
    # This lets a run that is killed in its first epoch be recognised as resumable.
    for backup in backups:
        backup.model.save_weights(os.path.join(backup.backup_dir, "latest.weights.h5"))


def _drop_broken_metadata(folder: paths.PathLike) -> None:
    """Keras refuses a metadata file that a kill cut short. The weights file holds all of it."""
    for name in ("training_metadata.json", "training_metadata.json.bkp"):
        path = os.path.join(folder, name)
        if not tf.io.gfile.exists(path):
            continue
        try:
            json.loads(paths.read_bytes(path))["epoch"]
        except (ValueError, KeyError, TypeError):
            tf.io.gfile.remove(path)
