"""Checks the values that a user's own loop passes to `act` and `observe`, as a stepper would."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.envs._checks import read_column, read_outcomes, require_legal
from keras_noisy.envs._spaces import Spaces, View


class Reports:
    """Checks a user's values: batches if `num_envs` is given, otherwise single values."""

    def __init__(self, spaces: Spaces, num_envs: int | None) -> None:
        self.spaces, self._num_envs, self._single = spaces, num_envs, num_envs is None
        self._is_one_array = len(spaces.fields) == 1 and spaces.leaves[0].path == ()
        self._shape, self._dtype = spaces.specs[0]
        self._shape = self._shape if num_envs is None else (num_envs, *self._shape)

    def view(self, observation: Any, mask: Any, last: View) -> View:
        """Returns a checked view. Reuses `last` if the observation is the same, to save time."""
        is_array = type(observation) is np.ndarray and self._is_one_array and mask is None
        is_alike = (
            is_array and observation.dtype is self._dtype and observation.shape == self._shape
        )
        if is_alike and last and observation.tobytes() == last[0].tobytes():
            return last
        if mask is None and self.spaces.mask_in_info:
            raise ValueError("This agent learns with masks. Pass `action_mask` to each `act`.")
        return self._read(observation, mask)

    def next_view(self, observation: Any, mask: Any, terminated: Any, excused: list[int]) -> View:
        """Returns the view after a step. The rows in `excused` need no legal action."""
        if mask is None and self.spaces.mask_in_info and not np.all(terminated):
            raise ValueError(
                "This agent learns with masks. Pass `next_action_mask` to `observe`, unless the "
                "episode has terminated. A truncated step needs it for its target."
            )
        view = self._read(observation, mask)
        self.require_legal(view, excused)
        return view

    def require_legal(self, view: View, excused: Sequence[int]) -> None:
        if self.spaces.mask_key is not None:
            try:
                require_legal(view[-1], self.spaces.actions, excused)
            except ValueError as error:
                raise _refused(error) from None

    def outcomes(self, reward: Any, terminated: Any, truncated: Any) -> tuple[Any, list[int]]:
        """Returns the checked rewards and flags, and the rows whose episode has ended."""
        try:
            if type(terminated) is not bool or type(truncated) is not bool:
                _require_flags(terminated=terminated, truncated=truncated)
            if self._num_envs is None:
                read = read_outcomes((reward,), (terminated,), (truncated,))
                return read, [0] if read[1][0] or read[2][0] else []
            named = {"reward": reward, "terminated": terminated, "truncated": truncated}
            columns = [read_column(name, x, self._num_envs) for name, x in named.items()]
        except (ValueError, FloatingPointError) as error:
            raise _refused(error) from None
        return columns, (columns[1] | columns[2]).nonzero()[0].tolist()

    def to_env(self, actions: np.ndarray) -> Any:
        own = self.spaces.actions
        return own.to_list(actions)[0] if self._single else own.to_env(actions)

    def executed(self, action: Any, chosen: np.ndarray, view: View) -> np.ndarray:
        """Converts a user's actions to network actions. Unchanged ones equal `chosen` exactly."""
        own, given = self.spaces.actions, np.asarray([action] if self._single else action)
        actions = own.from_env(given)
        if len(actions) != len(chosen):
            raise ValueError(f"`action` must have {len(chosen)} rows. Received: {len(actions)}")
        if not (np.abs(own.clip(actions) - actions) < 1e-5).all():
            raise ValueError(f"`action` must lie in {own.space}. Received: {action!r}")
        if self.spaces.mask_key is not None:
            masks = view[-1]
            if not (own.are_legal(actions, masks) | ~masks.any(1)).all():
                raise ValueError(
                    f"`action` must be legal by the mask of `act`. Received: {action!r}"
                )
        is_same = (given == own.to_env(chosen)).reshape(chosen.shape)
        return np.where(is_same, chosen, actions)

    def _read(self, observation: Any, mask: Any) -> View:
        spaces = self.spaces
        if mask is not None and spaces.mask_key is None:
            raise ValueError(
                "This agent learns without masks, so its targets would ignore this one. Give a new "
                "agent a mask from its first `act` on."
            )
        try:
            view = self._flatten(observation, mask)
            if any(len(array) != (self._num_envs or 1) for array in view):
                raise ValueError(
                    f"observations and masks must have a row for each of the {self._num_envs} "
                    f"environments. Received: {[len(array) for array in view]} rows."
                )
        except (ValueError, FloatingPointError) as error:
            raise _refused(error, observation) from None
        return view

    def _flatten(self, observation: Any, mask: Any) -> View:
        spaces = self.spaces
        try:  # The form that an environment gives is the quickest to read.
            if self._single:
                return spaces.stack((observation,), None if mask is None else (mask,))
            return spaces.flatten(observation, mask)
        except ValueError:
            if not self._single:
                return spaces.flatten(spaces.as_columns(observation), mask)
            with contextlib.suppress(ValueError):
                columns = spaces.as_columns([observation])
                return spaces.flatten(columns, None if mask is None else [mask])
            raise


def _require_flags(**flags: Any) -> None:
    """Rejects non-boolean flags, since `observe`'s arguments are easy to swap by mistake."""
    for name, given in flags.items():
        values = np.asarray(given)
        if values.dtype.kind != "b" and not ((values == 0) | (values == 1)).all():
            raise ValueError(f"`{name}` must be true or false. Received: {given!r:.200}.")


def _refused(error: Exception, observation: Any = None) -> Exception:
    is_pair = type(observation) is tuple and len(observation) == 2 and type(observation[1]) is dict
    hint = " `env.reset()` returns (observation, info)." if is_pair else ""
    return type(error)(f"This call was refused, and changed nothing: {error}{hint}")
