"""What a network's running statistics say about the observations that it saw."""

import numpy as np

from keras_noisy.networks._network import Network
from keras_noisy.networks._statistics import layers_of
from keras_noisy.networks._units import Standardize


def input_moments(network: Network) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Returns the flat mean and standard deviation of each leaf that has them, by its index."""
    moments = {}
    for layer in layers_of(Standardize, [network.model]):
        mean, _, _, deviation, count = layer.read()
        if count.max() > 0:
            moments[layer.part] = mean.ravel(), deviation.ravel()
    if network.normalizer is not None:
        mean, variance, count = network.normalizer.get_weights()
        if count > 0:
            for index, (start, end) in network.normalizer._columns.items():
                moments[index] = mean[start:end], np.sqrt(variance[start:end])
    return moments
