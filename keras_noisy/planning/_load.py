"""Makes a `kn.Problem` of two PDDL files."""

import warnings

from keras_noisy._common import checks
from keras_noisy.imitation import Problem
from keras_noisy.planning._env import PlanningEnv
from keras_noisy.planning._reading import blaming, read_domain, read_instance
from keras_noisy.planning._syntax import PathLike
from keras_noisy.planning._task import Task
from keras_noisy.planning._teacher import Teacher

# The ASNets papers' limit on an episode.
_LEAST_STEPS = 300
# Problem files have a few words per action. Longer ones are rejected, as even parsing is slow.
_WORDS_PER_ACTION = 15


@checks.also_named(domain="domain_path", problem="problem_path")
def load(
    domain: PathLike,
    problem: PathLike | None = None,
    *,
    name: str | None = None,
    heuristics: bool = False,
    max_episode_steps: int | None = None,
    dead_end_cost: float = 500.0,  # The ASNets papers' value.
    teacher_seconds: float = 30.0,
    max_actions: int = 20_000,  # Grounding succeeds or fails within seconds.
) -> Problem:
    """Reads a deterministic or probabilistic PDDL problem, and gives it a teacher.

    The teacher is exact up to 50,000 states, and a heuristic search beyond. It plans only when it
    is asked, so a problem that is too large for it can still be loaded and evaluated. It needs
    the `planning` extra.

    Args:
        domain: The domain's file.
        problem: The problem's file. `None` is the domain's, which then holds both.
        name: Picks one of several problems in the file, and names it in logs and data sets. `None`
            is the name in the problem's `define`.
        heuristics: Whether the observation has each action's landmark flags and execution count,
            for an `ASNet` with `heuristics=True`.
        max_episode_steps: `None` is 300, or the number of ground actions if that is more.
        dead_end_cost: The cost of not reaching the goal. Keep it above that of any good plan.
        teacher_seconds: How long the teacher may plan for one state, before skipping the state.
        max_actions: A problem with more reachable ground actions is refused.

    Returns:
        A problem whose `env` has `action_names` and `proposition_names`.

    Raises:
        ValueError: If a file is not valid, uses an unsupported feature, or is too large.
    """
    limit = checks.optional_integer("max_episode_steps", max_episode_steps)
    heuristics = checks.flag("heuristics", heuristics)
    dead_end_cost = checks.positive("dead_end_cost", dead_end_cost)
    teacher_seconds = checks.positive("teacher_seconds", teacher_seconds)
    max_actions = checks.integer("max_actions", max_actions)
    path, lifted = domain if problem is None else problem, read_domain(domain)
    instance = read_instance(path, lifted, _WORDS_PER_ACTION * max(max_actions, 1000), name)
    with blaming(path):
        task = Task(lifted, instance, max_actions)
        limit = limit or max(_LEAST_STEPS, len(task.actions))
        env = PlanningEnv(task, dead_end_cost, limit, heuristics)
    name = instance.name if name is None else name
    if task.is_unsolvable():
        message = f"'{name}' is unsolvable: no actions lead to its goal. Check `:init` and `:goal`."
        warnings.warn(message, stacklevel=3)
    teacher = Teacher(env, name, dead_end_cost, teacher_seconds)
    return Problem(env, teacher, name=name, max_episode_steps=limit, dead_end_cost=dead_end_cost)
