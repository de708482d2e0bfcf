"""A model that keeps one noise sample until it is told to draw another."""

from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks, configs
from keras_noisy._common.parts import register
from keras_noisy._common.seeds import derive_seed, fresh_seed
from keras_noisy.layers._generators import making_layers, noise_generator
from keras_noisy.layers._inspect import built_random_layers
from keras_noisy.layers._noisy import Tensor, draw_samples, is_noise_supplied
from keras_noisy.layers._samples import NoiseLayout
from keras_noisy.layers._tracing import require_advancing_seeds


@register
class HeldNoise(keras.Model):
    """Calls a model with one noise sample, which stays until `resample`.

    Hold a sample for an episode, and the policy explores in one consistent way. The sample is in a
    variable, so `predict`, `tf.function` and XLA see each new one, and a saved file keeps it. The
    weights are the model's own, so this follows its training.

    Args:
        model: A built model with noisy layers.
        batch_size: 1 gives one sample for any number of rows. A larger number gives each of that
            many rows its own, as for a vector environment.
        seed: Seeds the samples.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), kn.layers.NoisyDense(2)])
        >>> actor = kn.layers.HeldNoise(model, seed=0)
        >>> x = np.ones((1, 4))
        >>> first = actor(x)
        >>> np.array_equal(actor(x), first)
        True
        >>> actor.resample()
        >>> np.array_equal(actor(x), first)
        False
    """

    def __init__(
        self, model: keras.layers.Layer, batch_size: int = 1, seed: int | None = None, **kwargs: Any
    ) -> None:
        # The inner model casts its own inputs.
        super().__init__(**{"autocast": False} | kwargs)
        layout = NoiseLayout(model)
        if not layout.size:
            raise ValueError(
                f"'{model.name}' has no noisy layer, so there is no noise to hold. Give it one, or "
                "pass `kn.layers.add_noise(model)`."
            )
        self.model = model
        self.batch_size = checks.integer("batch_size", batch_size)
        self.seed = checks.optional_integer("seed", seed, 0)
        own_seed = fresh_seed() if self.seed is None else derive_seed(self.seed, *b"held")
        self.seed_generator = noise_generator(own_seed)
        first = layout.draw(np.random.default_rng(own_seed), self.batch_size)
        self.noise = self.add_weight(
            name="noise",
            shape=first.shape,
            dtype="float32",
            initializer=lambda shape, dtype: ops.convert_to_tensor(first, dtype),
            trainable=False,
            autocast=False,
        )
        self.built = True

    def resample(self, rows: Any = None) -> None:
        """Draws a new sample, eagerly or inside `tf.function`.

        Args:
            rows: A flag for each row, such as `terminated | truncated`. Only the rows whose flag
                is true get a new sample. `None` means all.
        """
        require_advancing_seeds()
        layers = list(built_random_layers(self.model).values())
        samples = draw_samples(layers, self.batch_size, self.seed_generator)
        arrays = [array for sample in samples for array in sample.values()]
        noise = ops.concatenate([ops.reshape(x, (self.batch_size, -1)) for x in arrays], axis=1)
        if rows is not None:
            flags = ops.reshape(ops.convert_to_tensor(rows), (-1, 1))
            dtype = keras.backend.standardize_dtype(flags.dtype)
            if dtype != "bool" or flags.shape[0] not in (None, self.batch_size):
                raise ValueError(
                    f"`rows` must be {self.batch_size} booleans, one for each row. "
                    f"Received: {flags.shape[0]} of dtype {dtype}"
                )
            noise = ops.where(flags, noise, ops.convert_to_tensor(self.noise))
        self.noise.assign(noise)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        if is_noise_supplied():  # `call_with_noise` replaces held noise, as it does any other.
            return self.model(inputs, training=bool(training))
        rows = keras.tree.flatten(inputs)[0].shape[0]
        if self.batch_size > 1 and rows not in (None, self.batch_size):
            raise ValueError(
                f"'{self.name}' holds a sample for each of {self.batch_size} rows, and received "
                f"{rows}. With `batch_size=1`, one sample serves any number of rows."
            )
        with NoiseLayout(self.model).supplying(ops.convert_to_tensor(self.noise)):
            return self.model(inputs, training=bool(training))

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model.compute_output_spec(inputs)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "model": keras.saving.serialize_keras_object(self.model),
            "batch_size": self.batch_size,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        with making_layers(as_copies=True):
            model = configs.deserialize(config["model"])
            # Keras may put off building a nested model, and the sample's size depends on it.
            if not model.built:
                model.build_from_config(config["model"]["build_config"])
            return cls(**config | {"model": model})
