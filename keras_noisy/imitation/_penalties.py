"""The L1, L2 and group-lasso penalties of a network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_noisy.layers import layers_by_path, own_weights

Tensor = Any

# A bias cannot amplify an input, so it is penalised less.
_BIAS_SHARE = 0.05
# Keeps the square root's gradient finite for a unit that is all zero.
_TINY = 1e-12


class _AffineWeights(NamedTuple):
    kernels: list[keras.Variable]
    biases: list[keras.Variable]


def l1(network: keras.Model) -> Tensor:
    return _weighted(network, ops.abs)


def l2(network: keras.Model) -> Tensor:
    return _weighted(network, ops.square) / 2


def group_lasso(network: keras.Model) -> Tensor:
    """Sums the L2 norm of each unit's incoming weights and bias, in all layers but the last."""
    last = network
    while isinstance(last, keras.Model) and any(layer.weights for layer in last.layers):
        last = [layer for layer in last.layers if layer.weights][-1]
    output_weights = {id(weight) for weight in last.weights}
    total = _zero(network)
    for kernels, biases in _affine_weights(network):
        # A layer's weights feed the same units if their last axes have the same size.
        squares: dict[int, Tensor] = {}
        for weight in (*kernels, *biases):
            if id(weight) not in output_weights:
                units = weight.shape[-1]
                column_sums = ops.sum(ops.reshape(ops.square(weight), (-1, units)), 0)
                squares[units] = squares.get(units, _TINY) + column_sums
        total += sum(ops.sum(ops.sqrt(square)) for square in squares.values())
    return total


def _weighted(network: keras.Model, size: Callable[[keras.Variable], Tensor]) -> Tensor:
    total = _zero(network)
    for kernels, biases in _affine_weights(network):
        total += sum(ops.sum(size(kernel)) for kernel in kernels)
        total += _BIAS_SHARE * sum(ops.sum(size(bias)) for bias in biases)
    return total


def _affine_weights(network: keras.Model) -> list[_AffineWeights]:
    """Returns each layer's trainable matrices and biases, without sigma or normalisation."""
    found = []
    seen: set[int] = set()
    for layer in (network, *layers_by_path(network).values()):
        weights = [w for w in own_weights(layer) if w.trainable and id(w) not in seen]
        seen.update(map(id, weights))
        weights = [w for w in weights if not w.name.endswith(("_sigma", "gamma", "beta"))]
        biases = [w for w in weights if w.name == "bias"]
        kernels = [w for w in weights if w.name != "bias" and len(w.shape) > 1]
        found.append(_AffineWeights(kernels, biases))
    return found


def _zero(network: keras.Model) -> Tensor:
    return ops.zeros((), network.trainable_weights[0].dtype)


PENALTIES = {"l1": l1, "l2": l2, "group_lasso": group_lasso}
