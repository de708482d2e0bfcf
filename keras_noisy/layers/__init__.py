"""Noisy layers and heads for any Keras model, and functions that find, draw and strip noise."""

from keras_noisy.layers._conv import NoisyConv2D
from keras_noisy.layers._convert import add_noise, strip_noise
from keras_noisy.layers._dense import NoisyDense
from keras_noisy.layers._dueling import DuelingHead
from keras_noisy.layers._inspect import noisy_layers, sigma_stats
from keras_noisy.layers._naf import NAFHead
from keras_noisy.layers._posterior import PosteriorHead
from keras_noisy.layers._samples import call_with_noise, sample_noise

__all__ = [
    "DuelingHead",
    "NAFHead",
    "NoisyConv2D",
    "NoisyDense",
    "PosteriorHead",
    "add_noise",
    "call_with_noise",
    "noisy_layers",
    "sample_noise",
    "sigma_stats",
    "strip_noise",
]
