"""Checks the values that a user's own loop passes to `act` and `observe`, as a stepper would."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_noisy.envs._checks import read_column, read_outcomes, require_legal
from keras_noisy.envs._infos import Entry, EpisodeInfos
from keras_noisy.envs._spaces import Spaces, View
from keras_noisy.envs._stepper import Flags


class StepChecker:
    """Checks a user's values: batches if `num_envs` is given, otherwise single values."""

    def __init__(self, spaces: Spaces, num_envs: int | None) -> None:
        self.spaces = spaces
        self._num_envs = num_envs
        self._is_one_array = len(spaces.fields) == 1 and spaces.leaves[0].path == ()
        self._shape, self._dtype = spaces.specs[0]
        if num_envs is not None:
            self._shape = (num_envs, *self._shape)

    def view(self, observation: Any, mask: ArrayLike | None, last: View) -> View:
        """Returns a checked view. Reuses `last` if the observation is the same, to save time."""
        if mask is None and last and self._repeats(observation, last):
            return last
        if mask is None and self.spaces.mask_in_info:
            raise ValueError("This agent learns with masks. Pass `action_mask` to each `act`.")
        return self._read(observation, mask)

    def next_view(
        self, observation: Any, mask: ArrayLike | None, terminated: Flags, excused: list[int]
    ) -> View:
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

    def outcomes(
        self, reward: ArrayLike, terminated: ArrayLike, truncated: ArrayLike
    ) -> tuple[tuple[Any, Flags, Flags], list[int]]:
        """Returns the checked rewards and flags, and the rows whose episode has ended."""
        try:
            if type(terminated) is not bool or type(truncated) is not bool:
                _require_flag("terminated", terminated)
                _require_flag("truncated", truncated)
            if self._num_envs is None:
                rewards, has_terminated, is_truncated = read_outcomes(
                    (reward,), (terminated,), (truncated,)
                )
                ended = [0] if has_terminated[0] or is_truncated[0] else []
            else:
                rewards = read_column("reward", reward, self._num_envs)
                has_terminated = read_column("terminated", terminated, self._num_envs)
                is_truncated = read_column("truncated", truncated, self._num_envs)
                ended = (has_terminated | is_truncated).nonzero()[0].tolist()
        except (ValueError, FloatingPointError) as error:
            raise _refused(error) from None
        return (rewards, has_terminated, is_truncated), ended

    def info_entries(self, info: Any, ended: list[int], reader: EpisodeInfos) -> list[Entry]:
        """Reads a step's `info`. A batch's is a `VectorEnv`'s, or a list with one for each row."""
        infos = [info] if self._num_envs is None else info
        try:
            if isinstance(infos, Mapping):
                return reader.read_batch(infos, ended)
            is_a_list = isinstance(infos, list | tuple) and len(infos) == (self._num_envs or 1)
            if not (is_a_list and all(isinstance(each, Mapping) for each in infos)):
                raise ValueError(
                    "`info` must be the dict that `step` returned, or with `num_envs` a list of "
                    f"one for each row. Received: {info!r:.200}."
                )
            return reader.read_each(infos)
        except ValueError as error:
            raise _refused(error) from None

    def to_env(self, actions: np.ndarray) -> Any:
        if self._num_envs is None:
            return self.spaces.actions.to_list(actions)[0]
        return self.spaces.actions.to_env(actions)

    def executed(self, action: Any, chosen: np.ndarray, view: View) -> np.ndarray:
        """Converts a user's actions to network actions. Unchanged ones equal `chosen` exactly."""
        kind = self.spaces.actions
        actions = kind.from_env([action] if self._num_envs is None else action)
        if len(actions) != len(chosen):
            raise ValueError(f"`action` must have {len(chosen)} rows. Received: {len(actions)}")
        if not (np.abs(kind.clip(actions) - actions) < 1e-5).all():
            raise ValueError(f"`action` must lie in {kind.space}. Received: {action!r}")
        if self.spaces.mask_key is not None:
            masks = view[-1]
            has_no_choice = ~masks.any(axis=1)
            if not (kind.are_legal(actions, masks) | has_no_choice).all():
                raise ValueError(
                    f"`action` must be legal by the mask of `act`. Received: {action!r}"
                )
        is_same = actions == kind.from_env(kind.to_env(chosen))
        return np.where(is_same, chosen, actions)

    def _repeats(self, observation: object, last: View) -> bool:
        return (
            type(observation) is np.ndarray
            and self._is_one_array
            and observation.dtype is self._dtype
            and observation.shape == self._shape
            and observation.tobytes() == last[0].tobytes()
        )

    def _read(self, observation: Any, mask: ArrayLike | None) -> View:
        if mask is not None and self.spaces.mask_key is None:
            raise ValueError(
                "This agent learns without masks, so its targets would ignore this one. Give a new "
                "agent a mask from its first `act` on."
            )
        try:
            if self._num_envs is None:
                view = self._read_single(observation, mask)
            else:
                view = self._read_batch(observation, mask)
            if any(len(array) != (self._num_envs or 1) for array in view):
                raise ValueError(
                    f"observations and masks must have a row for each of the {self._num_envs} "
                    f"environments. Received: {[len(array) for array in view]} rows."
                )
        except (ValueError, FloatingPointError) as error:
            raise _refused(error, observation) from None
        return view

    # These two first try the form that an environment gives, which is the quickest to read.

    def _read_single(self, observation: Any, mask: ArrayLike | None) -> View:
        masks = None if mask is None else [mask]
        try:
            return self.spaces.stack([observation], masks)
        except ValueError:
            with contextlib.suppress(ValueError):  # The first error describes it better.
                return self.spaces.flatten(self.spaces.as_columns([observation]), masks)
            raise

    def _read_batch(self, observations: Any, masks: ArrayLike | None) -> View:
        try:
            return self.spaces.flatten(observations, masks)
        except ValueError:
            return self.spaces.flatten(self.spaces.as_columns(observations), masks)


def _require_flag(name: str, given: ArrayLike) -> None:
    """Rejects a non-boolean flag, since `observe`'s arguments are easy to swap by mistake."""
    values = np.asarray(given)
    if values.dtype.kind != "b" and not ((values == 0) | (values == 1)).all():
        raise ValueError(f"`{name}` must be true or false. Received: {given!r:.200}.")


def _refused(error: Exception, observation: object = None) -> Exception:
    message = f"This call was refused, and changed nothing: {error}"
    if type(observation) is tuple and len(observation) == 2 and type(observation[1]) is dict:
        message += " `env.reset()` returns (observation, info)."
    return type(error)(message)
