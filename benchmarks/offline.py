"""Learns from logs, beside cloning them and learning online; and times a large data set.

    python benchmarks/offline.py CartPole-v1 Stock Pendulum-v1 --seeds 100-102
    python benchmarks/offline.py size

For each seed an agent first learns online. It then writes two logs of 50,000 steps: in "mixed" half
of its actions are random, and in "expert" none is. Every figure is the task's, as in learning.py.
"""

import argparse
import itertools
import time
import tracemalloc

import gymnasium as gym
import numpy as np
from learning import seed_range
from learning_runs import EVALUATION_SEED, figures, make_env

import keras_noisy as kn

ROWS, UPDATES, EPISODES = 50_000, 12_000, 100
LOGS = {"mixed": 0.5, "expert": 0.0}


def write_log(agent, env: gym.Env, share: float, seed: int) -> tuple[kn.Dataset, float]:
    """Returns the steps, and the mean return of their episodes."""
    env, rng, rows = gym.wrappers.RecordEpisodeStatistics(env), np.random.default_rng(seed), []
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(ROWS):
        action = env.action_space.sample() if rng.random() < share else agent.act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    return kn.Dataset(env.observation_space, env.action_space, **columns), np.mean(env.return_queue)


def compare(task: str, seed: int) -> None:
    def score(agent) -> str:
        results = agent.evaluate(make_env(task), EPISODES, seed=EVALUATION_SEED, verbose=0)
        return f"{figures(task, results['episode_return'])['return']:.4g}"

    is_box = isinstance(make_env(task).action_space, gym.spaces.Box)
    kind = kn.agents.TD3 if is_box else kn.agents.DQN
    online = kind(seed=seed)
    online.fit(make_env(task), 20_000 if is_box else 50_000, verbose=0)
    best = score(online)
    for name, share in LOGS.items():
        data, logged = write_log(online, make_env(task), share, seed)
        clone, offline = kn.agents.Imitation(seed=seed), kind(seed=seed)
        clone.fit(dataset=data, epochs=UPDATES // clone.batches_per_epoch, verbose=0)
        offline.fit_offline(data, UPDATES, verbose=0)
        cells = task, seed, name, f"{figures(task, logged)['return']:.4g}", score(clone)
        print("|", " | ".join(map(str, (*cells, score(offline), best))), "|", flush=True)


def size(rows: int = 10_000_000) -> None:
    rng, space = np.random.default_rng(0), gym.spaces.Box(-np.inf, np.inf, (8,))
    seen = rng.random((rows + 1, 8), np.float32)
    columns = {"observations": seen[:-1], "next_observations": seen[1:]}
    columns |= {"actions": rng.integers(4, size=rows), "rewards": rng.random(rows)}
    columns["terminations"] = rng.random(rows) < 0.01
    tracemalloc.start()
    started = time.perf_counter()
    data = kn.Dataset(space, gym.spaces.Discrete(4), **columns)
    seconds, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
    own = sum(getattr(data, name).nbytes for name in (*columns, "truncations"))
    print(
        f"- A `kn.Dataset` of {len(data):,} rows and {own / 1e6:.0f} MB takes {seconds:.1f} s, "
        f"and {peak / own:.2f} times that memory."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", help="those of learning.py, or `size`")
    parser.add_argument("--seeds", default="100-102", help="FIRST[-LAST]")
    options = parser.parse_args()
    if tasks := [task for task in options.tasks if task != "size"]:
        print("| Task | Seed | Log | Its own figure | Cloning | `fit_offline` | Online |")
        print("|---|---|---|---|---|---|---|")
    for task, seed in itertools.product(tasks, seed_range(options.seeds)):
        compare(task, seed)
    if "size" in options.tasks:
        size()
