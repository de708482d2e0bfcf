"""Steps single and vector environments through one interface."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from keras_noisy.envs._spaces import Spaces, View

#: The true next view, rewards, terminations, truncations, and which rows are transitions at all.
Step = tuple[View, Any, Any, Any, Sequence[bool] | np.ndarray]

#: An `info` entry that replaces an episode's return in reports, where rewards are clipped.
SCORE = "unclipped_return"

OLD_API = (
    "This is the old `gym` API. Port the environment to Gymnasium, where `reset(seed=...)` returns "
    "(observation, info) and `step` returns (observation, reward, terminated, truncated, info), "
    "or wrap it with `shimmy`."
)


class Stepper:
    """Steps environments together, and starts a new episode wherever one ends.

    Call `reset`, then `use` with the spaces to read observations by, then `step`.

    Attributes:
        view: What the next actions answer.
        started: The environments whose row of `view` is the first of an episode.
        ended: The environments whose episode ended at the last step.
        transitions: How many transitions the last step made.
    """

    num_envs: int
    observation_space: Any
    action_space: Any
    spaces: Spaces
    view: View
    started: Sequence[int]
    ended: Sequence[int]
    transitions: int

    def __init__(self, envs: list[Any], owned: bool) -> None:
        self.envs, self._owned = envs, owned
        self._first: tuple[Any, Any]

    @property
    def reward_threshold(self) -> float | None:
        env = self.envs[0]
        if isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
            env = env.unwrapped.envs[0]
        return getattr(env.spec, "reward_threshold", None)

    def detect_spaces(self, mask_key: str | None) -> Spaces:
        """Returns the spaces that the last reset showed."""
        info = self._first[1] if isinstance(self._first[1], dict) else self._first[1][0]
        return Spaces.detect(self.observation_space, self.action_space, info, mask_key)

    def use(self, spaces: Spaces) -> None:
        """Reads the last reset's observations, and later ones, by `spaces`."""
        self.spaces = spaces
        try:
            self.view = self._read(*self._first)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"`reset` returned what does not fit {spaces}: {self._first[0]!r:.200}"
            ) from error
        spaces.check(self.view, "an observation from `reset`")
        self.started = range(self.num_envs)

    def close(self) -> None:
        owned, self._owned = self._owned, False
        for env in self.envs if owned else ():
            env.close()

    def reset(self, seed: int) -> None:
        """Starts an episode everywhere. Environment `i` gets `seed + i`."""
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Step:
        """Takes a network's actions."""
        raise NotImplementedError

    def score(self, index: int) -> float | None:
        """Returns the return that an environment reported itself at the last step, if any."""
        raise NotImplementedError

    def _read(self, observations: Any, infos: Any) -> View:
        raise NotImplementedError


class ListStepper(Stepper):
    """Steps plain environments in turn, without the copying of a `SyncVectorEnv`."""

    def __init__(self, envs: list[gym.Env], owned: bool) -> None:
        super().__init__(envs, owned)
        self.num_envs = self.transitions = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._all_valid = (True,) * len(envs)

    def reset(self, seed: int) -> None:
        try:
            results = [env.reset(seed=seed + index) for index, env in enumerate(self.envs)]
        except TypeError as error:
            if "seed" not in str(error):
                raise
            raise TypeError(f"The environment's `reset` takes no seed. {OLD_API}") from error
        if not all(type(r) is tuple and len(r) == 2 and isinstance(r[1], dict) for r in results):
            raise ValueError(f"The environment's `reset` returned no `info`. {OLD_API}")
        self._first = tuple(zip(*results, strict=True))  # type: ignore[assignment]

    def step(self, actions: np.ndarray) -> Step:
        envs = self.envs
        pairs = zip(envs, self.spaces.actions.to_list(actions), strict=True)
        results = [env.step(action) for env, action in pairs]
        if len(results[0]) != 5:
            raise ValueError(
                f"The environment's `step` returned {len(results[0])} values. {OLD_API}"
            )
        observations, rewards, terminated, truncated, self._infos = zip(*results, strict=True)
        ended: list[int] = []
        self.started = self.ended = ended
        if any(terminated) or any(truncated):
            ended += [index for index in range(len(envs)) if terminated[index] or truncated[index]]
        self.view = next_view = self._read(observations, self._infos, ended)
        if ended:
            self.view = [array.copy() for array in next_view]
            fresh = self._read(*zip(*(envs[index].reset() for index in ended), strict=True))
            for array, rows in zip(self.view, fresh, strict=True):
                array[ended] = rows
        return next_view, rewards, terminated, truncated, self._all_valid

    def score(self, index: int) -> float | None:
        return self._infos[index].get(SCORE)

    def _read(self, observations: Any, infos: Any, ended: Sequence[int] = ()) -> View:
        spaces = self.spaces
        if not spaces.mask_in_info:
            return spaces.stack(observations)
        masks = [info.get(spaces.mask_key) for info in infos]
        for index, mask in enumerate(masks):
            if mask is None and index not in ended:
                raise _no_mask(spaces)
            if type(mask) is tuple:  # Gymnasium's form for a MultiDiscrete.
                mask = np.hstack(mask)
            masks[index] = np.ones(spaces.actions.size) if mask is None else mask
        return spaces.stack(observations, masks)


class VectorStepper(Stepper):
    """Steps a `VectorEnv` in any of its three autoreset modes."""

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__([env], owned=False)
        self.num_envs = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))

    def reset(self, seed: int) -> None:
        self._first = self.envs[0].reset(seed=seed)
        if not isinstance(self._first[1], dict):
            raise ValueError("A VectorEnv's `info` must be a dict: take `DictInfoToList` off.")
        self._resetting = np.zeros(self.num_envs, bool)

    def step(self, actions: np.ndarray) -> Step:
        [env], spaces = self.envs, self.spaces
        observations, rewards, terminated, truncated, info = env.step(
            spaces.actions.to_env(actions)
        )
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended, valid, self._info = terminated | truncated, ~self._resetting, info
        self.view = next_view = self._read(observations, info, ended)
        self.ended, self.transitions = ended.nonzero()[0].tolist(), int(np.count_nonzero(valid))
        if self._mode is AutoresetMode.NEXT_STEP:
            # The step after an episode's end only resets, and is no transition.
            self.started, self._resetting = self._resetting.nonzero()[0].tolist(), ended
        else:
            self.started = self.ended
            if self.started and self._mode is AutoresetMode.SAME_STEP:
                next_view = self._merge(next_view, self._final_rows(info))
            elif self.started:
                observations, info = env.reset(options={"reset_mask": ended})
                fresh = self._read(observations, info, ~ended)
                self.view = self._merge(next_view, [array[ended] for array in fresh])
        return next_view, np.array(rewards), terminated, truncated, valid

    def score(self, index: int) -> float | None:
        for info in (self._info.get("final_info", {}), self._info):
            if SCORE in info and info[f"_{SCORE}"][index]:
                return info[SCORE][index]
        return None

    def _final_rows(self, info: dict[str, Any]) -> View:
        masks = info.get("final_info", {}).get(self.spaces.mask_key)
        masks = None if masks is None else [masks[index] for index in self.started]
        return self.spaces.stack([info["final_obs"][index] for index in self.started], masks)

    def _merge(self, view: View, started_rows: View) -> View:
        merged = [array.copy() for array in view]
        for array, rows in zip(merged, started_rows, strict=True):
            array[self.started] = rows
        return merged

    def _read(self, observations: Any, info: Any, ended: Any = False) -> View:
        spaces = self.spaces
        if not spaces.mask_in_info:
            return spaces.flatten(observations)
        present = info.get(f"_{spaces.mask_key}", spaces.mask_key in info)
        if not np.all(present | ended):
            raise _no_mask(spaces)
        masks = info.get(spaces.mask_key)
        if masks is not None and masks.dtype == object:  # The environments gave lists.
            masks = [np.ones(spaces.actions.size) if mask is None else mask for mask in masks]
        return spaces.flatten(observations, masks)


def _no_mask(spaces: Spaces) -> ValueError:
    return ValueError(
        f"`info[{spaces.mask_key!r}]` is missing at a step, though `reset` gave it. Give the "
        "mask at every step, or pass `mask_key=None` to the agent."
    )
