"""Makes the pieces of default networks. They depend on the spaces alone."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import initializers, layers

from keras_noisy._common import limits
from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import LOOKUP_WIDTH, LayerNormalization, LookupDense, NoisyDense
from keras_noisy.networks._encoder import encoded_shape
from keras_noisy.networks._images import image_layers, is_image, is_screen
from keras_noisy.networks._statistics import has_units
from keras_noisy.networks._units import ReturnScale, Standardize

_FLOAT_BYTES = 4


@dataclasses.dataclass
class Builder:
    """Makes seeded layers that suit an agent's spaces and settings. `build_networks` gets one.

    Attributes:
        hidden_units: The agent's setting, or else layer widths that suit the observation.
        noisy: Whether the user asked for noisy layers, by `noisy` or by `exploration`. `None`
            leaves it to the algorithm.
        has_screen: Whether the observation has an image large enough for three convolutions.
    """

    _spaces: Spaces
    _seeds: Iterator[int | None]
    _normalize_observations: bool | str
    _normalize_rewards: bool | str
    _recurrent: bool
    hidden_units: Any
    noisy: bool | None

    def __post_init__(self) -> None:
        self.has_screen = any(map(is_screen, self._spaces.leaves))
        usual = (512,) if self.has_screen else (64,) if self._recurrent else (64, 64)
        self.hidden_units = self.hidden_units or usual
        self._sparse: Any = None
        # Of the network that is being made: the size of its dense kernels, and its last width.
        self._kernel_bytes = 0
        self._width = 0

    def seed(self) -> int | None:
        """Returns a new seed for a layer or an initializer, derived from the agent's."""
        return next(self._seeds)

    def observe(self, spread: float = 1.0) -> tuple[Any, keras.KerasTensor]:
        """Returns new Keras inputs for the observation, and one feature vector computed from them.

        Discrete parts are one-hot, and images go through convolutions. Under
        `normalize_observations="auto"`, quantities are scaled to a standard deviation of `spread`.
        """
        spaces, time = self._spaces, (None,) if self._recurrent else ()
        leaves = [leaf for leaf in spaces.leaves if leaf is not spaces.mask_leaf] or spaces.leaves
        inputs, features = [], []
        self._kernel_bytes = 0
        for leaf in leaves:
            x = keras.Input((*time, *(encoded_shape(leaf) or (1,))), name=f"input_{leaf.name}")
            inputs.append(x)
            suffix = "" if len(leaves) == 1 else f"_{leaf.name}"
            if self._normalize_observations == "auto" and has_units(leaf):
                shape, name = x.shape[1 + len(time) :], f"standardize{suffix}"
                x = Standardize(spaces.leaves.index(leaf), shape, spread, name=name)(x)
            rescale = self._normalize_observations is not True
            for layer in _feature_layers(leaf, self._seeds, rescale, suffix):
                if self._recurrent and len(x.shape) > 3:
                    layer = layers.TimeDistributed(layer, name=f"each_{layer.name}")
                x = layer(x)
            features.append(x)
        if len(leaves) == 1:
            may_be_one_hot = not (has_units(leaf) or is_image(leaf) or self._recurrent)
            self._sparse = x if may_be_one_hot and x.shape[-1] >= LOOKUP_WIDTH else None
            return inputs[0], features[0]
        return inputs, layers.Concatenate(name="features")(features)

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
        noisy, widths = self.noisy if noisy is None else noisy, hidden_units or self.hidden_units
        self._width = x.shape[-1]
        for width in widths:
            self.require_room_for(width)
            self._width = width
        for number, width in enumerate(widths, 1):
            own = None if layer_norm else activation, gain, f"hidden_{number}"
            plain = LookupDense if x is self._sparse else layers.Dense
            kind = NoisyDense if noisy and number == len(widths) else plain
            x = self._layer(kind, width, *own)(x)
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
        name: str = "head",
    ) -> layers.Layer:
        """Returns a `Dense` or a `NoisyDense`. A `gain` selects orthogonal initialisation."""
        self.require_room_for(units)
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
        self, kind: Any, units: int, activation: str | None, gain: float | None, name: str
    ) -> layers.Layer:
        seed, start, noisy = self.seed(), {}, kind is NoisyDense
        if gain is not None:
            start = {"kernel_initializer": initializers.Orthogonal(gain, seed)}
            start["bias_initializer"] = "zeros"
        elif not noisy:
            start = {"kernel_initializer": initializers.GlorotUniform(seed)}
            # With a zero bias, LayerNormalization would cancel the magnitude of the layer's input.
            start["bias_initializer"] = initializers.RandomUniform(-0.1, 0.1, seed and seed + 1)
        return kind(units, activation, name=name, **start, **({"seed": seed} if noisy else {}))

    def to_returns(self, x: keras.KerasTensor, power: float = 1.0) -> keras.KerasTensor:
        """Rescales an output that estimates a return to the environment's reward units.

        Values start at the mean return. In a loss, outputs and rewards are both divided by the
        return scale. Use `power` for an output whose units are that power of the reward's.
        """
        if self._normalize_rewards is False:
            return x
        return ReturnScale(power, name="to_returns" if power == 1 else f"to_returns_{power}")(x)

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


def _feature_layers(leaf: Leaf, seeds: Any, rescale: bool, suffix: str) -> list[layers.Layer]:
    stack = image_layers(leaf, seeds, rescale, suffix) if is_image(leaf) else []
    if len(encoded_shape(leaf)) > 1:
        stack.append(layers.Flatten(name=f"flatten{suffix}"))
    return stack
