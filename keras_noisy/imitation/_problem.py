"""An environment together with its teacher."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from keras_noisy._common import checks
from keras_noisy.imitation._costs import HIGHEST_COST
from keras_noisy.imitation._fingerprint import fingerprint
from keras_noisy.imitation._ownership import free_name
from keras_noisy.imitation._teachers import is_agent


class Problem:
    """An environment, and a teacher for it.

    Args:
        env: A Gymnasium id, an `Env`, or a function that makes one.
        teacher: A trained agent, or `teacher(observation, info)`. That returns one action, `None`
            for no answer, or for a `Discrete` space a cost for each action (lower is better). It is
            called while the environment is in that state.
            With `teacher=None`, rollouts only measure success.
        name: For logs and data sets. A later `fit` goes on with the data of the same name. With
            `None` it does so only for the same problem, and the logs show the environment's id, or
            else `problem`. A repeated name gets a number, in the order of the problems.
        max_episode_steps: Truncates an episode, as part of the task. `None` leaves that to the
            environment.
        dead_end_cost: If given, costs are capped at it, and an action that reaches it is never
            imitated. An infinite cost is always a dead end.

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
        dead_end_cost: float | None = None,
    ) -> None:
        is_model = hasattr(teacher, "trainable_weights") and not is_agent(teacher)
        if is_model or not (teacher is None or callable(teacher)):
            raise TypeError(
                "`teacher` must be a function of (observation, info), a trained agent or None. "
                f"Received: {teacher!r:.200}"
            )
        self._fingerprint: str | None = None
        if name is None:
            self._fingerprint = fingerprint((env, teacher, dead_end_cost))
            name = _default_name(env)
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise ValueError(f"`name` must be one line of text. Received: name={name!r}")
        self.env = env
        self.teacher = teacher
        self.name = name
        self.max_episode_steps = checks.optional_integer("max_episode_steps", max_episode_steps)
        if dead_end_cost is not None:
            dead_end_cost = checks.positive("dead_end_cost", dead_end_cost, HIGHEST_COST)
        self.dead_end_cost = dead_end_cost

    def __repr__(self) -> str:
        return f"Problem({self.name!r})"


def _default_name(env: object) -> str:
    if isinstance(env, str):
        return env
    spec = getattr(env, "spec", None)
    return getattr(spec, "id", "problem")


def is_named(problem: Problem) -> bool:
    """Whether the user gave a problem its name."""
    return problem._fingerprint is None


def owner_of(name: str, problem: Problem) -> str:
    """Returns what marks examples as those of `problem`, which has that name in this `fit`."""
    return problem._fingerprint or f"name:{name}"


def identify_by(problem: Problem, contents: object) -> None:
    """Makes a problem with a default name known by `contents`, as one without a name is."""
    problem._fingerprint = fingerprint(contents)


def by_name(problems: Problem | Iterable[Problem] | None) -> dict[str, Problem]:
    """Returns one or several problems as a dict, with a unique name for each."""
    if problems is None:
        return {}
    if isinstance(problems, Iterable) and not isinstance(problems, str):
        listed = list(problems)
    else:
        listed = [problems]
    for problem in listed:
        if not isinstance(problem, Problem):
            raise TypeError(
                "`problems` must be a `kn.Problem(env, teacher)` or a list of them. Pass a log "
                f"as `dataset=`. Received: {problem!r:.200}"
            )
    given = {problem.name for problem in listed}
    named: dict[str, Problem] = {}
    for problem in listed:
        name = problem.name
        if name in named:
            name = free_name(name, {*given, *named})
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
