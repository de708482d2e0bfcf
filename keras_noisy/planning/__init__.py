"""Generalised planning: PDDL problems with a teacher, and a network for all sizes."""

from keras_noisy.planning._asnet import ASNet
from keras_noisy.planning._load import load
from keras_noisy.planning._plan import plan

__all__ = ["ASNet", "load", "plan"]


def __dir__() -> list[str]:
    return __all__
