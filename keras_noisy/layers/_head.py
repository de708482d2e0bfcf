"""What the heads share: dense sub-layers that are all noisy or all plain."""

from typing import Any, Self

import keras

from keras_noisy._common import checks
from keras_noisy._common.seeds import derive_seed
from keras_noisy.layers._arguments import Activation, Regularizer
from keras_noisy.layers._dense import NoisyDense
from keras_noisy.layers._generators import is_making_copies, making_layers
from keras_noisy.layers._noisy import Shape


class Head(keras.layers.Layer):
    """Base of the layers that turn features into a network's outputs."""

    def __init__(
        self,
        *,
        noisy: bool,
        sigma0: float | None,
        kernel_regularizer: Regularizer,
        seed: int | None,
        factorized: bool = True,
        per_sample: bool = False,
        sigma_regularizer: Regularizer = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.noisy = checks.flag("noisy", noisy)
        self.sigma0 = None if sigma0 is None else checks.number("sigma0", sigma0)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.seed = checks.optional_integer("seed", seed, 0)
        self.factorized = checks.flag("factorized", factorized)
        self.per_sample = checks.flag("per_sample", per_sample)
        self.sigma_regularizer = keras.regularizers.get(sigma_regularizer)
        self.supports_masking = True
        self._is_copy = is_making_copies()

    def with_noise(self, **noisy_arguments: Any) -> Self:
        """Returns an unbuilt head like this one, whose sub-layers are noisy."""
        return self._changed(noisy=True, **noisy_arguments)

    def without_noise(self) -> Self:
        """Returns an unbuilt head like this one, whose sub-layers are plain."""
        return self._changed(noisy=False)

    def _changed(self, **changes: Any) -> Self:
        config = self.get_config()
        for name in config:
            if "activation" in name:  # A plain function has no config, so it is passed as it is.
                config[name] = getattr(self, name)
        return self.from_config(config | changes)

    def _dense(
        self,
        name: str,
        input_shape: Shape,
        units: int,
        activation: Activation = None,
        gain: float = 1.0,
    ) -> keras.layers.Layer:
        """Returns a built sub-layer, with a seed of its own. `gain` scales its starting kernel."""
        seed = None if self.seed is None else derive_seed(self.seed, *name.encode())
        common = {
            "activation": activation,
            "kernel_regularizer": self.kernel_regularizer,
            "dtype": self.dtype_policy,
            "trainable": self.trainable,
            "name": name,
        }
        if self.noisy:
            small = keras.initializers.VarianceScaling(gain**2 / 3, "fan_in", "uniform", seed)
            with making_layers(as_copies=self._is_copy):
                layer = NoisyDense(
                    units,
                    kernel_initializer=None if gain == 1 else small,
                    factorized=self.factorized,
                    sigma0=self.sigma0,
                    per_sample=self.per_sample,
                    sigma_regularizer=self.sigma_regularizer,
                    seed=seed,
                    **common,
                )
        else:
            initializer = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform", seed)
            layer = keras.layers.Dense(units, kernel_initializer=initializer, **common)
        layer.build(input_shape)
        return layer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        with making_layers(as_copies=True):
            return super().from_config(config)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "noisy": self.noisy,
            "sigma0": self.sigma0,
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "seed": self.seed,
            "factorized": self.factorized,
            "per_sample": self.per_sample,
            "sigma_regularizer": keras.regularizers.serialize(self.sigma_regularizer),
        }
