"""Steps a `VectorEnv`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from keras_noisy.envs._checks import read_column
from keras_noisy.envs._spaces import View
from keras_noisy.envs._stepper import SCORE, Step, Stepper, mask_method, reported_return

_STATISTICS = ("episode_returns", "episode_lengths", "episode_start_times")


class VectorStepper(Stepper):
    """Steps a `VectorEnv` in any of its three autoreset modes."""

    _resetting: np.ndarray

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__([env], owned=False)
        self.num_envs = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Read the name up front, since a worker that has failed no longer responds.
        core = env.unwrapped
        self._worker_name = core.call("__str__")[0] if isinstance(core, AsyncVectorEnv) else None

    @property
    def name(self) -> str:
        return self._worker_name or super().name

    def step(self, actions: np.ndarray) -> Step:
        [env], size = self.envs, self.num_envs
        try:
            observations, rewards, terminated, truncated, info = env.step(
                self.spaces.actions.to_env(actions)
            )
        except (TypeError, ValueError, KeyError):
            self._explain_batching()
            raise
        called = self._call_masks()
        try:
            rewards = read_column("reward", rewards, size)
            terminated = read_column("terminated", terminated, size)
            truncated = read_column("truncated", truncated, size)
            ended, valid, self._info = terminated | truncated, ~self._resetting, info
            self.started = self.ended = ended.nonzero()[0].tolist()
            has_reset = self._mode is AutoresetMode.SAME_STEP
            excused = self._needing_no_mask(self.ended, terminated)
            self.view = next_view = self._read(
                observations, info, called, () if has_reset else excused
            )
            if has_reset and self.ended:
                next_view = self._set_rows(next_view, self._final_rows(info, excused))
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "step") from None
        self.transitions = int(np.count_nonzero(valid))
        if self._mode is AutoresetMode.NEXT_STEP:
            # The step after an episode's end only resets, and is no transition.
            self.started, self._resetting = self._resetting.nonzero()[0].tolist(), ended
        return next_view, rewards, terminated, truncated, valid

    def restart(self) -> None:
        if self._mode is AutoresetMode.DISABLED:
            ended = np.zeros(self.num_envs, bool)
            ended[self.ended] = True
            with _keeping_statistics(self.envs[0], ~ended):
                observations, info = self.envs[0].reset(options={"reset_mask": ended})
            fresh = self._read_reset(observations, info, (~ended).nonzero()[0].tolist())
            self.view = self._set_rows(self.view, [array[ended] for array in fresh])

    def score(self, index: int) -> float | None:
        for info in (self._info.get("final_info", {}), self._info):
            own = {
                key: _row(info[key], index) for key in (SCORE, "episode") if _has(info, key, index)
            }
            if (score := reported_return(own)) is not None:
                return score
        return None

    def _reset(self, seed: int) -> tuple[Any, Any]:
        observations, info = self.envs[0].reset(seed=seed)
        if not isinstance(info, dict):
            raise ValueError("A VectorEnv's `info` must be a dict: take `DictInfoToList` off.")
        self._resetting = np.zeros(self.num_envs, bool)
        return observations, info

    def _find_mask_methods(self) -> list[Callable[[], Any]]:
        core = self.envs[0].unwrapped
        if (own := super()._find_mask_methods()) or core.single_action_space != self.action_space:
            return own
        if isinstance(core, SyncVectorEnv):
            found = [mask_method(env) for env in core.envs]
        elif isinstance(core, AsyncVectorEnv):  # Calling a missing method kills its workers.
            found = list(core.call("has_wrapper_attr", "action_masks"))
        else:
            return []
        return [functools.partial(core.call, "action_masks")] if all(found) else []

    def _call_masks(self) -> Any:
        return self._mask_methods[0]() if self._mask_methods else None

    def _explain_batching(self) -> None:
        """Raises a clear error if a `SyncVectorEnv` failed because of a bad observation."""
        core = self.envs[0].unwrapped
        if hasattr(core, "_env_obs") and core.single_observation_space == self.observation_space:
            try:
                self.spaces.stack(core._env_obs)
            except (ValueError, FloatingPointError) as error:
                raise self._fault(error, "step") from error

    def _final_rows(self, info: dict[str, Any], excused: Sequence[int]) -> View:
        """Returns the last view of each episode that has ended, and was reset within its step."""
        needed = [index for index in self.ended if index not in excused]
        if needed and self._mask_methods:
            raise ValueError(
                "an episode was truncated, and its target needs the last mask, but this VectorEnv "
                "resets before `action_masks` can be called. Use `AutoresetMode.NEXT_STEP`, or "
                "give the mask in `info`."
            )
        others = [index for index in range(self.num_envs) if index not in needed]
        masks = self._masks_in(info.get("final_info", {}), others)
        if masks is not None:
            masks = [masks[index] for index in self.ended]
        view = self.spaces.stack([info["final_obs"][index] for index in self.ended], masks)
        return self._playable(view, [self.ended.index(index) for index in excused])

    def _read_reset(self, observations: Any, infos: Any, unused: Sequence[int] = ()) -> View:
        called = self._call_masks()
        try:
            return self._read(observations, infos, called, unused)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "reset") from None

    def _read(self, observations: Any, info: Any, called: Any, excused: Sequence[int]) -> View:
        """Returns a checked view. Rows in `excused` may have no mask, or no legal action."""
        if self._expects_no_mask:
            self._require_no_late_mask([info])
        masks = self._masks_in(info, excused) if called is None else called
        view = self.spaces.flatten(observations, masks)
        for array in view:
            if len(array) != self.num_envs:
                raise ValueError(
                    f"observations and masks must have a row for each of the {self.num_envs} "
                    f"environments. Received: shape {array.shape}."
                )
        return self._playable(view, excused)

    def _masks_in(self, info: Any, excused: Sequence[int]) -> Any:
        key = self.spaces.mask_key
        if not self.spaces.mask_in_info:
            return None
        masks, present = info.get(key), info.get(f"_{key}", key in info)
        if np.count_nonzero(present) < np.size(present):
            absent = (~np.broadcast_to(present, self.num_envs)).nonzero()[0].tolist()
            if any(index not in excused for index in absent):
                raise self._no_mask()
            if masks is not None and masks.dtype == object:  # The masks were not arrays.
                return [np.ones(self.spaces.actions.size) if x is None else x for x in masks]
        return masks


@contextlib.contextmanager
def _keeping_statistics(env: gym.vector.VectorEnv, goes_on: np.ndarray) -> Iterator[None]:
    """Keeps the records of episodes that go on, which a partial reset would set to zero."""
    kept = []
    while isinstance(env, gym.vector.VectorWrapper):
        if isinstance(env, gym.wrappers.vector.RecordEpisodeStatistics):
            kept += [(env, name, getattr(env, name)[goes_on]) for name in _STATISTICS]
        env = env.env
    yield
    for recorder, name, values in kept:
        getattr(recorder, name)[goes_on] = values


def _has(info: Mapping[str, Any], key: str, index: int) -> bool:
    return key in info and f"_{key}" in info and bool(info[f"_{key}"][index])


def _row(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _row(part, index) for key, part in value.items()}
    return value[index]
