"""Keeps the rows of Keras's `CSVLogger` under the right column names."""

import csv

import tensorflow as tf
from keras import callbacks as stock

from keras_noisy._common.csv_log import with_guard
from keras_noisy.training._metrics import Logs


def as_row(logger: stock.CSVLogger, logs: Logs) -> Logs:
    """Returns the logs under their column names, and has `logger` follow an existing header."""
    row = {with_guard(key): value for key, value in logs.items()}
    if logger.keys is None and logger.append and (header := _header(logger)):
        if missing := sorted(row.keys() - set(header)):
            raise ValueError(
                f"CSVLogger cannot append to '{logger.filename}', which has no columns for "
                f"{missing}. Give this run a file of its own."
            )
        logger.keys = header[1:]  # Keras writes the column "epoch" first.
    return row


def _header(logger: stock.CSVLogger) -> list[str]:
    with tf.io.gfile.GFile(logger.filename) as file:
        return next(csv.reader(file, delimiter=logger.sep), [])
