"""The agents and tasks of learning.py, and one run of an agent on a task."""

import ast
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from natural_tasks import NATURAL_TASKS, reference_returns
from rare_tasks import RARE_TASKS
from tasks import (
    VARIANTS,
    DelayedCue,
    LinearQuadratic,
    SparseMaze,
    SparseSwingUp,
    Units,
    blind_cart_pole,
    in_units,
)
from zoo import DQN_RECIPES


class Run(NamedTuple):
    agent: str
    settings: str
    task: str
    steps: int
    seed: int


class Task(NamedTuple):
    #: `None` leaves the steps to `BUDGETS`.
    steps: int | None
    goal: float
    episodes: int = 100
    #: Whether a run ends once its greedy policy reaches the goal, since the rest would be long.
    stops: bool = False
    #: The half of the suite that it is in, if any. No default is chosen on a held-out task.
    half: str = ""


TUNING, HELD_OUT = "tuning", "held-out"

TASKS = {
    "CartPole-v1": Task(30_000, 475, half=TUNING),
    "Acrobot-v1": Task(100_000, -100, half=TUNING),
    "Pendulum-v1": Task(30_000, -200, half=TUNING),
    # Its figure is the optimal cost over the agent's, so 1 / 1.05 is within 5%.
    "LinearQuadratic": Task(30_000, 0.9524, half=TUNING),
    "LunarLander-v3": Task(300_000, 200, half=HELD_OUT),
    "Taxi-v4": Task(100_000, 7, half=HELD_OUT),
    # The best policy returns 0.74, which fewer episodes could not tell from the goal.
    "FrozenLake-v1": Task(50_000, 0.7, 1000, half=TUNING),
    "MountainCar-v0": Task(120_000, -110, half=TUNING),
    "InvertedPendulum-v5": Task(100_000, 950, half=HELD_OUT),
    # Their figure is (agent - random) / (rule - random), of returns on the same episodes.
    "Stock": Task(None, 0.95, half=TUNING),
    "StockBox": Task(None, 0.95, half=TUNING),
    "Queue": Task(None, 0.95, half=TUNING),
    "Thermostat": Task(None, 0.95, half=TUNING),
    "Battery": Task(None, 0.95, half=TUNING),
    "Scheduling": Task(None, 0.95, half=HELD_OUT),
    "SparseSwingUp": Task(60_000, 100, 20, half=TUNING),
    "SparseMaze": Task(60_000, 1, 1, half=TUNING),
    "Chain": Task(40_000, 10, 1, half=TUNING),
    "Corridor": Task(60_000, 0.9, 20, half=TUNING),
    "NoisyDeepSea": Task(40_000, 0.8, half=HELD_OUT),
    "DoorKey-5x5": Task(40_000, 0.9, 30, half=TUNING),
    "DoorKey-8x8": Task(300_000, 0.9, 30),
    "Empty-16x16": Task(40_000, 0.9, 1, half=HELD_OUT),
    "LavaGapS7": Task(60_000, 0.9, 30, half=HELD_OUT),
    "DistShift1": Task(40_000, 0.9, 1, half=HELD_OUT),
    "FrozenLake8x8-v1": Task(100_000, 0.8, 300, half=HELD_OUT),
    "MountainCarContinuous-v0": Task(50_000, 90),
    "LunarLanderContinuous-v3": Task(150_000, 200, 30),
    "Hopper-v5": Task(100_000, 1500, 10),
    "HalfCheetah-v5": Task(100_000, 5500, 10),
    "Walker2d-v5": Task(100_000, 1000, 10),
    "DelayedCue": Task(20_000, 0.95),
    "BlindCartPole": Task(300_000, 450, 30),
    "DeepSea-10": Task(25_000, 0.98, 1),
    "DeepSea-14": Task(35_000, 0.98, 1),
    "DeepSea-20": Task(60_000, 0.98, 1),
    "DeepSea-30": Task(200_000, 0.98, 1, stops=True),
    "DeepSea-40": Task(200_000, 0.98, 1),
    "DeepSea-50": Task(250_000, 0.98, 1, stops=True),
    "DeepSea-100": Task(1_000_000, 0.98, 1, stops=True),
}


def dqn_without(part: str, kn: Any, **settings: Any) -> Any:
    """The default DQN with one part of its exploration taken out."""
    noise, lasting, novelty = kn.agents.DQN().default_exploration()
    single = kn.exploration.EpsilonGreedy(lasting.get_config()["epsilon"])
    others = {
        "noise": [lasting, novelty],
        "lasting": [noise, single, novelty],
        "novelty": [noise, lasting],
    }
    return kn.agents.DQN(exploration=others[part], **settings)


# Each takes the keras_noisy module and the constructor's arguments. None marks a peer.
AGENTS: dict[str, Callable[..., Any] | None] = {
    "dqn": lambda kn, **settings: kn.agents.DQN(**settings),
    "rainbow": lambda kn, **settings: kn.agents.Rainbow(**settings),
    "naf": lambda kn, **settings: kn.agents.NAF(**settings),
    "ppo": lambda kn, **settings: kn.agents.PPO(**settings),
    "recurrent-ppo": lambda kn, **settings: kn.agents.PPO(sequence_length=16, **settings),
    "recurrent-dqn": lambda kn, **settings: kn.agents.DQN(
        sequence_length=12, batch_size=16, **settings
    ),
    "sac": lambda kn, **settings: kn.agents.SAC(**settings),
    "td3": lambda kn, **settings: kn.agents.TD3(**settings),
    "actor-critic": lambda kn, **settings: kn.agents.ActorCritic(**settings),
    "posterior-dqn": lambda kn, **settings: kn.agents.PosteriorDQN(**settings),
    "epsilon-greedy": lambda kn, **settings: kn.agents.DQN(
        exploration=kn.exploration.EpsilonGreedy([(0, 1.0), (10_000, 0.03)]), **settings
    ),
    "no-noise": partial(dqn_without, "noise"),
    "no-lasting": partial(dqn_without, "lasting"),
    "no-novelty": partial(dqn_without, "novelty"),
    "noisy-net": lambda kn, **settings: kn.agents.DQN(
        exploration=kn.exploration.LayerNoise(), **settings
    ),
    "parameter-noise": lambda kn, **settings: kn.agents.DQN(
        noisy=False, exploration=kn.exploration.ParameterNoise(), **settings
    ),
    "sb3-dqn": None,
}

#: The default agents, and the action spaces that each takes.
DEFAULT_AGENTS: dict[str, type[gym.Space]] = {
    "dqn": gym.spaces.Discrete,
    "rainbow": gym.spaces.Discrete,
    "posterior-dqn": gym.spaces.Discrete,
    "naf": gym.spaces.Box,
    "sac": gym.spaces.Box,
    "td3": gym.spaces.Box,
    "ppo": gym.Space,
    "actor-critic": gym.Space,
}
#: An agent that learns from each step once needs more of them than one with a replay.
BUDGETS, REPLAY_BUDGET = {"ppo": 200_000, "actor-critic": 400_000}, 60_000

EVALUATION_SEED = 10_000


def split_name(name: str) -> tuple[str, Units]:
    """Takes `TASK` or `TASK@VARIANT`, and returns the plain task's name and the units."""
    task, _, variant = name.partition("@")
    if task not in TASKS or (variant and variant not in VARIANTS):
        raise ValueError(
            f"A task is one of {list(TASKS)}, and may end in @ and one of {list(VARIANTS)}. "
            f"Received: {name!r}"
        )
    return task, VARIANTS.get(variant, Units())


def find_task(name: str) -> Task:
    return TASKS[split_name(name)[0]]


def default_steps(agent: str, task: str) -> int:
    """Returns the task's own steps, or the agent's budget. An on-policy agent gets the larger."""
    steps = find_task(task).steps
    return max(BUDGETS[agent], steps or 0) if agent in BUDGETS else steps or REPLAY_BUDGET


def fitting_agents(task: str) -> list[str]:
    with make_env(task) as env:
        return [name for name, kind in DEFAULT_AGENTS.items() if isinstance(env.action_space, kind)]


def make_env(name: str, seed: int = 0) -> gym.Env:
    task, units = split_name(name)
    if task.startswith("DeepSea-"):
        import keras_noisy as kn

        return in_units(
            kn.envs.DeepSea(int(task.removeprefix("DeepSea-")), mapping_seed=seed), units
        )
    if task in RARE_TASKS:
        return in_units(RARE_TASKS[task](seed), units)
    own = {kind.__name__: kind for kind in (DelayedCue, LinearQuadratic, SparseMaze, SparseSwingUp)}
    own |= NATURAL_TASKS | {"BlindCartPole": blind_cart_pole}
    return in_units(own[task]() if task in own else gym.make(task), units)


def figures(name: str, mean_return: float) -> dict[str, Any]:
    """Gives the task's figure as "return", and the returns behind a ratio, in the plain units."""
    task, units = split_name(name)
    agent, episodes = mean_return / units.reward_factor, TASKS[task].episodes
    if task == "LinearQuadratic":
        return {"return": LinearQuadratic().riccati_return(episodes, EVALUATION_SEED) / agent}
    if task not in NATURAL_TASKS:
        return {"return": agent}
    random, rule = reference_returns(NATURAL_TASKS[task](), episodes, EVALUATION_SEED)
    raw = {"agent": agent, "rule": rule, "random": random}
    return {"return": (agent - random) / (rule - random), "raw": raw}


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def train_peer(run: Run) -> dict[str, Any]:
    import stable_baselines3 as sb3

    if run.task not in DQN_RECIPES:
        raise ValueError(f"The zoo's recipes are for {list(DQN_RECIPES)}. Received: {run.task!r}")
    model = sb3.DQN("MlpPolicy", make_env(run.task), seed=run.seed, **DQN_RECIPES[run.task])
    _, seconds = timed(lambda: model.learn(run.steps))
    env = gym.wrappers.RecordEpisodeStatistics(make_env(run.task, run.seed))
    for episode in range(find_task(run.task).episodes):
        observation, _ = env.reset(seed=EVALUATION_SEED + episode)
        ended = False
        while not ended:
            action = model.predict(observation, deterministic=True)[0].item()
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
    return figures(run.task, float(np.mean(env.return_queue))) | seconds


def train(run: Run) -> dict[str, Any]:
    """Returns the final policy's `figures`, the time and mean return of training."""
    make_agent = AGENTS[run.agent]
    if make_agent is None:
        return train_peer(run)
    import keras_noisy as kn

    pairs = (pair.split("=") for pair in run.settings.split())
    agent = make_agent(kn, seed=run.seed, **{key: ast.literal_eval(text) for key, text in pairs})
    task, new_env = find_task(run.task), partial(make_env, run.task, run.seed)
    options: dict[str, Any] = {"verbose": 0}
    if task.stops:
        stop = kn.callbacks.StopOnReturn(task.goal * split_name(run.task)[1].reward_factor)
        options |= {"validation_env": new_env(), "validation_episodes": 1, "callbacks": [stop]}
    history, seconds = timed(lambda: agent.fit(new_env, run.steps, **options))
    result = agent.evaluate(new_env(), task.episodes, seed=EVALUATION_SEED, verbose=0)
    in_training = {"in_training": float(np.nanmean(history.history["episode_return"]))}
    return figures(run.task, result["episode_return"]) | seconds | in_training
