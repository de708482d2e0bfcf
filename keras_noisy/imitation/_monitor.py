"""Watches a problem's episodes: what its teacher sees, and whether they succeed."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from keras_noisy.envs import read_outcomes, reported_return

_SUCCESS = "is_success"


class _Ending(NamedTuple):
    """`succeeded` is `None` where the episode's last step does not say."""

    succeeded: bool | None
    terminated: bool


class Monitor(gym.Wrapper):
    """Truncates an episode after `limit` steps, and records how each episode ends.

    Attributes:
        latest: The latest observation and `info`.
        has_limit: Whether episodes are known to end, by `limit` or by a `TimeLimit`.
    """

    def __init__(self, env: gym.Env, limit: int | None) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                "A problem takes one environment of one seat, since its teacher sees one state at "
                "a time. Pass a Gymnasium id, Env or function, and `workers` to collect in "
                "parallel. "
                f"Received: {env}"
            )
        super().__init__(env)
        self.latest: tuple[Any, dict[str, Any]]
        self.has_limit = limit is not None or _has_time_limit(env)
        self._limit = limit
        self._threshold = getattr(env.spec, "reward_threshold", None)
        self.forget_episodes()

    def forget_episodes(self) -> None:
        self._endings: list[_Ending] = []
        self._reports_success = False
        self._is_open = False

    def success_rate(self) -> float:
        """Returns the share of the episodes that succeeded, or NaN if that of any is unknown."""
        self._end_open_episode()
        successes = 0
        for succeeded, terminated in self._endings:
            # An environment that reports success has not done so by the time of this truncation.
            if succeeded is None and (terminated or not self._reports_success):
                return math.nan
            successes += bool(succeeded)
        return successes / len(self._endings)

    def reset(self, **options: Any) -> Any:
        self._end_open_episode()
        self._steps = 0
        self._return = 0.0
        self.latest = self.env.reset(**options)
        return self.latest

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
            [reward], [terminated], [truncated] = read_outcomes(
                (reward,), (terminated,), (truncated,)
            )
        except (TypeError, ValueError, FloatingPointError):  # The stepper reports the error.
            return result
        self._steps += 1
        self._return += float(reward)
        self._reports_success |= _reported_success(info) is not None
        if self._steps == self._limit and not terminated:
            truncated = True
        self._is_open = not (terminated or truncated)
        if not self._is_open:
            self._endings.append(_Ending(self._succeeded(info), bool(terminated)))
        self.latest = observation, info
        return observation, reward, terminated, truncated, info

    def _succeeded(self, info: dict[str, Any]) -> bool | None:
        reported = _reported_success(info)
        if reported is not None or self._threshold is None:
            return reported
        total = reported_return(info)
        if total is None:
            total = self._return
        return bool(total >= self._threshold)

    def _end_open_episode(self) -> None:
        """An episode is left open where no action is legal. It failed, unless `info` says not."""
        if self._is_open:
            self._is_open = False
            _, info = self.latest
            self._endings.append(_Ending(bool(_reported_success(info)), terminated=True))


def _reported_success(info: object) -> bool | None:
    if not isinstance(info, Mapping) or info.get(_SUCCESS) is None:
        return None
    return bool(info[_SUCCESS])


def _has_time_limit(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return True
        env = env.env
    return False
