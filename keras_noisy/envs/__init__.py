"""Environments that come with keras_noisy."""

from keras_noisy.envs._atari import atari
from keras_noisy.envs._deep_sea import DeepSea

__all__ = ["DeepSea", "atari"]
