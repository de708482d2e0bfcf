"""Noisy layers and heads for any Keras model, and functions that find, draw and strip noise."""

from keras_noisy.layers._background import SubtractBackground
from keras_noisy.layers._blur import Blur
from keras_noisy.layers._conv import NoisyConv1D, NoisyConv2D
from keras_noisy.layers._convert import add_noise, strip_noise
from keras_noisy.layers._copy import (
    attributes,
    copy_model,
    is_graph_model,
    refresh_statistics,
    share_again,
    shared_paths,
)
from keras_noisy.layers._dense import NoisyDense
from keras_noisy.layers._dueling import DuelingHead
from keras_noisy.layers._effect import noise_effect
from keras_noisy.layers._einsum import NoisyEinsumDense
from keras_noisy.layers._held import HeldNoise
from keras_noisy.layers._inspect import (
    layer_sigma_stats,
    layers_by_path,
    noisy_layers,
    own_weights,
    random_layers,
    read,
    sigma_stats,
)
from keras_noisy.layers._lookup import LOOKUP_WIDTH
from keras_noisy.layers._lookup import Dense as LookupDense
from keras_noisy.layers._naf import NAFHead, quadratic_advantage
from keras_noisy.layers._noisy import NoisyLayer, supply
from keras_noisy.layers._normalization import LayerNormalization
from keras_noisy.layers._posterior import PosteriorHead
from keras_noisy.layers._prior import PRIOR_WAVES, Prior
from keras_noisy.layers._products import Conv2D as ProductConv2D
from keras_noisy.layers._random_input import RandomInput
from keras_noisy.layers._return_scale import OutputUnits, ReturnScale, returns_in
from keras_noisy.layers._samples import NoiseLayout, Sample, call_with_noise, sample_noise
from keras_noisy.layers._standardize import (
    MOST_DEVIATIONS,
    NO_LIMIT,
    WIDE_DTYPES,
    Standardize,
    measured_by_agent,
)

__all__ = [
    "DuelingHead",
    "HeldNoise",
    "NAFHead",
    "NoisyConv1D",
    "NoisyConv2D",
    "NoisyDense",
    "NoisyEinsumDense",
    "NoisyLayer",
    "PosteriorHead",
    "RandomInput",
    "Standardize",
    "add_noise",
    "call_with_noise",
    "noise_effect",
    "noisy_layers",
    "sample_noise",
    "sigma_stats",
    "strip_noise",
]


def __dir__() -> list[str]:
    return __all__
