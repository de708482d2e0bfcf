"""Steps single and vector environments through one interface."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from keras_noisy.envs._checks import (
    BadValueError,
    Fault,
    NotFiniteError,
    read_outcomes,
    require_legal,
)
from keras_noisy.envs._spaces import MASK, Spaces, View

#: The true next view, rewards, terminations, truncations, and which rows are valid transitions.
Step = tuple[View, Any, Any, Any, Sequence[bool] | np.ndarray]

#: An `info` entry that replaces an episode's return in reports, where rewards are clipped.
SCORE = "unclipped_return"

OLD_API = (
    "This is the old `gym` API. Port the environment to Gymnasium, where `reset(seed=...)` returns "
    "(observation, info) and `step` returns (observation, reward, terminated, truncated, info), "
    "or wrap it with `shimmy`."
)

# The stepper that last reset each environment, keyed by `id(env)`: some are not hashable.
_USERS: "weakref.WeakValueDictionary[int, Stepper]" = weakref.WeakValueDictionary()


class Stepper:
    """Steps environments together, and raises a `Fault` for anything bad that they return.

    Call `reset`, then `use` with the spaces to read observations by, then `step`. After a step
    that ended an episode, call `restart` before the next.

    Attributes:
        view: The observations and masks to choose the next actions from.
        started: The environments whose row of `view` is the first of an episode.
        ended: The environments whose episode ended at the last step.
        transitions: How many transitions the last step made.
        seed: The seed of the last `reset`.
        disturbed: Whether another stepper has reset one of these environments since then.
        allows_dead_ends: Whether a mask may allow nothing while its episode goes on.
        needs_truncated_masks: Whether the last step of a truncated episode must have a mask with a
            legal action, as a target that looks for the best next action needs.
    """

    num_envs: int
    observation_space: Any
    action_space: Any
    spaces: Spaces
    view: View
    started: Sequence[int]
    ended: Sequence[int]
    transitions: int
    seed: int

    def __init__(self, envs: list[Any], owned: bool) -> None:
        self.envs, self._owned = envs, owned
        self.disturbed = False
        self.allows_dead_ends = False
        self.needs_truncated_masks = False
        self._expects_no_mask = False
        self._first: tuple[Any, Any]
        self._mask_methods: list[Callable[[], Any]] = []
        self._cores = [env.unwrapped for env in envs]
        if isinstance(self._cores[0], gym.vector.SyncVectorEnv):
            self._cores = [env.unwrapped for env in self._cores[0].envs]

    @property
    def name(self) -> str:
        """The environment's id, or else its class."""
        return getattr(self._cores[0].spec, "id", None) or type(self._cores[0]).__name__

    def describe(self) -> dict[str, bool | int | float | str]:
        """Returns the environment's name, and the numbers and text that `gym.make` was given."""
        arguments = getattr(self._cores[0].spec, "kwargs", {})
        plain = {
            name: value
            for name, value in arguments.items()
            if isinstance(value, bool | int | float | str) and name != "render_mode"
        }
        return plain | {"id": self.name}

    @property
    def reward_threshold(self) -> float | None:
        return getattr(self._spec, "reward_threshold", None)

    @property
    def max_episode_steps(self) -> int | None:
        return getattr(self._spec, "max_episode_steps", None)

    @property
    def _spec(self) -> gym.envs.registration.EnvSpec | None:
        env = self.envs[0]
        if isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
            env = env.unwrapped.envs[0]
        return env.spec

    def reset(self, seed: int) -> None:
        """Resets every environment. Environment `i` gets `seed + i`."""
        for core in self._cores:
            _USERS.get(id(core), self).disturbed = True
            _USERS[id(core)] = self
        self.seed, self.disturbed = seed, False
        self._first = self._reset(seed)

    def detect_spaces(self, mask_key: str | None) -> Spaces:
        """Infers the spaces from the last reset."""
        given = self.observation_space, self.action_space
        found = Spaces.detect(*given, self._first_info(), mask_key)
        if mask_key != "auto" or found.mask_key or not found.actions.takes_masks:
            return found
        if self._find_mask_methods():
            return Spaces(*given, MASK)
        self._expects_no_mask = True
        return found

    def use(self, spaces: Spaces) -> None:
        """Sets the spaces used to read the last reset's observations and all later ones."""
        self.spaces = spaces
        is_missing = spaces.mask_in_info and spaces.mask_key not in self._first_info()
        self._mask_methods = self._find_mask_methods() if is_missing else []
        self.view = self._read_reset(*self._first)
        self.started, self.ended = range(self.num_envs), ()

    def close(self) -> None:
        owned, self._owned = self._owned, False
        for env in self.envs if owned else ():
            env.close()

    def step(self, actions: np.ndarray) -> Step:
        """Steps every environment, given actions in the network's format."""
        raise NotImplementedError

    def restart(self) -> None:
        """Resets the environments in `ended`, unless they reset automatically."""
        raise NotImplementedError

    def score(self, index: int) -> float | None:
        """Returns the return that an environment reported itself at the last step, if any."""
        raise NotImplementedError

    def _reset(self, seed: int) -> tuple[Any, Any]:
        raise NotImplementedError

    def _read_reset(self, observations: Any, infos: Any) -> View:
        raise NotImplementedError

    def _first_info(self) -> dict[str, Any]:
        return self._first[1] if isinstance(self._first[1], dict) else self._first[1][0]

    def _find_mask_methods(self) -> list[Callable[[], Any]]:
        """Returns each environment's `action_masks` method, or `[]` if any lacks one."""
        methods = [mask_method(env) for env in self.envs]
        return methods if all(methods) else []

    def _playable(self, view: View, ended: Sequence[int] = ()) -> View:
        if self.spaces.mask_key is not None and not self.allows_dead_ends:
            require_legal(view[-1], self.spaces.actions, ended)
        return view

    def _needing_no_mask(self, ended: Sequence[int], terminated: Any) -> Sequence[int]:
        """Returns the environments whose last step may lack a mask, or a legal action."""
        if ended and self.needs_truncated_masks:
            return [index for index in ended if terminated[index]]
        return ended

    def _fault(self, error: Exception, method: str) -> Fault:
        kind = NotFiniteError if isinstance(error, FloatingPointError) else BadValueError
        masks = " or `action_masks`" if self._mask_methods else ""
        return kind(f"{error} That came from `{method}`{masks} of {self.name}.")

    def _require_no_late_mask(self, infos: Sequence[Any]) -> None:
        for info in infos:
            if info and MASK in info:
                raise ValueError(
                    f"`info[{MASK!r}]` comes with a step, though `reset` gave none. Give the mask "
                    "at `reset` too, or pass `mask_key=None` to the agent to ignore it."
                )

    def _no_mask(self) -> ValueError:
        return ValueError(
            f"`info[{self.spaces.mask_key!r}]` is missing at a step, though `reset` gave it. Give "
            "the mask at every step, the last of a truncated episode too, or pass `mask_key=None` "
            "to the agent."
        )

    def _set_rows(self, view: View, rows: View) -> View:
        """Returns a copy of `view` with `rows` for the environments that ended."""
        if len(self.ended) == self.num_envs:
            return rows
        merged = [array.copy() for array in view]
        for array, values in zip(merged, rows, strict=True):
            array[self.ended] = values
        return merged


class ListStepper(Stepper):
    """Steps plain environments in turn, without the copying of a `SyncVectorEnv`."""

    def __init__(self, envs: list[gym.Env], owned: bool) -> None:
        super().__init__(envs, owned)
        self.num_envs = self.transitions = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._all_valid = (True,) * len(envs)

    def step(self, actions: np.ndarray) -> Step:
        envs = self.envs
        chosen = self.spaces.actions.to_list(actions)
        if len(envs) == 1:  # Fast path for the usual case: a comprehension costs a microsecond.
            results = [envs[0].step(chosen[0])]
        else:
            results = [env.step(action) for env, action in zip(envs, chosen, strict=True)]
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise self._fault(_not_a_step(results), "step") from None
        try:
            rewards, terminated, truncated = read_outcomes(rewards, terminated, truncated)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "step") from None
        ended: list[int] = []
        self.started, self.ended, self._infos = ended, ended, infos
        if any(terminated) or any(truncated):
            ended += [index for index in range(len(envs)) if terminated[index] or truncated[index]]
        called = None
        if self._mask_methods:  # A terminal state needs no mask, and `action_masks` may fail there.
            asked = zip(self._mask_methods, terminated, strict=True)
            called = [None if is_over else method() for method, is_over in asked]
        excused = self._needing_no_mask(ended, terminated)
        self.view = self._read("step", observations, infos, called, excused)
        return self.view, rewards, terminated, truncated, self._all_valid

    def restart(self) -> None:
        observations, infos = self._unzipped([self.envs[index].reset() for index in self.ended])
        called = [self._mask_methods[index]() for index in self.ended if self._mask_methods]
        self.view = self._set_rows(self.view, self._read("reset", observations, infos, called))

    def score(self, index: int) -> float | None:
        return reported_return(self._infos[index])

    def _reset(self, seed: int) -> tuple[Any, Any]:
        try:
            results = [env.reset(seed=seed + index) for index, env in enumerate(self.envs)]
        except TypeError as error:
            if type(self._cores[0]).reset is gym.Env.reset:  # A wrapper failed on `reset`'s `None`.
                raise self._no_reset(None) from error
            if "seed" not in str(error):
                raise
            raise TypeError(f"`reset` of {self.name} takes no seed. {OLD_API}") from error
        return self._unzipped(results)

    def _unzipped(self, resets: list[Any]) -> Any:
        for result in resets:
            if not (type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)):
                raise self._no_reset(result)
        return tuple(zip(*resets, strict=True))

    def _no_reset(self, result: Any) -> Fault:
        if result is not None:
            return BadValueError(f"`reset` of {self.name} returned no `info`. {OLD_API}")
        is_missing = type(self._cores[0]).reset is gym.Env.reset
        return BadValueError(
            f"{self.name} has {'no `reset`' if is_missing else 'a `reset` that returned None'}. "
            "Define `reset(self, *, seed=None, options=None)`, and return (observation, info)."
        )

    def _read_reset(self, observations: Any, infos: Any) -> View:
        return self._read("reset", observations, infos, [method() for method in self._mask_methods])

    def _read(
        self, method: str, observations: Any, infos: Any, called: Any, ended: Sequence[int] = ()
    ) -> View:
        """Returns a checked view. `called` holds the results of `action_masks`, if it is used."""
        spaces, masks = self.spaces, None
        try:
            if spaces.mask_key is None:
                if self._expects_no_mask:
                    self._require_no_late_mask(infos)
                return spaces.stack(observations)
            if spaces.mask_leaf is None:
                masks = called or [info.get(spaces.mask_key) for info in infos]
                for index, mask in enumerate(masks):
                    if mask is None and index in ended:
                        masks[index] = np.ones(spaces.actions.size, bool)
                    elif mask is None and not called:
                        raise self._no_mask()
            return self._playable(spaces.stack(observations, masks), ended)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, method) from None


def mask_method(env: Any) -> Any:
    """Returns the outermost `action_masks`, unless a wrapper has changed the actions it masks."""
    space = env.action_space
    while getattr(env, "action_space", None) == space:
        found = getattr(env, "action_masks", None)
        if callable(found):
            return found
        if found is not None:  # A property, or an attribute that each step sets.
            return functools.partial(getattr, env, "action_masks")
        env = env.env if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else None
    return None


def reported_return(info: Any) -> float | None:
    """Returns an episode's return from before any wrapper changed the rewards, if `info` has it."""
    if not isinstance(info, Mapping):
        return None
    statistics = info.get("episode")  # Of `RecordEpisodeStatistics`.
    value = info.get(SCORE, statistics.get("r") if isinstance(statistics, Mapping) else None)
    return None if value is None else float(np.asarray(value).item())


def _not_a_step(results: list[Any]) -> ValueError:
    result = next(x for x in results if not isinstance(x, tuple | list) or len(x) != 5)
    if isinstance(result, tuple | list) and len(result) == 4:
        return ValueError(f"`step` returned 4 values. {OLD_API}")
    return ValueError(
        "`step` must return (observation, reward, terminated, truncated, info). "
        f"Received: {result!r:.200}."
    )
