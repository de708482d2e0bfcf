"""What a network's statistics say about the observations that it saw."""

import numpy as np

from keras_noisy.layers import Standardize
from keras_noisy.networks import Network, layers_of
from keras_noisy.scaling._observations import Entries
from keras_noisy.scaling._wiring import Wiring


def input_moments(network: Network) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Returns the flat mean and standard deviation of each leaf that has them, by its index."""
    layers = list(network.standardizers.values()) or layers_of(Standardize, network.model)
    if not layers:
        return {}
    leaves = [index for index, leaf in enumerate(network.spaces.leaves) if not leaf.choices]
    entries = Entries(network.spaces, leaves)
    moments = np.full((2, entries.size), np.nan)
    for layer, found in zip(layers, Wiring(network, layers, entries).inputs, strict=True):
        units = layer.read()
        if found is not None and units.seen.max() > 0:
            deviation = layer.spread / np.where(units.gain > 0, units.gain, np.inf)
            for row, values in zip(moments, (units.centre, deviation), strict=True):
                row[found[found >= 0]] = np.broadcast_to(values, found.shape)[found >= 0]
    parts = {index: moments[:, places.ravel()] for index, places in entries.places.items()}
    return {index: (x[0], x[1]) for index, x in parts.items() if not np.isnan(x).any()}
