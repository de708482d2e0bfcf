"""Converts between a network's actions and an environment's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy._common.checks import LARGEST_VALUE


class Actions:
    """For a network, discrete actions start at 0 and each finite range is scaled to [-1, 1].

    Network actions are `(B,)` for `Discrete`, and flat `(B, d)` for the others. A `MultiBinary`
    counts as a `MultiDiscrete` of twos.

    Attributes:
        size: The number of choices, summed over a `MultiDiscrete`, or a `Box`'s dimension.
        starts: Where in a mask the choices of each discrete entry begin.
        low, high: The bounds of a network's continuous action.
    """

    def __init__(self, space: Any) -> None:
        self.space = space
        self.continuous = isinstance(space, spaces.Box) and space.dtype.kind == "f"
        self.discrete = isinstance(space, spaces.Discrete)
        self.binary = isinstance(space, spaces.MultiBinary)
        if self.continuous:
            low, high = (np.ravel(bound).astype(np.float64) for bound in (space.low, space.high))
            # Users write "unbounded" as the largest float too. Scaling by that would overflow.
            low = np.where(low <= -LARGEST_VALUE, -np.inf, low)
            high = np.where(high >= LARGEST_VALUE, np.inf, high)
            finite = np.isfinite(low) & np.isfinite(high)
            self.low = np.where(finite, -1, low).astype(np.float32)
            self.high = np.where(finite, 1, high).astype(np.float32)
            low, high = np.where(finite, low, -1), np.where(finite, high, 1)
            self.scale = ((high - low) / 2).astype(space.dtype)
            self.offset = ((high + low) / 2).astype(space.dtype)
            self.size = len(low)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            same: Any = (
                spaces.MultiDiscrete(np.full(self.space.shape, 2)) if self.binary else self.space
            )
            self.choices = np.ravel(same.n if self.discrete else same.nvec).tolist()
            self.offset = np.ravel(same.start).astype(space.dtype)
            self.size = sum(self.choices)
            self.starts = np.cumsum([0, *self.choices[:-1]])
        else:
            raise ValueError(
                "Actions must be Discrete, MultiDiscrete, MultiBinary or a Box of floats: wrap the "
                f"environment in an ActionWrapper. Received: {space}"
            )
        self.shape = () if self.discrete else (len(self.offset),)
        self.dtype = np.dtype(np.float32 if self.continuous else np.int32)
        self._is_plain = self.discrete and space.start == 0

    @property
    def policy_size(self) -> int:
        """The outputs of a policy network, which has one logit for each binary entry."""
        return len(self.choices) if self.binary else self.size

    def require_finite_bounds(self) -> None:
        """Refuses a range that gives an agent no scale to explore on."""
        if self.continuous and not np.isfinite([self.low, self.high]).all():
            raise ValueError(
                "Each action needs two finite bounds, since the agent explores between them. Give "
                "the action space the lowest and the highest value that could be worth trying. "
                f"Received: {self.space}"
            )

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        space = self.space
        if self.continuous:
            actions = (actions * self.scale + self.offset).reshape(-1, *space.shape)
            return np.minimum(np.maximum(actions, space.low), space.high, dtype=space.dtype)
        return (actions.astype(space.dtype, copy=False) + self.offset).reshape(-1, *space.shape)

    def to_list(self, actions: np.ndarray) -> Any:
        """Returns one action for each environment. A discrete one is a Python int."""
        if self._is_plain:
            return actions.tolist()
        actions = self.to_env(actions)
        return actions.tolist() if self.discrete else actions

    def from_env(self, actions: Any) -> np.ndarray:
        given = np.asarray(actions)
        if given.shape[1:] != self.space.shape or not given.ndim:
            raise ValueError(
                f"A batch of actions of {self.space} has shape {('B', *self.space.shape)}. "
                f"Received: shape {given.shape}"
            )
        actions = given.reshape(-1, *self.shape).astype(np.float64) - self.offset
        if self.continuous:
            return (actions / np.where(self.scale == 0, 1, self.scale)).astype(self.dtype)
        if ((actions < 0) | (actions >= self.choices) | (actions % 1 != 0)).any():
            raise ValueError(f"The actions must lie in {self.space}. Received: {given}")
        return actions.astype(self.dtype)
