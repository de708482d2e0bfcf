"""Compares ways to explore, on tasks with rare rewards and on dense ones.

    python benchmarks/exploration.py
    python benchmarks/exploration.py --seeds 0-4

A run has two scores, each 0 at its task's `poor` return and 1 at its `good` one: that of the final
greedy policy, and the mean over the epochs of training, which also counts how soon it learned and
what exploring cost. The runs are those of learning.py, and share its results file.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from learning import RESULTS, results_of, seed_range
from learning_runs import Run, default_steps
from page import agent_name

import keras_noisy as kn

AGENTS = ("epsilon-greedy", "parameter-noise", "dqn", "posterior-dqn")


class Scale(NamedTuple):
    """About the return of random actions, and about the best that there is."""

    poor: float
    good: float


GROUPS = {
    "Rare rewards": {
        "MountainCar-v0": Scale(-200, -100),
        "DeepSea-14": Scale(0, 0.99),
        "SparseMaze": Scale(0, 1),
    },
    "Dense rewards": {
        "CartPole-v1": Scale(22, 500),
        "Acrobot-v1": Scale(-500, -80),
        "Scheduling": Scale(0, 1),
    },
}


def scores(result: dict, scale: Scale) -> tuple[float, float]:
    """Returns a run's final score, and its mean score in training."""
    training = result["in_training"]
    if raw := result.get("raw"):  # The final figure of such a task is on this scale already.
        training = (training - raw["random"]) / (raw["rule"] - raw["random"])
    return tuple((x - scale.poor) / (scale.good - scale.poor) for x in (result["return"], training))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", default="100-104", help="FIRST[-LAST]")
    parser.add_argument("--processes", type=int, default=2, help="1 trains in this process")
    parser.add_argument("--results", type=Path, default=RESULTS / "learning.jsonl")
    options = parser.parse_args()
    seeds = seed_range(options.seeds)
    columns = {}
    for title, tasks in GROUPS.items():
        runs = [
            Run(agent, "", task, default_steps(agent, task), seed)
            for agent in AGENTS
            for seed in seeds
            for task in tasks
        ]
        results = results_of(runs, options.results, options.processes)
        table = np.reshape(
            [scores(results[run], tasks[run.task]) for run in runs],
            (len(AGENTS), len(seeds), len(tasks), 2),
        )
        for index, what in enumerate(("final policy", "in training")):
            by_agent = dict(zip(AGENTS, table[..., index], strict=True))
            columns[f"{title}, {what}"] = kn.stats.compare(by_agent)
    print(f"| Agent | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for agent in AGENTS:
        cells = [(x.iqm[agent], *x.interval[agent]) for x in columns.values()]
        text = " | ".join("{:.3f} ({:.3f} to {:.3f})".format(*cell) for cell in cells)
        print(f"| {agent_name(agent)} | {text} |")


if __name__ == "__main__":
    main()
