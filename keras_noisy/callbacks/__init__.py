"""Keras callbacks that show what the noise does, for agents and for plain `model.fit`."""

from keras_noisy.callbacks._graph import write_graph
from keras_noisy.callbacks._sigma_logger import SigmaLogger
from keras_noisy.callbacks._stop_on_return import StopOnReturn
from keras_noisy.callbacks._tensorboard import NoisyTensorBoard

__all__ = ["NoisyTensorBoard", "SigmaLogger", "StopOnReturn", "write_graph"]


def __dir__() -> list[str]:
    return __all__
