"""What an agent's argument `encoder` may be, and the encoder that each value stands for."""

from collections.abc import Callable
from typing import Any

import keras
from gymnasium.spaces import Box

from keras_noisy.envs import Leaf
from keras_noisy.networks._encoders import Encoder, encoder_class_for
from keras_noisy.networks._image_encoders import NamedEncoder
from keras_noisy.networks._images import channels_last_space, is_image
from keras_noisy.networks._impala import ImpalaEncoder
from keras_noisy.networks._nature import NatureEncoder
from keras_noisy.networks._patches import PatchEncoder

#: A user's encoder: it takes an image's space, and returns the layer that reads the image.
MakeLayer = Callable[[Box], keras.layers.Layer]
EncoderChoice = str | MakeLayer | None

_BY_NAME = {"patches": PatchEncoder, "nature": NatureEncoder, "impala": ImpalaEncoder}


class FunctionEncoder(NamedEncoder):
    """Runs a user's layer on raw pixels, since it may be pretrained or scale them itself."""

    def __init__(self, leaf: Leaf, *, make_layer: MakeLayer, **arguments: Any) -> None:
        super().__init__(leaf, **arguments)
        self._make_layer = make_layer

    @property
    def needs_standardizing(self) -> bool:
        return False

    def rescaling_layers(self) -> list[keras.layers.Layer]:
        return []

    def image_layers(self) -> list[keras.layers.Layer]:
        space = channels_last_space(self.leaf.space)
        try:
            layer = self._make_layer(space)
        except Exception as error:
            error.add_note(f"`encoder` is called with the image's space, here {space}.")
            raise
        if not isinstance(layer, keras.layers.Layer):
            raise TypeError(
                "The function `encoder` must return a Keras layer or model, such as a "
                f"`keras.Sequential`. Received: {layer!r:.200}"
            )
        try:
            keras.saving.serialize_keras_object(layer)
        except NotImplementedError as error:
            raise ValueError(
                f"The encoder '{layer.name}' is saved as a part of the default network, and Keras "
                "cannot serialise it. Give each of its custom layers a `get_config`."
            ) from error
        return [layer]


def checked_encoder(encoder: object, network: object) -> Any:
    """Returns an agent's argument `encoder`, given its argument `network`."""
    if encoder is None:
        return None
    if network is not None:
        raise ValueError(
            "`encoder` applies only to the default network, and you passed your own. Leave it "
            f"out, or leave out your network. Received: encoder={encoder!r}"
        )
    is_name = isinstance(encoder, str) and encoder in _BY_NAME
    is_layer = isinstance(encoder, keras.layers.Layer)
    if is_name or (callable(encoder) and not is_layer):
        return encoder
    hint = " For a layer, pass `encoder=lambda space: layer`." if is_layer else ""
    raise ValueError(
        f"`encoder` must be one of {list(_BY_NAME)}, a function from an image's space to a Keras "
        f"layer, or None.{hint} Received: {encoder!r}"
    )


def make_encoder(leaf: Leaf, choice: EncoderChoice, **arguments: Any) -> Encoder:
    """Returns the encoder of one part. `arguments` are those of `Encoder`."""
    if choice is None or not is_image(leaf):
        return encoder_class_for(leaf)(leaf, **arguments)
    if isinstance(choice, str):
        return _BY_NAME[choice](leaf, **arguments)
    return FunctionEncoder(leaf, make_layer=choice, **arguments)
