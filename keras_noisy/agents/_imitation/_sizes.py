"""Infers the spaces of a problem of another size from its observations alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy.envs._spaces import Spaces


def shapes_of(observation: Any, axes: int) -> Any:
    """Returns the nested shapes of an observation, after its first `axes` axes, as a key."""
    if isinstance(observation, Mapping):
        return tuple((key, shapes_of(observation[key], axes)) for key in sorted(observation))
    if isinstance(observation, tuple):
        return tuple(shapes_of(part, axes) for part in observation)
    return np.shape(observation)[axes:]


def resized(known: Spaces, observation: Any, mask: Any, axes: int) -> Spaces:
    """Returns spaces like `known` that fit `observation`. Only a mask tells of other actions."""
    if mask is None and known.mask_leaf is not None:
        mask = known.mask_leaf.pick(observation)
    actions = known.actions.space
    if mask is not None:
        actions = spaces.Discrete(np.shape(mask)[-1], start=actions.start)
    return Spaces(_fitted(known.observation_space, observation, axes), actions, known.mask_key)


def _fitted(space: Any, value: Any, axes: int) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _fitted(space.get(key), value[key], axes) for key in value})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_fitted(*pair, axes) for pair in zip(space, value, strict=True)])
    example = np.asarray(value, getattr(space, "dtype", None))[(0,) * axes]
    if isinstance(space, spaces.Discrete):
        return space
    if isinstance(space, spaces.MultiDiscrete):
        if example.shape == space.shape:
            return space
        # Unpacking fails unless all entries are alike, and only then is the larger space known.
        [count], [start] = np.unique(space.nvec), np.unique(space.start)
        return spaces.MultiDiscrete(
            np.full_like(example, count), start=np.full_like(example, start)
        )
    # A policy is tried on a value within the bounds, and indices must then be valid ones.
    return spaces.Box(np.asarray(example), np.asarray(example), dtype=example.dtype.type)
