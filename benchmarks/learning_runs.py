"""The agents and tasks of learning.py, and one run of an agent on a task."""

import ast
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from tasks import DelayedCue, LinearQuadratic


class Run(NamedTuple):
    agent: str
    settings: str
    task: str
    steps: int
    seed: int


class Task(NamedTuple):
    steps: int
    goal: float
    episodes: int = 100
    #: Whether a run ends once its greedy policy reaches the goal, since the rest would be long.
    stops: bool = False


TASKS = {
    "CartPole-v1": Task(50_000, 475),
    "Acrobot-v1": Task(100_000, -100),
    "LunarLander-v3": Task(300_000, 200),
    "Taxi-v4": Task(100_000, 7),
    "FrozenLake-v1": Task(50_000, 0.7),
    "MountainCar-v0": Task(120_000, -110),
    "Pendulum-v1": Task(30_000, -200),
    "InvertedPendulum-v5": Task(100_000, 950),
    "DelayedCue": Task(20_000, 0.95),
    # Its figure is the optimal cost over the agent's, so 1 / 1.05 is within 5%.
    "LinearQuadratic": Task(30_000, 0.9524),
    "DeepSea-10": Task(25_000, 0.98, 1),
    "DeepSea-14": Task(35_000, 0.98, 1),
    "DeepSea-20": Task(100_000, 0.98, 1),
    "DeepSea-30": Task(200_000, 0.98, 1, stops=True),
    "DeepSea-50": Task(300_000, 0.98, 1, stops=True),
}

# Each takes the keras_noisy module and the constructor's arguments. None marks a peer.
AGENTS: dict[str, Callable[..., Any] | None] = {
    "dqn": lambda kn, **settings: kn.agents.DQN(**settings),
    "rainbow": lambda kn, **settings: kn.agents.Rainbow(**settings),
    "naf": lambda kn, **settings: kn.agents.NAF(**settings),
    "ppo": lambda kn, **settings: kn.agents.PPO(**settings),
    "actor-critic": lambda kn, **settings: kn.agents.ActorCritic(**settings),
    "posterior-dqn": lambda kn, **settings: kn.agents.PosteriorDQN(**settings),
    "epsilon-greedy": lambda kn, **settings: kn.agents.DQN(noisy=False, **settings),
    "noisy-net": lambda kn, **settings: kn.agents.DQN(
        exploration=kn.exploration.LayerNoise(), **settings
    ),
    "parameter-noise": lambda kn, **settings: kn.agents.DQN(
        noisy=False, exploration=kn.exploration.ParameterNoise(), **settings
    ),
    "sb3-dqn": None,
}

EVALUATION_SEED = 10_000


def make_env(run: Run) -> gym.Env:
    if run.task.startswith("DeepSea-"):
        import keras_noisy as kn

        return kn.envs.DeepSea(int(run.task.removeprefix("DeepSea-")), mapping_seed=run.seed)
    own = {"DelayedCue": DelayedCue, "LinearQuadratic": LinearQuadratic}
    return own[run.task]() if run.task in own else gym.make(run.task)


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def train_peer(run: Run) -> dict[str, Any]:
    import stable_baselines3 as sb3

    model = sb3.DQN("MlpPolicy", make_env(run), seed=run.seed, device="cpu")
    _, seconds = timed(lambda: model.learn(run.steps))
    env = gym.wrappers.RecordEpisodeStatistics(make_env(run))
    for episode in range(TASKS[run.task].episodes):
        observation, _ = env.reset(seed=EVALUATION_SEED + episode)
        ended = False
        while not ended:
            action = model.predict(observation, deterministic=True)[0].item()
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
    return {"return": float(np.mean(env.return_queue)), **seconds}


def train(run: Run) -> dict[str, Any]:
    """Returns the final policy's mean return, the training time and the learning curves."""
    make_agent = AGENTS[run.agent]
    if make_agent is None:
        return train_peer(run)
    import keras_noisy as kn

    pairs = (pair.split("=") for pair in run.settings.split())
    agent = make_agent(kn, seed=run.seed, **{key: ast.literal_eval(text) for key, text in pairs})
    options: dict[str, Any] = {"verbose": 0}
    if TASKS[run.task].stops:
        stop = kn.callbacks.StopOnReturn(TASKS[run.task].goal)
        options |= {"validation_env": make_env(run), "validation_episodes": 1, "callbacks": [stop]}
    history, seconds = timed(lambda: agent.fit(lambda: make_env(run), run.steps, **options))
    episodes = TASKS[run.task].episodes
    result = agent.evaluate(make_env(run), episodes, seed=EVALUATION_SEED, verbose=0)
    score = result["episode_return"]
    if run.task == "LinearQuadratic":
        score = LinearQuadratic().riccati_return(episodes, EVALUATION_SEED) / score
    return {"return": score, **seconds, "history": history.history}
