"""Shows what a stepper hides: the raw observation, its `info`, and whether an episode succeeded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from keras_noisy.envs._opening import open_stepper
from keras_noisy.envs._stepper import ListStepper


class Watched(gym.Wrapper):
    """Keeps the latest observation and `info`, and cuts an episode at `limit` steps.

    Attributes:
        successes: How many episodes have succeeded.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.limit: int | None = None
        self.latest: tuple[Any, dict[str, Any]]
        self.successes = 0
        self._threshold = getattr(env.spec, "reward_threshold", None)

    def reset(self, **options: Any) -> Any:
        self._steps, self._return, self._last_reward = 0, 0.0, 0.0
        self.latest = self.env.reset(**options)
        return self.latest

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if len(result) != 5:  # The stepper explains.
            return result
        observation, reward, terminated, truncated, info = result
        self._steps, self._return = self._steps + 1, self._return + reward
        truncated = truncated or self._steps == self.limit
        if terminated or truncated:
            self.successes += bool(self._succeeded(reward, terminated, info))
        self.latest, self._last_reward = (observation, info), reward
        return observation, reward, terminated, truncated, info

    def _succeeded(self, reward: Any, terminated: bool, info: dict[str, Any]) -> Any:
        if "is_success" in info or self._threshold is None:
            return info.get("is_success", terminated)
        # A threshold is meant for the mean return, so an episode that ends on a prize counts too.
        prize = terminated and reward > max(0, self._last_reward)
        return prize or self._return >= self._threshold


@contextlib.contextmanager
def watching(env: Any) -> Iterator[tuple[ListStepper, Watched]]:
    """Opens one environment, and closes it if it was made here."""
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            "A problem takes one environment, since its teacher sees one state at a time. Pass an "
            f"id, an Env or a function, and `workers` to collect in parallel. Received: {env}"
        )
    with contextlib.closing(open_stepper(env)) as opened:
        watched = Watched(opened._envs[0])
        yield ListStepper([watched], owned=False), watched
