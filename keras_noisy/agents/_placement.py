"""Chooses the device of a new agent's weights."""

import itertools
import math

import keras

from keras_noisy.agents._settings import Settings
from keras_noisy.envs import Spaces
from keras_noisy.networks import USUAL_WIDTHS, encoded_shape
from keras_noisy.runtime import device_for, device_of

_USUAL_BATCH_SIZE = 64


def choose_device(spaces: Spaces, settings: Settings) -> str:
    """Returns the device of the networks that exist, or else one that suits the default ones."""
    models: list[keras.Model] = [*settings.user_models(), *settings.default_networks().values()]
    device = device_of(weight for model in models for weight in model.weights)
    if device is not None:
        return device
    # The size of a model is unknown until it is built, so it goes where TensorFlow would put it.
    if models or settings.values["encoder"] is not None:
        return device_for(work=math.inf)
    return device_for(work=_default_work(spaces, settings))


def _default_work(spaces: Spaces, settings: Settings) -> int:
    """Estimates the multiply-adds of a default network's pass over one batch."""
    features = sum(math.prod(encoded_shape(leaf)) for leaf in spaces.leaves)
    hidden_units = settings.values.get("hidden_units") or USUAL_WIDTHS
    widths = [features, *hidden_units, spaces.actions.size]
    weights = sum(inputs * units for inputs, units in itertools.pairwise(widths))
    batch_size = settings.values.get("batch_size")
    return weights * (batch_size if isinstance(batch_size, int) else _USUAL_BATCH_SIZE)
