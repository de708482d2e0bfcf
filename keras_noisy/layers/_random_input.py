"""Random numbers that a network takes as an input."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.layers._noisy import NoisyLayer, Shape, Tensor, spread


@register
class RandomInput(NoisyLayer):
    """Gives a network random numbers, such as the quantile levels of IQN or a latent code.

    It reads only the shape of what it is called on: `(batch, ..., features)` gives
    `(batch, ..., size)`. The numbers are noise, so they are random exactly when a noisy layer's
    weights are. At inference, and in an export, each is its mean. The layer has no sigma, so
    `noisy_layers` does not list it.

    Args:
        size: How many numbers each row gets.
        distribution: `"stratified"` cuts [0, 1] into `size` equal parts, and draws one number
            evenly from each, so the means are the parts' midpoints. `"normal"` is standard normal.
        per_sample: Whether each row of a training batch gets its own numbers.
        seed: Seeds the numbers outside an agent.

    Examples:
        >>> levels = kn.layers.RandomInput(4, "stratified")(np.ones((1, 8)))
        >>> keras.ops.convert_to_numpy(levels).tolist()
        [[0.125, 0.375, 0.625, 0.875]]
    """

    has_sigma = False

    def __init__(
        self,
        size: int,
        distribution: str,
        *,
        per_sample: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Half precision has too few values near 1 for quantile levels.
        kwargs = {"dtype": keras.config.dtype_policy().variable_dtype} | kwargs
        super().__init__(per_sample=per_sample, seed=seed, **kwargs)
        self.size = checks.integer("size", size)
        self.distribution = checks.choice("distribution", distribution, ("stratified", "normal"))

    def build(self, input_shape: Shape) -> None:
        if not isinstance(input_shape[0], int | None) or len(input_shape) < 2:
            raise ValueError(
                f"Call '{self.name}' on one tensor of shape (batch, ..., features). "
                f"Received: shape {input_shape}"
            )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        zeros = ops.zeros_like(inputs[..., :1], self.compute_dtype)
        means = zeros + self._means()
        noise = self.current_noise(inputs, training)
        if noise is None:
            return means
        return means + spread(self._deviations(noise["normal"]), rank=len(inputs.shape))

    def _means(self) -> np.ndarray:
        if self.distribution == "normal":
            return np.zeros(self.size, self.compute_dtype)
        return ((np.arange(self.size) + 0.5) / self.size).astype(self.compute_dtype)

    def _deviations(self, normal: Tensor) -> Tensor:
        """Noise of 0 gives no deviation, as it does in every noisy layer."""
        if self.distribution == "normal":
            return normal
        # This is the Box-Muller transform in reverse: `uniform` lies evenly in [0, 1), and the
        # sign is independent of it.
        first = normal[:, : self.size]
        second = normal[:, self.size :]
        uniform = 1 - ops.exp(-(ops.square(first) + ops.square(second)) / 2)
        return ops.sign(first) * uniform / (2 * self.size)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.size)

    def noise_shapes(self) -> dict[str, Shape]:
        return {"normal": (self.size if self.distribution == "normal" else 2 * self.size,)}

    def means_and_sigmas(self) -> dict[str, tuple[keras.Variable, keras.Variable]]:
        return {}

    def get_config(self) -> dict[str, Any]:
        names = ("size", "distribution", "per_sample", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}
