"""What `add_noise` makes of Keras's attention layers.

An attention layer makes its projections in `build`. Only a class of its own can make noisy ones
again when a model is loaded or cloned.
"""

from typing import Any, ClassVar, Self

import keras

from keras_noisy._common import configs
from keras_noisy._common.parts import register
from keras_noisy._common.seeds import derive_seed
from keras_noisy.layers._einsum import NoisyEinsumDense
from keras_noisy.layers._generators import is_making_copies, making_layers


class NoisyAttention(keras.layers.Layer):
    """Replaces the projections of the attention class that follows it among a class's bases.

    Args:
        noise: The arguments of `add_noise`, serialized.
        **kwargs: The arguments of the plain attention layer.
    """

    #: The name of the plain class in `keras.layers`.
    plain_name: ClassVar[str]

    def __init__(self, *, noise: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.noise = noise
        self._is_copy = is_making_copies()

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras tracks a sub-layer for good once it is assigned, so this is the place to swap it.
        if isinstance(value, keras.layers.EinsumDense):
            value = self._noisy_projection(value)
        super().__setattr__(name, value)

    def _noisy_projection(self, plain: keras.layers.EinsumDense) -> NoisyEinsumDense:
        arguments = dict(self.noise)
        if arguments.get("seed") is not None:
            arguments["seed"] = derive_seed(arguments["seed"], *plain.name.encode())
        with making_layers(as_copies=self._is_copy):
            return NoisyEinsumDense.from_plain(plain, **arguments)

    @classmethod
    def from_plain(cls, layer: keras.layers.Layer, **noisy_arguments: Any) -> Self:
        """Returns an unbuilt noisy layer with the settings of a plain `layer`."""
        noise = keras.saving.serialize_keras_object(noisy_arguments)
        return cls.from_config(layer.get_config() | {"noise": noise})

    def without_noise(self) -> keras.layers.Layer:
        """Returns an unbuilt plain layer with the same settings."""
        config = self.get_config()
        del config["noise"]
        return getattr(keras.layers, self.plain_name).from_config(config)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"noise": dict(self.noise)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        stock = {"module": "keras.layers", "class_name": cls.plain_name, "config": config}
        with making_layers(as_copies=True):
            return super().from_config(configs.for_this_keras(stock)["config"])


@register
class NoisyMultiHeadAttention(NoisyAttention, keras.layers.MultiHeadAttention):
    """`MultiHeadAttention` whose projections are `NoisyEinsumDense`."""

    plain_name = "MultiHeadAttention"


@register
class NoisyGroupQueryAttention(NoisyAttention, keras.layers.GroupQueryAttention):
    """`GroupQueryAttention` whose projections are `NoisyEinsumDense`."""

    plain_name = "GroupQueryAttention"


#: The noisy class for each plain one.
NOISY_ATTENTION: dict[type, type[NoisyAttention]] = {
    keras.layers.MultiHeadAttention: NoisyMultiHeadAttention,
    keras.layers.GroupQueryAttention: NoisyGroupQueryAttention,
}
