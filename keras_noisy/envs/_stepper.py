"""The one interface through which an agent steps any kind of environment."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from keras_noisy.envs._checks import BadValueError, Fault, NotFiniteError, require_legal
from keras_noisy.envs._infos import EpisodeInfos
from keras_noisy.envs._spaces import MASK, Spaces, View

#: An `info` entry that replaces an episode's return in reports, where rewards are clipped.
SCORE = "unclipped_return"

OLD_API = (
    "This is the old `gym` API. Port the environment to Gymnasium, where `reset(seed=...)` returns "
    "(observation, info) and `step` returns (observation, reward, terminated, truncated, info), "
    "or wrap it with `shimmy`."
)

Flags = Sequence[bool] | np.ndarray
MaskMethod = Callable[[], Any]

# The stepper that last reset each environment. The key is an `id`, since some are not hashable.
_LAST_RESET_BY: "weakref.WeakValueDictionary[int, Stepper]" = weakref.WeakValueDictionary()


class Outcome(NamedTuple):
    """What one step led to, with an entry for each row.

    Attributes:
        next_view: The observations and masks after the step, before any reset.
        valid: Whether the row made a transition. A step that only resets a row makes none.
    """

    next_view: View
    rewards: Sequence[float] | np.ndarray
    terminated: Flags
    truncated: Flags
    valid: Flags


class Stepper:
    """Steps rows of episodes together, and raises a `Fault` for any bad value that they return.

    Call `reset`, then `use` with the spaces to read observations by, then `step`. After a step
    that ended an episode, call `restart` before the next step.

    Args:
        envs: What the user passed as `env`, or the copies that were made of it.
        num_envs: The number of rows, each of which plays one episode at a time.
        observation_space, action_space: The Gymnasium spaces of one row.

    Attributes:
        view: The observations and masks to choose the next actions from.
        started: The rows whose entry in `view` is the first of an episode.
        ended: The rows whose episode ended at the last step.
        transitions: How many transitions the last step made.
        seed: The seed of the last `reset`.
        disturbed: Whether another stepper has reset one of these environments since then.
        allows_dead_ends: Whether a mask may allow nothing while its episode goes on.
        needs_truncated_masks: Whether the last step of a truncated episode must have a mask with a
            legal action, as a target that looks for the best next action needs.
        episode_infos: What each row's episode has reported in `info`, for the logs.
        opened: What `close` closes.
        reopen: Opens the same environments anew. A worker gets a copy of this function.
    """

    spaces: Spaces
    view: View
    started: Sequence[int]
    ended: Sequence[int]
    seed: int
    reopen: Callable[[], "Stepper"]

    #: The names of a game's players. An environment with one player has none.
    seats: Sequence[Hashable] = ()

    def __init__(
        self,
        envs: list[Any],
        *,
        num_envs: int,
        observation_space: gym.Space,
        action_space: gym.Space,
    ) -> None:
        self.envs = envs
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.transitions = num_envs
        self._all_valid = (True,) * num_envs
        self.disturbed = False
        self.allows_dead_ends = False
        self.needs_truncated_masks = False
        self.episode_infos = EpisodeInfos(num_envs)
        self.opened = contextlib.ExitStack()
        self._expects_no_mask = False
        self._mask_methods: list[MaskMethod] = []

    @classmethod
    def accepts(cls, env: object) -> bool:
        """Returns whether this class steps `env`."""
        raise NotImplementedError(f"{cls.__name__} must define the class method `accepts(env)`.")

    @property
    def name(self) -> str:
        """The environment's id, or else its class."""
        core = self._unwrapped()[0]
        return getattr(getattr(core, "spec", None), "id", None) or type(core).__name__

    @property
    def spec(self) -> EnvSpec | None:
        """What Gymnasium has registered about the environment, if anything."""
        return None

    @property
    def reward_threshold(self) -> float | None:
        return getattr(self.spec, "reward_threshold", None)

    @property
    def max_episode_steps(self) -> int | None:
        return getattr(self.spec, "max_episode_steps", None)

    def describe(self) -> dict[str, bool | int | float | str]:
        """Returns the environment's name, and the numbers and text that `gym.make` was given."""
        spec = getattr(self._unwrapped()[0], "spec", None)
        plain = {
            name: value
            for name, value in getattr(spec, "kwargs", {}).items()
            if isinstance(value, bool | int | float | str) and name != "render_mode"
        }
        return plain | {"id": self.name}

    def reset(self, seed: int) -> None:
        """Starts a new episode in every row. Row `i` gets `seed + i`."""
        for core in self._unwrapped():
            _LAST_RESET_BY.get(id(core), self).disturbed = True
            _LAST_RESET_BY[id(core)] = self
        self.seed = seed
        self.disturbed = False
        self.episode_infos.clear()
        self._reset(seed)

    def detect_spaces(self, mask_key: str | None) -> Spaces:
        """Infers the spaces from the last reset."""
        info = self._reset_info()
        found = Spaces.detect(self.observation_space, self.action_space, info, mask_key)
        if mask_key == "auto" and not found.mask_key and found.actions.takes_masks:
            if self._find_mask_methods():
                found = Spaces(self.observation_space, self.action_space, MASK)
            else:
                self._expects_no_mask = True
        has_goal_parts = {("achieved_goal",), ("desired_goal",)} <= {x.path for x in found.leaves}
        found.has_goals = has_goal_parts and self.find_method("compute_reward") is not None
        found.has_seats = bool(self.seats)
        return found

    def find_method(self, name: str) -> Callable[..., Any] | None:
        """Returns the environment's method of this name, under any wrappers, if it has one."""
        return method_of(self.envs[0], name)

    def use(self, spaces: Spaces) -> None:
        """Sets the spaces used to read the last reset's observations and all later ones."""
        self.spaces = spaces
        self._mask_methods = []
        if spaces.mask_in_info and spaces.mask_key not in self._reset_info():
            self._mask_methods = self._find_mask_methods()
        self.view = self._reset_view()
        self.started = range(self.num_envs)
        self.ended = ()

    def step(self, actions: np.ndarray) -> Outcome:
        """Steps every row, given actions in the network's format."""
        raise NotImplementedError

    def restart(self) -> None:
        """Resets the rows in `ended`, unless they reset automatically."""
        raise NotImplementedError

    def score(self, row: int) -> float | None:
        """Returns the return that a row reported itself at the last step, if any."""
        raise NotImplementedError

    def close(self) -> None:
        self.opened.close()

    # A subclass defines the first three of these.

    def _reset(self, seed: int) -> None:
        """Resets every row, and keeps what that returned for the next two methods."""
        raise NotImplementedError

    def _reset_info(self) -> dict[str, Any]:
        """Returns an `info` of the last reset, whose keys show whether there is a mask."""
        raise NotImplementedError

    def _reset_view(self) -> View:
        """Returns the checked observations and masks of the last reset."""
        raise NotImplementedError

    def _unwrapped(self) -> list[Any]:
        """Returns the environments inside any wrappers."""
        return [getattr(env, "unwrapped", env) for env in self.envs]

    def _find_mask_methods(self) -> list[MaskMethod]:
        """Returns the functions that give the masks, for an environment whose `info` has none."""
        return []

    # Helpers for subclasses.

    def _require_playable(self, view: View, excused: Sequence[int]) -> None:
        """Refuses a mask with no legal action, except in the rows `excused`."""
        if self.spaces.mask_key is not None and not self.allows_dead_ends:
            require_legal(view[-1], self.spaces.actions, excused)

    def _needing_no_mask(self, ended: Sequence[int], terminated: Flags) -> Sequence[int]:
        """Returns the rows whose last step may lack a mask, or a legal action."""
        if ended and self.needs_truncated_masks:
            return [row for row in ended if terminated[row]]
        return ended

    def _fault(self, error: Exception, method: str) -> Fault:
        """Returns the error of a check, with the environment's method that gave the value."""
        origin = f"`{method}`"
        if self._mask_methods:
            origin += " or `action_masks`"
        message = f"{error} That came from {origin} of {self.name}."
        if isinstance(error, FloatingPointError):
            return NotFiniteError(message)
        return BadValueError(message)

    def _require_no_late_mask(self, infos: Sequence[Mapping[str, Any] | None]) -> None:
        for info in infos:
            if info and MASK in info:
                raise ValueError(
                    f"`info[{MASK!r}]` comes with a step, though `reset` gave none. Give the mask "
                    "at `reset` too, or pass `mask_key=None` to the agent to ignore it."
                )

    def _missing_mask(self) -> ValueError:
        return ValueError(
            f"`info[{self.spaces.mask_key!r}]` is missing at a step, though `reset` gave it. Give "
            "the mask at every step, the last of a truncated episode too, or pass `mask_key=None` "
            "to the agent."
        )

    def _replace_ended(self, view: View, replacements: View) -> View:
        """Returns a copy of `view` in which the rows that ended are `replacements`."""
        if len(self.ended) == self.num_envs:
            return replacements
        merged = [array.copy() for array in view]
        for array, values in zip(merged, replacements, strict=True):
            array[self.ended] = values
        return merged


def method_of(env: Any, name: str) -> Callable[..., Any] | None:
    while not hasattr(env, name) and isinstance(env, gym.Wrapper):
        env = env.env
    method = getattr(env, name, None)
    return method if callable(method) else None


def reported_return(info: object) -> float | None:
    """Returns an episode's return from before any wrapper changed the rewards, if `info` has it."""
    if not isinstance(info, Mapping):
        return None
    value = None
    if SCORE in info:
        value = info[SCORE]
    elif isinstance(info.get("episode"), Mapping):  # `RecordEpisodeStatistics` writes this.
        value = info["episode"].get("r")
    if value is None:
        return None
    return float(np.asarray(value).item())
