"""What makes a layer noisy, and how a noise sample reaches it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_noisy._common import checks

Tensor = Any
Shape = tuple[Any, ...]
LayerSample = dict[str, Tensor]

# Keras passes only `training` to nested layers, so noise samples go through a context variable.
_SUPPLIED: contextvars.ContextVar[dict[int, LayerSample] | None] = contextvars.ContextVar(
    "keras_noisy_samples", default=None
)


@contextlib.contextmanager
def supply(samples: dict[int, LayerSample]) -> Iterator[None]:
    """Within the block, a layer uses the sample under its `id`, or its means if there is none."""
    token = _SUPPLIED.set(samples)
    try:
        yield
    finally:
        _SUPPLIED.reset(token)


class NoisyLayer(keras.layers.Layer):
    """A layer that is a pure function of its weights, its inputs and a noise sample."""

    #: Whether a sample may hold several draws on its second axis, which becomes the output's last.
    takes_many_draws = False

    def __init__(self, *, per_sample: bool, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.per_sample = checks.flag("per_sample", per_sample)
        self.seed = checks.optional_integer("seed", seed, 0)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def noise_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each array of a sample, without its leading axis."""
        raise NotImplementedError

    def from_normal(self, normal: Tensor, xp: Any) -> Tensor:
        """Turns standard normal values into noise. `xp` is `numpy` or `keras.ops`."""
        return normal

    def means_and_sigmas(self) -> dict[str, tuple[keras.Variable, keras.Variable]]:
        """Returns the variables under "kernel" and, if there is one, "bias"."""
        raise NotImplementedError

    def without_noise(self) -> keras.layers.Layer:
        """Returns an unbuilt noise-free layer whose weights are named like this layer's means."""
        raise NotImplementedError

    def _noise(self, inputs: Tensor, training: bool | None) -> LayerSample | None:
        """Returns the sample for this call, or `None` for the means."""
        supplied = _SUPPLIED.get()
        if supplied is not None:
            sample = supplied.get(id(self))
        elif training:
            rows = ops.shape(inputs)[0] if self.per_sample else 1
            sample = {
                name: self.from_normal(
                    keras.random.normal((rows, *shape), dtype="float32", seed=self.seed_generator),
                    ops,
                )
                for name, shape in self.noise_shapes().items()
            }
        else:
            sample = None
        if sample is None:
            return None
        return {name: ops.cast(value, self.compute_dtype) for name, value in sample.items()}


def spread(noise: Tensor, rank: int, axis: int = -1) -> Tensor:
    """Reshapes `(rows, n)` to broadcast over a tensor of `rank` with its features on `axis`."""
    if rank == 2:
        return noise
    shape = [-1] + [1] * (rank - 1)
    shape[axis] = noise.shape[-1]
    return ops.reshape(noise, shape)
