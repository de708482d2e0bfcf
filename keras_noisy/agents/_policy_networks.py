"""The default networks of the policy-gradient agents."""

import math
from collections.abc import Sequence

import keras

from keras_noisy.agents import _networks
from keras_noisy.agents._networks import Seeds
from keras_noisy.envs._spaces import Spaces
from keras_noisy.layers import NoisyDense


def policy_network(
    spaces: Spaces, seeds: Seeds, widths: Sequence[int] | None, rescale: bool, noisy: bool
) -> keras.Model:
    """Returns a network that gives logits, or the means of a Gaussian."""
    inputs, x = _networks.observe(spaces, seeds, rescale)
    activation = "relu" if _networks.has_screen(spaces) else "tanh"
    x = _hidden_layers(x, widths or _default_widths(spaces), activation, seeds, noisy)
    # So small a gain starts every action about equally likely.
    x = _dense(spaces.actions.size, None, 0.01, next(seeds), noisy, "head")(x)
    return keras.Model(inputs, x, name="policy_network")


def value_network(
    spaces: Spaces, seeds: Seeds, widths: Sequence[int] | None, rescale: bool, unit: float
) -> keras.Model:
    """Returns a network that gives one value. Its last layer counts in multiples of `unit`."""
    inputs, x = _networks.observe(spaces, seeds, rescale)
    # Returns run into the hundreds, far past the range of tanh units.
    x = _hidden_layers(x, widths or _default_widths(spaces), "relu", seeds, False)
    x = _dense(1, None, 1 / unit, next(seeds), False, "head")(x)
    if unit != 1:
        x = keras.layers.Rescaling(unit, name="unit")(x)
    return keras.Model(inputs, x, name="value_network")


def _default_widths(spaces: Spaces) -> tuple[int, ...]:
    return (512,) if _networks.has_screen(spaces) else (64, 64)


def _hidden_layers(
    x: keras.KerasTensor, widths: Sequence[int], activation: str, seeds: Seeds, noisy: bool
) -> keras.KerasTensor:
    for number, width in enumerate(widths, 1):
        last = number == len(widths)
        x = _dense(
            width, activation, math.sqrt(2), next(seeds), noisy and last, f"hidden_{number}"
        )(x)
    return x


def _dense(
    units: int, activation: str | None, gain: float, seed: int | None, noisy: bool, name: str
) -> keras.layers.Layer:
    kernel = keras.initializers.Orthogonal(gain, seed)
    arguments = {"kernel_initializer": kernel, "bias_initializer": "zeros", "name": name}
    if noisy:
        return NoisyDense(units, activation, seed=seed, **arguments)  # type: ignore[arg-type]
    return keras.layers.Dense(units, activation, **arguments)
