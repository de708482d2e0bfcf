"""A small model around each layer, with no argument left at its default."""

import keras
import numpy as np

from keras_noisy import layers

L2 = keras.regularizers.L2(0.01)
NOISE = {"sigma0": 0.3, "sigma_regularizer": L2, "kernel_regularizer": L2, "seed": 3}
AFFINE = NOISE | {
    "activation": "tanh",
    "kernel_initializer": "he_normal",
    "bias_initializer": "ones",
    "bias_regularizer": L2,
    "activity_regularizer": L2,
    "kernel_constraint": keras.constraints.MaxNorm(5),
    "bias_constraint": "non_neg",
}
MAKERS = {
    "dense": lambda: layers.NoisyDense(2, per_sample=True, **AFFINE),
    "independent": lambda: layers.NoisyDense(2, use_bias=False, factorized=False, **AFFINE),
    "conv": lambda: layers.NoisyConv2D(2, (2, 1), strides=2, padding="same", groups=2, **AFFINE),
    "conv1d": lambda: layers.NoisyConv1D(2, 2, padding="causal", dilation_rate=2, **AFFINE),
    "einsum": lambda: layers.NoisyEinsumDense(
        "abc,cde->abde", (None, 2, 3), bias_axes="e", per_sample=True, **AFFINE
    ),
    "dueling": lambda: layers.DuelingHead(
        2, hidden_units=3, activation="elu", num_atoms=3, noisy=True, **NOISE
    ),
    "naf": lambda: layers.NAFHead(
        2, covariance="diagonal", mu_activation="tanh", noisy=True, **NOISE
    ),
    "posterior": lambda: layers.PosteriorHead(2, index_dim=3, prior_scale=2.0, seed=3),
}


def inputs_for(kind):
    shape = {"conv": (6, 3, 3, 4), "conv1d": (6, 3, 4), "einsum": (6, 3, 4)}.get(kind, (6, 4))
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def apply(layer, x):
    if isinstance(layer, layers.NAFHead):
        return layer(x)["mu"]
    return layer(x, x) if type(layer).__name__.startswith("Posterior") else layer(x)


class Subclassed(keras.Model):
    """It takes a layer as an argument and has no `get_config`, so Keras cannot clone it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x, training=None):
        return apply(self.inner, x)


def make(kind, form="functional"):
    layer, x = MAKERS[kind](), inputs_for(kind)
    inputs = keras.Input(x.shape[1:])
    if form == "subclassed":
        model = Subclassed(layer)
        model(x)
        return model
    if form == "sequential" and kind not in ("naf", "posterior"):
        return keras.Sequential([inputs, layer])
    model = keras.Model(inputs, apply(layer, inputs))
    return keras.Sequential([keras.Input(x.shape[1:]), model]) if form == "sequential" else model
