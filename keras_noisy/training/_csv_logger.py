"""Keeps the rows of Keras's `CSVLogger` under the right column names."""

import contextlib
import csv

import tensorflow as tf
from keras import callbacks as stock

from keras_noisy._common.csv_log import with_guard
from keras_noisy.training._metrics import LATE_LOGS, Logs


def as_row(logger: stock.CSVLogger, logs: Logs) -> Logs:
    """Returns the logs under their column names, and has `logger` follow an existing header."""
    row = {with_guard(key): value for key, value in logs.items()}
    if logger.keys is None and logger.append and (header := _header(logger)):
        if missing := sorted(row.keys() - set(header) - LATE_LOGS):
            raise ValueError(
                f"CSVLogger cannot append to '{logger.filename}', which has no columns for "
                f"{missing}. Give this run a file of its own."
            )
        logger.keys = header[1:]  # Keras writes the column "epoch" first.
    if logger.keys is not None and (late := sorted((row.keys() & LATE_LOGS) - set(logger.keys))):
        with contextlib.suppress(OSError, tf.errors.OpError):  # The next epoch tries again.
            _add_columns(logger, late)
    return row


def _add_columns(logger: stock.CSVLogger, names: list[str]) -> None:
    """Writes the file again with further columns, which are NaN so far, and reopens it."""
    with tf.io.gfile.GFile(logger.filename) as file:
        header, *rows = csv.reader(file, delimiter=logger.sep)
    partial = f"{logger.filename}.partial"
    with tf.io.gfile.GFile(partial, "w") as file:
        writer = csv.writer(file, delimiter=logger.sep)
        writer.writerow(header + names)
        writer.writerows(row + ["nan"] * len(names) for row in rows if row)
    appends = logger.append
    logger.on_train_end()
    try:
        tf.io.gfile.rename(partial, logger.filename, overwrite=True)
        header += names
    finally:
        logger.append = True
        logger.on_train_begin()
        logger.append = appends
        logger.keys = header[1:]


def _header(logger: stock.CSVLogger) -> list[str]:
    with tf.io.gfile.GFile(logger.filename) as file:
        return next(csv.reader(file, delimiter=logger.sep), [])
