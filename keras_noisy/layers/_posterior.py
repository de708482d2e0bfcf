"""A Q head whose noise represents its uncertainty about the Q-values."""

import math
from types import ModuleType
from typing import Any

import keras
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._noisy import NoisyLayer, Shape, Tensor
from keras_noisy.layers._prior import MEAN_SHARE, PosteriorMean, Prior


@register
class PosteriorHead(NoisyLayer):
    """Q-values that are affine in a random index `xi`, over a frozen random prior.

    `Q(s, a, xi) = (A_a xi + b_a) . features(s) + prior(s, a, xi)` (Li et al., 2024). When
    `PosteriorDQN` fits every `xi` to its own target, `A` learns to cancel the prior where there is
    data, and the prior's spread stays where there is none. `A` is the layer's `kernel_sigma`.

    Call it as `head(features, observation)`; it returns `(batch, num_actions)`. Give it the raw
    observation: a prior of the trained features would shrink everywhere at once. The noise is
    `{"index": (1 or batch, index_dim)}`, a unit vector, and is zero at inference.

    Args:
        num_actions: Number of discrete actions.
        index_dim: The dimension of `xi`.
        prior_scale: The spread of Q where there is no data, in units of return.
        seed: Seeds the initial weights, the prior and the noise.

    Examples:
        >>> head = kn.layers.PosteriorHead(3)
        >>> tuple(head(np.ones((2, 8)), np.ones((2, 5, 5))).shape)
        (2, 3)
    """

    takes_many_draws = True

    def __init__(
        self,
        num_actions: int,
        *,
        index_dim: int = 8,
        prior_scale: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(per_sample=False, seed=seed, **kwargs)
        self.num_actions = checks.integer("num_actions", num_actions)
        self.index_dim = checks.integer("index_dim", index_dim)
        self.prior_scale = checks.number("prior_scale", prior_scale)

    def build(self, features_shape: Shape, observation_shape: Shape) -> None:
        if len(features_shape) != 2:
            raise ValueError(
                f"Call '{self.name}' as head(features, observation), with features of shape "
                f"(batch, features). Received features of shape {features_shape}."
            )
        seeds = seed_stream(self.seed)
        features = features_shape[-1]
        limit = 1 / math.sqrt(features)
        slopes = self.index_dim * self.num_actions
        uniform = keras.initializers.RandomUniform(-limit, limit, next(seeds))
        self.kernel = self.add_weight((features, self.num_actions), uniform, name="kernel")
        self.bias = self.add_weight((self.num_actions,), "zeros", name="bias")
        uniform = keras.initializers.RandomUniform(-limit, limit, next(seeds))
        self.kernel_sigma = self.add_weight((features, slopes), uniform, name="kernel_sigma")
        self.bias_sigma = self.add_weight((slopes,), "zeros", name="bias_sigma")
        units = self.num_actions * (1 + self.index_dim)
        self.prior = Prior(units, next(seeds), name="prior", dtype=self.dtype_policy)
        self.prior.build(observation_shape)

    def call(self, features: Tensor, observation: Tensor, training: bool | None = None) -> Tensor:
        actions = self.num_actions
        prior = self.prior_scale * self.prior(observation)
        mean = ops.matmul(features, self.kernel) + self.bias + MEAN_SHARE * prior[:, :actions]
        noise = self.current_noise(features, training)
        if noise is None:
            return mean
        slopes = ops.matmul(features, self.kernel_sigma) + self.bias_sigma + prior[:, actions:]
        slopes = ops.reshape(slopes, (-1, actions, self.index_dim))
        index = noise["index"]
        if len(index.shape) == 2:
            return mean + ops.sum(slopes * index[:, None, :], axis=-1)
        # Many draws at once, `(1, M, index_dim)`, for an update: the result is `(B, A, M)`.
        return mean[:, :, None] + ops.matmul(slopes, ops.transpose(index[0]))

    def compute_output_shape(self, features_shape: Shape, observation_shape: Shape) -> Shape:
        return (features_shape[0], self.num_actions)

    def noise_shapes(self) -> dict[str, Shape]:
        return {"index": (self.index_dim,)}

    def from_normal(self, normal: Tensor, xp: ModuleType) -> Tensor:
        return normal / xp.sqrt(xp.sum(xp.square(normal), axis=-1, keepdims=True) + 1e-12)

    def means_and_sigmas(self) -> dict[str, tuple[keras.Variable, keras.Variable]]:
        return {"kernel": (self.kernel, self.kernel_sigma), "bias": (self.bias, self.bias_sigma)}

    def without_noise(self) -> keras.layers.Layer:
        config = self.get_config()
        del config["seed"]
        return PosteriorMean.from_config(config)

    def get_config(self) -> dict[str, Any]:
        names = ("num_actions", "index_dim", "prior_scale", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}
