"""Says where weights lie and where new ones should, and brings stray variables to a function."""

import collections
import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_noisy.runtime._reuse import ConcreteFunction

#: The device that shares its memory with NumPy.
HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
# In multiply-adds of one pass over a batch. Below this, starting a GPU's kernels takes longer than
# a CPU takes for the whole update.
_LEAST_WORK_FOR_GPU = 2_000_000

Variables = Iterable[keras.Variable | tf.Variable]


def device_of(variables: Variables) -> str | None:
    """Returns the device that holds most of the variables' entries, if there are any variables."""
    entries: collections.Counter[str] = collections.Counter()
    for variable in variables:
        stored = variable.value if isinstance(variable, keras.Variable) else variable
        entries[stored.device] += stored.shape.num_elements() or 0
    return max(entries, key=entries.__getitem__, default=None)


def beside(variables: Variables) -> contextlib.AbstractContextManager[object]:
    """Returns a block whose ops and new variables go where `variables` are."""
    device = device_of(variables)
    return contextlib.nullcontext() if device is None else tf.device(device)


def is_cpu(device: str | None) -> bool:
    return device is None or tf.DeviceSpec.from_string(device).device_type == "CPU"


def device_for(work: float) -> str:
    """Returns the device of an open `tf.device` block, or else the faster one for this work."""
    usual = tf.add(0.0, 0.0).device
    if is_cpu(usual) or work >= _LEAST_WORK_FOR_GPU:
        return usual
    # An op goes to the GPU with or without a block. A strategy tells the two cases apart, since it
    # completes its device's name from the block, and otherwise names the CPU.
    [device] = tf.distribute.OneDeviceStrategy("").extended.worker_devices
    return device


class _Mirror(NamedTuple):
    original: tf.Variable
    copy: tf.Variable
    is_written: bool


class Mirrors:
    """Copies on `device` of those variables of a function that lie elsewhere.

    XLA reaches the variables of one device only. Keras makes an optimizer's counter and learning
    rate with the optimizer, so they often lie apart from the weights.

    Args:
        written: The `id` of each handle that the function may write.

    Attributes:
        captured: The function's captured inputs, with the copies in place of the originals.
    """

    def __init__(self, concrete: ConcreteFunction, device: str, written: set[int]) -> None:
        self._mirrors: dict[int, _Mirror] = {}
        for variable in concrete.variables:
            if variable.device != device:
                with tf.device(device):
                    copy = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
                key = id(variable.handle)
                self._mirrors[key] = _Mirror(variable, copy, is_written=key in written)
        self.captured = [
            self._mirrors[id(tensor)].copy.handle if id(tensor) in self._mirrors else tensor
            for tensor in concrete.captured_inputs
        ]

    def load(self) -> None:
        for mirror in self._mirrors.values():
            mirror.copy.assign(mirror.original, read_value=False)

    def store(self) -> None:
        for mirror in self._mirrors.values():
            if mirror.is_written:
                mirror.original.assign(mirror.copy, read_value=False)
