"""Runs a trained policy on a problem, and returns its actions as a plan."""

from keras_noisy._common import checks
from keras_noisy.agents import Agent
from keras_noisy.imitation import Problem
from keras_noisy.planning._env import PlanningEnv


def plan(agent: Agent, problem: Problem, *, seed: int | None = 0) -> str:
    """Returns the greedy policy's plan, with one action such as `(move a b)` per line.

    Args:
        agent: A trained agent.
        problem: From `kn.planning.load`.
        seed: Draws the outcomes of a probabilistic problem, whose plan is then that of one run.

    Raises:
        RuntimeError: If the policy does not reach the goal. The message has its last actions.
    """
    env = getattr(problem, "env", None)
    if not (isinstance(agent, Agent) and isinstance(env, PlanningEnv)):
        raise TypeError(
            "`plan` takes a trained agent and a problem from `kn.planning.load`. "
            f"Received: {agent!r:.100} and {problem!r:.100}"
        )
    if agent.built:  # Raises a clear error if the problem does not suit the network.
        agent.build_for(env)
    observation, _ = env.reset(seed=checks.optional_integer("seed", seed, 0))
    lines = []
    is_solved = env.task.is_goal(env.task.initial)
    terminated = is_solved or not env.task.legal(env.task.initial)
    truncated = False
    agent.reset_state()
    while not (terminated or truncated):
        action = agent.act(observation)
        lines.append(env.action_names[action])
        observation, _, terminated, truncated, info = env.step(action)
        is_solved = info["is_success"]
    if not is_solved:
        reason = "met a dead end" if terminated else "reached `max_episode_steps`"
        raise RuntimeError(
            f"The policy did not solve '{problem.name}': it {reason} after {len(lines)} actions. "
            f"The last were {' '.join(lines[-5:])}."
        )
    return "".join(f"{line}\n" for line in lines)
