"""Makes a `kn.Problem` of two PDDL files."""

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.imitation import Problem, identify_by
from keras_noisy.planning._env import PlanningEnv
from keras_noisy.planning._limits import DEFAULT_MAX_ACTIONS
from keras_noisy.planning._reading import blaming, read_domain, read_instance
from keras_noisy.planning._task import Task
from keras_noisy.planning._teacher import Teacher

# The ASNets papers' limit on an episode.
_LEAST_STEPS = 300
# The papers' cost of a dead end, where each action costs 1.
_DEAD_END_STEPS = 500


def load(
    domain: PathLike,
    problem: PathLike | None = None,
    *,
    name: str | None = None,
    heuristics: bool = False,
    max_episode_steps: int | None = None,
    dead_end_cost: float | None = None,
    teacher_seconds: float = 30.0,
    max_actions: int = DEFAULT_MAX_ACTIONS,
) -> Problem:
    """Reads a deterministic or probabilistic PDDL problem, and gives it a teacher.

    The teacher is exact up to 50,000 states and 500,000 transitions, and a heuristic search
    beyond. It plans only when it is asked, so a problem that is too large for it can still be
    loaded and evaluated. It needs the `planning` extra.

    Args:
        domain: The domain's file.
        problem: The problem's file. `None` is the domain's, which then holds both.
        name: Picks one of several problems in the file, and names it in logs and data sets. `None`
            is the name in the problem's `define`.
        heuristics: Whether the observation has each action's landmark flags and execution count,
            for an `ASNet` with `heuristics=True`.
        max_episode_steps: `None` is 300, or the number of ground actions if that is more.
        dead_end_cost: The cost of not reaching the goal. `None` is the `:goal-reward` of a problem
            whose actions lose reward. Otherwise it is 500, or more if a plan that fits in an
            episode could cost that much.
        teacher_seconds: How long the teacher may plan for one state, before skipping the state.
        max_actions: A problem with more reachable ground actions is refused. A value above the
            default raises the other limits on a problem's size in proportion.

    Returns:
        A problem whose `env` has `action_names` and `proposition_names`.

    Raises:
        ValueError: If a file is not valid, uses an unsupported feature, or is too large, or if
            no actions can lead to the goal.
    """
    limit = checks.optional_integer("max_episode_steps", max_episode_steps)
    heuristics = checks.flag("heuristics", heuristics)
    dead_end_cost = checks.optional_positive("dead_end_cost", dead_end_cost)
    teacher_seconds = checks.positive("teacher_seconds", teacher_seconds)
    max_actions = checks.integer("max_actions", max_actions)
    path = domain if problem is None else problem
    lifted = read_domain(domain, max_actions)
    instance = read_instance(path, lifted, max_actions, name)
    with blaming(path):
        task = Task(lifted, instance, max_actions)
        task.require_reachable_goal()
        limit = limit or max(_LEAST_STEPS, len(task.actions))
        dead_end_cost = dead_end_cost or _default_dead_end_cost(task, limit)
        env = PlanningEnv(task, dead_end_cost, limit, heuristics)
    shown = instance.name if name is None else name
    teacher = Teacher(env, shown, dead_end_cost, teacher_seconds)
    loaded = Problem(env, teacher, name=shown, max_episode_steps=limit, dead_end_cost=dead_end_cost)
    if name is None:  # Generators often write the same name into every file.
        facts = (sorted(instance.initial), sorted(instance.values.items()), instance.goal)
        costs = (instance.metric, dead_end_cost)
        identify_by(loaded, repr((lifted.schemas, task.actions, facts, costs, heuristics)))
    return loaded


def _default_dead_end_cost(task: Task, max_episode_steps: int) -> float:
    if task.goal_reward:  # Missing the goal loses just that.
        return task.goal_reward
    return max(_DEAD_END_STEPS * task.cost_unit, (max_episode_steps + 1) * task.highest_cost)
