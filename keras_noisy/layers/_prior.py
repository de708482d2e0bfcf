"""A frozen random function of the observation, and the noise-free head that keeps it."""

import math
from typing import Any

import keras
from keras import initializers, ops

from keras_noisy._common.parts import register
from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._lookup import product
from keras_noisy.layers._noisy import Shape, Tensor

PRIOR_WAVES = 64
# Two one-hot inputs get nearly unrelated values, and inputs 0.3 apart get similar ones.
_FREQUENCY = 1.5
#: Keeps the prior's mean small relative to its spread: with a low mean, most noise samples would
#: never choose that action.
MEAN_SHARE = 0.1


class Prior(keras.layers.Layer):
    """Random Fourier features: each output approximates a unit-variance Gaussian process sample.

    Unlike a random ReLU network's, the output's magnitude does not depend on the input's.
    """

    def __init__(self, units: int, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.seed = seed

    def build(self, input_shape: Shape) -> None:
        seeds = seed_stream(self.seed)
        self.frequency = self.add_weight(
            name="frequency",
            shape=(math.prod(input_shape[1:]), PRIOR_WAVES),
            initializer=initializers.RandomNormal(0, _FREQUENCY, next(seeds)),
            trainable=False,
        )
        self.phase = self.add_weight(
            name="phase",
            shape=(PRIOR_WAVES,),
            initializer=initializers.RandomUniform(0, 2 * math.pi, next(seeds)),
            trainable=False,
        )
        self.amplitude = self.add_weight(
            name="amplitude",
            shape=(PRIOR_WAVES, self.units),
            initializer=initializers.RandomNormal(0, math.sqrt(2 / PRIOR_WAVES), next(seeds)),
            trainable=False,
        )

    def call(self, inputs: Tensor) -> Tensor:
        flat = ops.reshape(ops.cast(inputs, self.compute_dtype), (-1, self.frequency.shape[0]))
        return ops.matmul(ops.cos(product(flat, self.frequency) + self.phase), self.amplitude)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units, "seed": self.seed}


@register
class PosteriorMean(keras.layers.Layer):
    """What `strip_noise` leaves of a `PosteriorHead`: its Q-values at an index of zero."""

    def __init__(self, num_actions: int, index_dim: int, prior_scale: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_actions = num_actions
        self.index_dim = index_dim
        self.prior_scale = prior_scale

    def build(self, features_shape: Shape, observation_shape: Shape) -> None:
        self.kernel = self.add_weight(
            (features_shape[-1], self.num_actions), "zeros", name="kernel"
        )
        self.bias = self.add_weight((self.num_actions,), "zeros", name="bias")
        units = self.num_actions * (1 + self.index_dim)
        self.prior = Prior(units, name="prior", dtype=self.dtype_policy)
        self.prior.build(observation_shape)

    def call(self, features: Tensor, observation: Tensor) -> Tensor:
        prior = self.prior(observation)[:, : self.num_actions]
        return ops.matmul(features, self.kernel) + self.bias + MEAN_SHARE * self.prior_scale * prior

    def get_config(self) -> dict[str, Any]:
        names = ("num_actions", "index_dim", "prior_scale")
        return super().get_config() | {name: getattr(self, name) for name in names}
