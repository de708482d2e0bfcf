"""Generalised planning: PDDL problems with an optimal teacher, and a network for all sizes."""

from keras_noisy.planning._asnet import ASNet
from keras_noisy.planning._load import load

__all__ = ["ASNet", "load"]
