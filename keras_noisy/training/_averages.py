"""Stands in for Keras's `SwapEMAWeights`.

Keras's own swap knows one optimizer, and would swap in zeros before the first update.
"""

from collections.abc import Callable

import keras

from keras_noisy.runtime import uninterrupted
from keras_noisy.training._metrics import Logs


class AverageSwap(keras.callbacks.Callback):
    """Shows the optimizers' averages of the weights to validation, and to an epoch's callbacks.

    Args:
        swap_averages: Puts the averages in place of the weights, or for `False` undoes that.
        swap_on_epoch: As in `SwapEMAWeights`.

    Attributes:
        is_swapped_for_epoch: Whether the averages stay until the epoch's last callback has run.
    """

    def __init__(self, swap_averages: Callable[[bool], None], swap_on_epoch: bool) -> None:
        super().__init__()
        self.is_swapped_for_epoch = False
        self._swap_averages = swap_averages
        self._swap_on_epoch = swap_on_epoch

    def swap(self, averaged: bool) -> None:
        with uninterrupted():
            self._swap_averages(averaged)
            self.is_swapped_for_epoch = False

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.swap(self._swap_on_epoch)
        self.is_swapped_for_epoch = self._swap_on_epoch

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self.swap(averaged=True)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self.swap(averaged=False)
