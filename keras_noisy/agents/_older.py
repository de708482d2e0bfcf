"""How an agent is built for a file that has no record of its units, as those of 0.1.0 have none."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_noisy.replay import Uniform

#: The key of a build config that says whether the agent scales its rewards.
UNITS = "scales_rewards"
#: What such an agent's `Normalizer` adds to each variance.
EPSILON = 1e-8


def is_older(build: dict[str, Any]) -> bool:
    return bool(build) and UNITS not in build


def reward_scaling(build: dict[str, Any], asked: bool | str, given: Sequence[Any]) -> bool | str:
    """Returns the `normalize_rewards` to build with: `"auto"` never turns on what a file had off.

    Args:
        build: The file's build config, which is empty if there is no file.
        asked: The constructor's `normalize_rewards`.
        given: The user's own networks. With one, `"auto"` scales nothing and only warns.
    """
    if asked != "auto" or not build or build.get(UNITS):
        return asked
    return "auto" if given and not is_older(build) else False


def may_have_differed(defaults: Sequence[Any]) -> bool:
    """A default network may have had other activations, and a default replay another size."""
    return any(isinstance(default, keras.Model | Uniform) for default in defaults)


def has_changed(default: Any) -> bool:
    """Whether a default network gives other outputs for the same weights than that of 0.1.0."""
    if not isinstance(default, keras.Model):
        return False
    if default.name == "policy_network":  # PPO's had tanh units.
        activations = [getattr(layer, "activation", None) for layer in default.layers]
        is_normalized = any(layer.name.startswith("norm_") for layer in default.layers)
        return keras.activations.relu in activations and not is_normalized
    return default.name in ("value_network", "naf_network")
