"""An environment together with its teacher, and what a teacher sees of it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from keras_noisy._common import checks
from keras_noisy.envs import ListStepper, open_stepper, read_outcomes, reported_return


class Problem:
    """An environment, and a teacher for it.

    Args:
        env: A Gymnasium id, an `Env`, or a function that makes one.
        teacher: A trained agent, or `teacher(observation, info)`. That returns one action, `None`
            for no answer, or for a `Discrete` space a cost for each action (lower is better). It is
            called while the environment is in that state.
            With `teacher=None`, rollouts only measure success.
        name: For logs and data sets. `None` is the environment's id, or else `problem`. A
            repeated name gets a number, in the order of the problems.
        max_episode_steps: Truncates a rollout. `None` is the environment's registered limit,
            or else 1,000.
        dead_end_cost: Costs are capped at it, and an action that reaches it is never imitated.

    Examples:
        >>> problem = kn.Problem("CartPole-v1", lambda state, info: int(state[2] + state[3] > 0))
        >>> problem.name
        'CartPole-v1'
    """

    def __init__(
        self,
        env: Any,
        teacher: Any,
        *,
        name: str | None = None,
        max_episode_steps: int | None = None,
        dead_end_cost: float = 500.0,  # The ASNets papers' value.
    ) -> None:
        is_model = hasattr(teacher, "trainable_weights") and not is_agent(teacher)
        if is_model or not (teacher is None or callable(teacher)):
            raise TypeError(
                "`teacher` must be a function of (observation, info), a trained agent or None. "
                f"Received: {teacher!r:.200}"
            )
        if name is None:
            spec = getattr(env, "spec", None)
            name = env if isinstance(env, str) else getattr(spec, "id", "problem")
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise ValueError(f"`name` must be one line of text. Received: name={name!r}")
        self.env, self.teacher, self.name = env, teacher, name
        self.max_episode_steps = checks.optional_integer("max_episode_steps", max_episode_steps)
        self.dead_end_cost = checks.positive("dead_end_cost", dead_end_cost, 1e30)

    def __repr__(self) -> str:
        return f"Problem({self.name!r})"


def is_agent(teacher: Any) -> bool:
    """Whether a teacher is a trained agent, which is asked through `act`."""
    return hasattr(teacher, "trainable_weights") and hasattr(teacher, "act")


def by_name(problems: Any) -> dict[str, Problem]:
    """Returns one or several problems as a dict, with a unique name for each."""
    several = hasattr(problems, "__iter__") and not isinstance(problems, str)
    listed = list(problems) if several else [] if problems is None else [problems]
    for problem in listed:
        if not isinstance(problem, Problem):
            raise TypeError(
                "`problems` must be a `kn.Problem(env, teacher)` or a list of them. Pass a log "
                f"as `dataset=`. Received: {problem!r:.200}"
            )
    given, named = {problem.name for problem in listed}, {}
    for problem in listed:
        name, number = problem.name, 1
        while name in named or (number > 1 and name in given):
            number += 1
            name = f"{problem.name}_{number}"
        named[name] = problem
    return named


@contextlib.contextmanager
def noting(name: str) -> Iterator[None]:
    """Adds the problem's name to the traceback of any error in the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in the problem {name!r}.")
        raise


class Monitor(gym.Wrapper):
    """Keeps the latest observation and `info`, and truncates an episode at `limit` steps.

    Attributes:
        successes: How many episodes have succeeded. NaN if any episode's outcome is unknown.
        cuts: How many episodes this wrapper has truncated.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.limit: int | None = None
        self.latest: tuple[Any, dict[str, Any]]
        self.successes: float = 0
        self.cuts = 0
        self._threshold = getattr(env.spec, "reward_threshold", None)

    def reset(self, **options: Any) -> Any:
        self._steps, self._return, self._last_reward = 0, 0.0, 0.0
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
        self._steps, self._return = self._steps + 1, self._return + float(reward)
        is_cut = self._steps == self.limit and not (terminated or truncated)
        self.cuts, truncated = self.cuts + is_cut, truncated or is_cut
        if terminated or truncated:
            self.successes += self._success(reward, terminated, is_cut, info)
        self.latest, self._last_reward = (observation, info), reward
        return observation, reward, terminated, truncated, info

    def _success(self, reward: Any, terminated: bool, is_cut: bool, info: dict[str, Any]) -> float:
        if "is_success" in info:
            return bool(info["is_success"])
        # The threshold is for the mean return, so an episode that terminates with a positive reward
        # above the previous step's also counts as a success.
        if terminated and reward > max(0, self._last_reward):
            return 1
        if self._threshold is None:  # The episode may have ended in success or in failure.
            return 0 if is_cut else math.nan
        reported = reported_return(info)
        return bool((self._return if reported is None else reported) >= self._threshold)


@contextlib.contextmanager
def monitored(env: Any) -> Iterator[tuple[ListStepper, Monitor]]:
    """Opens one environment, and closes it if it was made here."""
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            "A problem takes one environment, since its teacher sees one state at a time. Pass an "
            f"id, an Env or a function, and `workers` to collect in parallel. Received: {env}"
        )
    with contextlib.closing(open_stepper(env)) as opened:
        monitor = Monitor(opened.envs[0])
        stepper = ListStepper([monitor], owned=False)
        stepper.allows_dead_ends = True
        yield stepper, monitor
