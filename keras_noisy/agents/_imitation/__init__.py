"""One policy, learned from teachers on many problems."""

from keras_noisy.agents._imitation._agent import Imitation
from keras_noisy.agents._imitation._problem import Problem

__all__ = ["Imitation", "Problem"]
