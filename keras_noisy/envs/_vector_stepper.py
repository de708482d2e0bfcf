"""Steps a `VectorEnv`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from keras_noisy.envs._checks import read_column, read_masks
from keras_noisy.envs._list_stepper import mask_method
from keras_noisy.envs._opening import register_stepper
from keras_noisy.envs._row_stepper import Info
from keras_noisy.envs._spaces import View
from keras_noisy.envs._stepper import (
    SCORE,
    MaskMethod,
    Outcome,
    Stepper,
    method_of,
    reported_return,
)

# The attributes in which `RecordEpisodeStatistics` keeps a value for each row.
_STATISTICS = ("episode_returns", "episode_lengths", "episode_start_times")


@register_stepper
class VectorStepper(Stepper):
    """Steps a `VectorEnv` in any of its three autoreset modes."""

    def __init__(self, envs: list[VectorEnv]) -> None:
        if len(envs) > 1:
            raise ValueError(
                "A VectorEnv holds its own copies. Leave `num_envs` out, or pass a function that "
                f"makes one Env. Received: num_envs={len(envs)}"
            )
        env = envs[0]
        super().__init__(
            envs,
            num_envs=env.num_envs,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
        )
        self._env = env
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # The rows whose next step only resets them.
        self._resetting = np.zeros(self.num_envs, bool)
        # The name is read now, since a subprocess that has failed no longer responds.
        self._subprocess_name = None
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._subprocess_name = env.unwrapped.call("__str__")[0]

    @classmethod
    def accepts(cls, env: object) -> bool:
        return isinstance(env, VectorEnv)

    @property
    def name(self) -> str:
        return self._subprocess_name or super().name

    @property
    def spec(self) -> EnvSpec | None:
        core = self._env.unwrapped
        if isinstance(core, SyncVectorEnv):
            return core.envs[0].spec
        return self._env.spec

    def step(self, actions: np.ndarray) -> Outcome:
        try:
            result = self._env.step(self.spaces.actions.to_env(actions))
            observations, rewards, terminated, truncated, info = result
        except (TypeError, ValueError, KeyError):
            self._explain_batching()
            raise
        self._info = info
        masks = self._call_masks()
        try:
            rewards = read_column("reward", rewards, self.num_envs)
            terminated = read_column("terminated", terminated, self.num_envs)
            truncated = read_column("truncated", truncated, self.num_envs)
            has_ended = terminated | truncated
            self.ended = has_ended.nonzero()[0].tolist()
            excused = self._needing_no_mask(self.ended, terminated)
            if self._mode is AutoresetMode.SAME_STEP and self.ended:
                # The rows that ended show their next episode already.
                self.view = self._read(observations, info, masks, excused=())
                next_view = self._replace_ended(self.view, self._final_rows(info, excused))
            else:
                self.view = self._read(observations, info, masks, excused)
                next_view = self.view
            if info:
                entries = self.episode_infos.read_batch(info, self.ended)
                self.episode_infos.keep(entries, valid=~self._resetting)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "step") from None

        valid = ~self._resetting
        self.transitions = int(np.count_nonzero(valid))
        if self._mode is AutoresetMode.NEXT_STEP:
            self.started = self._resetting.nonzero()[0].tolist()
            self._resetting = has_ended
        else:
            self.started = self.ended
        return Outcome(next_view, rewards, terminated, truncated, valid)

    def restart(self) -> None:
        if self._mode is not AutoresetMode.DISABLED:
            return
        has_ended = np.zeros(self.num_envs, bool)
        has_ended[self.ended] = True
        with _keeping_statistics(self._env, goes_on=~has_ended):
            observations, info = self._env.reset(options={"reset_mask": has_ended})
        going_on = (~has_ended).nonzero()[0].tolist()
        fresh = self._read_reset(observations, info, excused=going_on)
        self.view = self._replace_ended(self.view, [array[has_ended] for array in fresh])

    def score(self, row: int) -> float | None:
        for info in (self._info.get("final_info", {}), self._info):
            keys = [key for key in (SCORE, "episode") if _has_entry(info, key, row)]
            score = reported_return({key: _entry(info[key], row) for key in keys})
            if score is not None:
                return score
        return None

    def find_method(self, name: str) -> Callable[..., Any] | None:
        core = self._env.unwrapped
        if isinstance(core, SyncVectorEnv):
            return method_of(core.envs[0], name)
        if isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", name)):
            return lambda *arguments: core.call(name, *arguments)[0]
        return method_of(core, name)

    def _reset(self, seed: int) -> None:
        self._first_observations, self._first_info = self._env.reset(seed=seed)
        if not isinstance(self._first_info, dict):
            raise ValueError("A VectorEnv's `info` must be a dict: take `DictInfoToList` off.")
        self._resetting = np.zeros(self.num_envs, bool)

    def _reset_info(self) -> Info:
        return self._first_info

    def _reset_view(self) -> View:
        return self._read_reset(self._first_observations, self._first_info, excused=())

    def _unwrapped(self) -> list[Any]:
        core = self._env.unwrapped
        if isinstance(core, SyncVectorEnv):
            return [env.unwrapped for env in core.envs]
        return [core]

    def _find_mask_methods(self) -> list[MaskMethod]:
        """Returns one function for the masks of all rows, or none."""
        own = mask_method(self._env)
        if own is not None:
            return [own]
        core = self._env.unwrapped
        if core.single_action_space != self.action_space:
            return []
        if isinstance(core, SyncVectorEnv):
            all_have_it = all(mask_method(env) for env in core.envs)
        elif isinstance(core, AsyncVectorEnv):  # Calling a missing method kills its subprocesses.
            all_have_it = all(core.call("has_wrapper_attr", "action_masks"))
        else:
            return []
        if not all_have_it:
            return []
        return [lambda: list(core.call("action_masks"))]

    def _call_masks(self) -> Any:
        """Returns what `action_masks` gives, or `None` if the environment has no such method."""
        if not self._mask_methods:
            return None
        return self._mask_methods[0]()

    def _explain_batching(self) -> None:
        """Raises a clear error if a `SyncVectorEnv` failed because of a bad observation."""
        core = self._env.unwrapped
        if hasattr(core, "_env_obs") and core.single_observation_space == self.observation_space:
            try:
                self.spaces.stack(core._env_obs)
            except (ValueError, FloatingPointError) as error:
                raise self._fault(error, "step") from error

    def _final_rows(self, info: Info, excused: Sequence[int]) -> View:
        """Returns the last view of each episode that has ended, and was reset within its step."""
        needing_mask = [row for row in self.ended if row not in excused]
        if needing_mask and self._mask_methods:
            raise ValueError(
                "an episode was truncated, and its target needs the last mask, but this VectorEnv "
                "resets before `action_masks` can be called. Use `AutoresetMode.NEXT_STEP`, or "
                "give the mask in `info`."
            )
        others = [row for row in range(self.num_envs) if row not in needing_mask]
        masks = self._masks_in(info.get("final_info", {}), excused=others)
        if masks is not None:
            masks = read_masks(masks, self.spaces.actions)[self.ended]
        view = self.spaces.stack([info["final_obs"][row] for row in self.ended], masks)
        self._require_playable(view, excused=[self.ended.index(row) for row in excused])
        return view

    def _read_reset(self, observations: Any, info: Info, excused: Sequence[int]) -> View:
        masks = self._call_masks()
        try:
            return self._read(observations, info, masks, excused)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "reset") from None

    def _read(self, observations: Any, info: Info, masks: Any, excused: Sequence[int]) -> View:
        """Returns a checked view. Rows in `excused` may have no mask, or no legal action."""
        if self._expects_no_mask:
            self._require_no_late_mask([info])
        if masks is None:
            masks = self._masks_in(info, excused)
        view = self.spaces.flatten(observations, masks)
        for array in view:
            if len(array) != self.num_envs:
                raise ValueError(
                    f"observations and masks must have a row for each of the {self.num_envs} "
                    f"environments. Received: shape {array.shape}."
                )
        self._require_playable(view, excused)
        return view

    def _masks_in(self, info: Info, excused: Sequence[int]) -> Any:
        key = self.spaces.mask_key
        if key is None or not self.spaces.mask_in_info:
            return None
        masks = info.get(key)
        is_present = info.get(f"_{key}", key in info)
        if np.count_nonzero(is_present) == np.size(is_present):
            return masks
        absent = (~np.broadcast_to(is_present, self.num_envs)).nonzero()[0].tolist()
        if any(row not in excused for row in absent):
            raise self._missing_mask()
        if isinstance(masks, np.ndarray) and masks.dtype == object:  # The masks were not arrays.
            all_legal = np.ones(self.spaces.actions.size)
            return [all_legal if mask is None else mask for mask in masks]
        return masks


@contextlib.contextmanager
def _keeping_statistics(env: VectorEnv, goes_on: np.ndarray) -> Iterator[None]:
    """Keeps the records of episodes that go on, which a partial reset would set to zero."""
    kept = []
    while isinstance(env, gym.vector.VectorWrapper):
        if isinstance(env, gym.wrappers.vector.RecordEpisodeStatistics):
            kept += [(env, name, getattr(env, name)[goes_on]) for name in _STATISTICS]
        env = env.env
    yield
    for recorder, name, values in kept:
        getattr(recorder, name)[goes_on] = values


def _has_entry(info: Mapping[str, Any], key: str, row: int) -> bool:
    """A `VectorEnv` marks the rows that have a key under that key with a leading underscore."""
    return key in info and f"_{key}" in info and bool(info[f"_{key}"][row])


def _entry(batch: Mapping[str, Any] | np.ndarray, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _entry(part, row) for key, part in batch.items()}
    return batch[row]
