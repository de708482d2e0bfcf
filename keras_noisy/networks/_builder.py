"""Makes the pieces of default networks. They depend on the spaces alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import initializers, layers

from keras_noisy._common import limits
from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import (
    LOOKUP_WIDTH,
    WIDE_DTYPES,
    LayerNormalization,
    LookupDense,
    NoisyDense,
    ReturnScale,
    Standardize,
)
from keras_noisy.networks._boards import BoardEncoder, has_board
from keras_noisy.networks._choice import EncoderChoice, make_encoder
from keras_noisy.networks._encoders import Encoder
from keras_noisy.networks._grids import BlurredEncoder
from keras_noisy.networks._image_encoders import ImageEncoder
from keras_noisy.networks._images import is_image, is_large_image
from keras_noisy.networks._inputs import encoded_shape, standardizer_for
from keras_noisy.networks._patches import PatchEncoder

#: Begins the name of an input that takes all the parts of an observation.
JOINED_INPUT = "all_parts"
USUAL_WIDTHS = (64, 64)

_FLOAT_BYTES = 4
_WIDTHS_BEFORE_MEMORY = (64,)
# Each input and each layer takes time to build and to trace, so more parts than these are joined.
_MOST_PARTS_APART = 8


class Builder:
    """Makes seeded layers that suit an agent's spaces and settings. `build_networks` gets one.

    Attributes:
        hidden_units: The agent's setting, or else layer widths that suit the observation.
        noisy: Whether the user asked for noisy layers, by `noisy` or by `exploration`. `None`
            leaves it to the algorithm.
        has_screen: Whether the observation has an image whose sides are at least 36.
        reads_patches: Whether an image goes through the encoder `"patches"`.
        standardizes: Whether `observe` standardises any part of the observation.
        joins_parts: Whether `observe` has one input for all the parts of the observation, as it
            does for more than eight parts with no image.
        is_for_saved_agent: Whether the agent is being loaded. It must then open as it was saved,
            even with settings that a new agent is refused for.
    """

    def __init__(
        self,
        spaces: Spaces,
        seeds: Iterator[int | None],
        normalize_observations: bool | str,
        normalize_rewards: bool | str,
        recurrent: bool,
        hidden_units: Sequence[int] | None,
        noisy: bool | None,
        is_for_saved_agent: bool = False,
        encoder: EncoderChoice = None,
        may_share: bool = True,
        may_join: bool = True,
    ) -> None:
        self._spaces = spaces
        self._seeds = seeds
        self._normalize_observations = normalize_observations
        self._normalize_rewards = normalize_rewards
        self._recurrent = recurrent
        self._choice = encoder
        self._may_share = may_share
        self._shared_layers: dict[Encoder, list[layers.Layer]] = {}
        # A network does not read the mask, unless the mask is the whole observation.
        leaves = [leaf for leaf in spaces.leaves if leaf is not spaces.mask_leaf] or spaces.leaves
        if encoder is not None and not any(map(is_image, leaves)):
            raise ValueError(
                "`encoder` reads images, and the observation has none. An image is a `Box` such as "
                "`(height, width, channels)`, with sides of at least 5. Leave `encoder` out, or "
                f"give the observation that form. Received: {spaces.observation_space!s:.200}"
            )
        self._encoders = [self._encoder(leaf, is_alone=len(leaves) == 1) for leaf in leaves]
        are_plain = all(type(encoder) is Encoder for encoder in self._encoders)
        self.joins_parts = may_join and are_plain and len(leaves) > _MOST_PARTS_APART
        self.has_screen = any(encoder.is_screen for encoder in self._encoders)
        self.reads_patches = any(isinstance(each, PatchEncoder) for each in self._encoders)
        self.standardizes = any(map(self._is_standardized, self._encoders))
        self.hidden_units = hidden_units or self._usual_widths()
        self.noisy = noisy
        self.is_for_saved_agent = is_for_saved_agent
        # These four describe the network that is being made.
        self._one_hot_features: keras.KerasTensor | None = None
        self._kernel_bytes = 0
        self._width = 0
        self._names: set[str] = set()

    def _encoder(self, leaf: Leaf, is_alone: bool) -> Encoder:
        arguments: dict[str, Any] = {
            "seeds": self._seeds,
            "suffix": "" if is_alone else f"_{leaf.name}",
            "is_standardized": self._normalize_observations is not False,
        }
        if self._choice is None and is_image(leaf) and has_board(self._spaces):
            return BoardEncoder(leaf, **arguments)
        return make_encoder(leaf, self._choice, **arguments)

    def _usual_widths(self) -> Sequence[int]:
        if self.has_screen:
            return max(encoder.screen_widths for encoder in self._encoders if encoder.is_screen)
        if self._recurrent:
            return _WIDTHS_BEFORE_MEMORY
        return USUAL_WIDTHS

    def seed(self) -> int | None:
        """Returns a new seed for a layer or an initializer, derived from the agent's."""
        return next(self._seeds)

    def observe(
        self, spread: float = 1.0, *, shared: bool = False, blurred: bool = False
    ) -> tuple[Any, keras.KerasTensor]:
        """Returns new Keras inputs for the observation, and one feature vector computed from them.

        Discrete parts are one-hot, and images go through convolutions. Under
        `normalize_observations="auto"`, quantities are scaled to a standard deviation of `spread`.
        All calls with `shared=True` use the same layers for a screen, and for any image if the
        agent has an `encoder`. With `blurred=True`, a grid with sides from 8 on has its features
        blurred. Those are large and alike, so the next layer should be normalised.
        """
        self._kernel_bytes = 0
        self._names.clear()
        time = (None,) if self._recurrent else ()
        if self.joins_parts:
            return self._observe_joined(time, spread)
        inputs = []
        features = []
        encoders = map(_with_blur, self._encoders) if blurred else self._encoders
        for encoder in encoders:
            leaf = encoder.leaf
            dtype = "float64" if self._needs_float64(encoder) else None
            shape = encoded_shape(leaf) or (1,)
            x = keras.Input((*time, *shape), dtype=dtype, name=f"input_{leaf.name}")
            inputs.append(x)
            features.append(self._encode(x, encoder, spread, shared))
        if len(inputs) > 1:
            return inputs, layers.Concatenate(name="features")(features)
        is_wide = features[0].shape[-1] >= LOOKUP_WIDTH
        if is_wide and self._encoders[0].may_be_one_hot and not self._recurrent:
            self._one_hot_features = features[0]
        return inputs[0], features[0]

    def _observe_joined(
        self, time: tuple[None, ...], spread: float
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        width = sum(math.prod(encoded_shape(encoder.leaf)) for encoder in self._encoders)
        dtype = "float64" if any(map(self._needs_float64, self._encoders)) else None
        x = keras.Input((*time, width), dtype=dtype, name=self._joined_name())
        if not self.standardizes:
            return x, x
        return x, Standardize(spread=spread, name="standardize")(x)

    def _joined_name(self) -> str:
        """An input that has the name of one part would get that part alone."""
        taken = {leaf.name for leaf in self._spaces.leaves}
        name = JOINED_INPUT
        while name in taken:
            name += "_"
        return name

    def _needs_float64(self, encoder: Encoder) -> bool:
        """An offset comes off before the cast to float32."""
        return self._is_standardized(encoder) and encoder.leaf.space.dtype.name in WIDE_DTYPES

    def _is_standardized(self, encoder: Encoder) -> bool:
        return self._normalize_observations == "auto" and encoder.needs_standardizing

    def _encode(
        self, x: keras.KerasTensor, encoder: Encoder, spread: float, shared: bool
    ) -> keras.KerasTensor:
        # A grid's one convolution costs too little to be worth sharing.
        is_large = encoder.is_screen or (self._choice is not None and is_image(encoder.leaf))
        shares = shared and is_large and self._may_share
        if shares and encoder in self._shared_layers:
            for layer in self._shared_layers[encoder]:
                x = layer(x)
            return x

        stack = []
        if self._is_standardized(encoder):
            name = f"standardize{encoder.suffix}"
            stack.append(standardizer_for(encoder.leaf, name, spread, encoder.standardizer_class))
            x = stack[0](x)
        for layer in encoder.feature_layers():
            # A layer for vectors takes a time axis as it is. Any other runs on each step.
            if self._recurrent and len(x.shape) > 3:
                layer = layers.TimeDistributed(layer, name=f"each_{layer.name}")
            stack.append(layer)
            x = layer(x)
        if shares:
            self._shared_layers[encoder] = stack
        return x

    def hidden_layers(
        self,
        x: keras.KerasTensor,
        activation: str = "relu",
        *,
        hidden_units: Sequence[int] | None = None,
        layer_norm: bool = True,
        noisy: bool | None = None,
        gain: float | None = None,
    ) -> keras.KerasTensor:
        """Applies a dense layer of each width in `hidden_units`. Call it once for a model.

        Args:
            x: The features.
            activation: Follows each layer.
            hidden_units: `None` uses the builder's.
            layer_norm: Whether `LayerNormalization` comes before the activation.
            noisy: Whether the last layer is noisy, as in the NoisyNet paper. `None` uses the
                builder's `noisy`.
            gain: As in `dense`.
        """
        if noisy is None:
            noisy = self.noisy
        widths = hidden_units or self.hidden_units
        self._width = x.shape[-1]
        for width in widths:
            self.require_room_for(width)
            self._width = width
        for number, width in enumerate(widths, 1):
            kind = layers.Dense
            if noisy and number == len(widths):
                kind = NoisyDense
            elif x is self._one_hot_features:
                kind = LookupDense
            own_activation = None if layer_norm else activation
            x = self._layer(kind, width, own_activation, gain, name=f"hidden_{number}")(x)
            if layer_norm:
                x = LayerNormalization(epsilon=1e-5, name=f"norm_{number}")(x)
                x = layers.Activation(activation, name=f"{activation}_{number}")(x)
        return x

    def dense(
        self,
        units: int,
        activation: str | None = None,
        *,
        noisy: bool = False,
        gain: float | None = None,
        name: str | None = None,
    ) -> layers.Layer:
        """Returns a `Dense` or a `NoisyDense`. A `gain` selects orthogonal initialisation.

        With no `name`, the layers since the last `observe` are "head", "head_2", and so on.
        """
        self.require_room_for(units)
        if name is None:
            name = self._numbered("head")
        self._names.add(name)
        return self._layer(NoisyDense if noisy else layers.Dense, units, activation, gain, name)

    def require_room_for(self, units: int, inputs: int | None = None) -> None:
        """Counts a dense kernel towards the limit of size, and refuses a network past it.

        `hidden_layers` and `dense` do so themselves. Call it before you add any other large layer.

        Args:
            units: The layer's outputs.
            inputs: Its inputs. `None` is the width of the last hidden layer.
        """
        inputs = inputs or self._width
        self._kernel_bytes += _FLOAT_BYTES * inputs * units
        limits.require_within(
            limit=limits.NETWORK_BYTES,
            size=self._kernel_bytes,
            what=f"With a layer from {inputs:,} to {units:,} values, the default network",
            way_on=(
                "Shrink the observations or the actions with a wrapper, lower `hidden_units`, or "
                "pass a network of your own."
            ),
        )

    def _layer(
        self,
        kind: type[layers.Layer],
        units: int,
        activation: str | None,
        gain: float | None,
        name: str,
    ) -> layers.Layer:
        seed = self.seed()
        arguments: dict[str, Any] = {}
        if kind is NoisyDense:
            arguments["seed"] = seed
        if gain is not None:
            arguments["kernel_initializer"] = initializers.Orthogonal(gain, seed)
            arguments["bias_initializer"] = "zeros"
        elif kind is not NoisyDense:
            arguments["kernel_initializer"] = initializers.GlorotUniform(seed)
            # With a zero bias, LayerNormalization would cancel the magnitude of the layer's input.
            arguments["bias_initializer"] = initializers.RandomUniform(-0.1, 0.1, seed and seed + 1)
        return kind(units, activation, name=name, **arguments)

    def to_returns(self, x: keras.KerasTensor, power: float = 1.0) -> keras.KerasTensor:
        """Rescales an output that estimates a return to the environment's reward units.

        Values start at the mean return. In a loss, outputs and rewards are both divided by the
        return scale. Use `power` for an output whose units are that power of the reward's.
        """
        if self._normalize_rewards is False:
            return x
        name = self._numbered("to_returns" if power == 1 else f"to_returns_{power}")
        return ReturnScale(power, name=name)(x)

    def _numbered(self, stem: str) -> str:
        """Returns a name that the network does not have yet, since Keras refuses a repeat."""
        name = stem
        number = 1
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name

    def memory(self) -> layers.Layer:
        """Returns a GRU as wide as the last hidden layer."""
        return layers.GRU(
            self.hidden_units[-1],
            return_sequences=True,
            kernel_initializer=initializers.GlorotUniform(self.seed()),
            recurrent_initializer=initializers.Orthogonal(seed=self.seed()),
            seed=self.seed(),
            name="memory",
        )


def _with_blur(encoder: Encoder) -> Encoder:
    """Replaces the usual encoder of a large grid by one that blurs."""
    if type(encoder) is not ImageEncoder or not is_large_image(encoder.leaf):
        return encoder
    return BlurredEncoder(
        encoder.leaf,
        seeds=encoder.seeds,
        suffix=encoder.suffix,
        is_standardized=encoder.is_standardized,
    )
