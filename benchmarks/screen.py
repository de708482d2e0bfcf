"""Trains every agent, with its defaults, on small drawn tasks whose best policy is known.

    python benchmarks/screen.py --seed 0
    python benchmarks/screen.py --seed 1 --agents naf ppo --tasks aim echo --draws 10
    python benchmarks/screen.py --seed 2 --dirty --agents dqn ppo sac --draws 3

The seed decides each task's sizes, bounds and rewards, and each run's warm-up, length and weights.
A filter leaves the remaining runs as they are. A run scores 1 if its greedy policy is the best one,
and 0 if it has learned nothing. The script prints a table, and fails if any run is below the mark.

With `--dirty` the tasks are an oven's, with each kind of dirt in its data. A dirty run scores the
share that it reaches of the clean run's gain over random play, on the same oven and seed.
"""

import argparse
import multiprocessing
import os
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import origin
from dirty_tasks import DIRT, Oven
from screen_tasks import TASKS

#: The lowest score that passes. It is the same for every agent and task.
PASS_MARK = 0.9
#: The range of `learning_starts`, for agents with a replay. It is drawn on a log scale.
WARM_UPS = (50, 2000)
#: A run has between the least length that `AGENTS` gives and this many times as much.
LENGTH_FACTOR = 1.5


class Entry(NamedTuple):
    """How an agent is screened.

    Attributes:
        class_name: Its name in `kn.agents`.
        lengths: For each task that it takes, the least steps after any warm-up. For Imitation,
            they are updates.
        has_warm_up: Whether it takes `learning_starts`.
        oven_steps: The steps of a run on the oven, or 0 if it makes none.
        has_settings: Whether the oven's heater has three settings for it, and not a range.
    """

    class_name: str
    lengths: dict[str, int]
    has_warm_up: bool
    oven_steps: int = 0
    has_settings: bool = False


_DISCRETE = {"arms": 2000, "chain": 4000}
_CONTINUOUS = {"aim": 2000, "echo": 1500, "regulator": 4000}
_PPO = {"arms": 4000, "chain": 30_000, "aim": 20_000, "echo": 3000, "regulator": 20_000}
_ACTOR_CRITIC = {
    "arms": 20_000,
    "chain": 40_000,
    "aim": 40_000,
    "echo": 20_000,
    "regulator": 40_000,
}

AGENTS = {
    "dqn": Entry("DQN", _DISCRETE, has_warm_up=True, oven_steps=20_000, has_settings=True),
    "rainbow": Entry("Rainbow", _DISCRETE, has_warm_up=True, oven_steps=20_000, has_settings=True),
    "posterior-dqn": Entry(
        "PosteriorDQN", _DISCRETE, has_warm_up=True, oven_steps=20_000, has_settings=True
    ),
    "naf": Entry("NAF", _CONTINUOUS | {"aim": 600}, has_warm_up=True, oven_steps=12_000),
    "sac": Entry("SAC", _CONTINUOUS, has_warm_up=True, oven_steps=8000),
    "td3": Entry("TD3", _CONTINUOUS, has_warm_up=True, oven_steps=8000),
    "ppo": Entry("PPO", _PPO, has_warm_up=False, oven_steps=40_000),
    "actor-critic": Entry("ActorCritic", _ACTOR_CRITIC, has_warm_up=False, oven_steps=100_000),
    "imitation": Entry("Imitation", dict.fromkeys(TASKS, 1200), has_warm_up=False),
}


class Run(NamedTuple):
    """One agent on one draw of a task. `seed` gives both the task and the agent's weights."""

    agent: str
    task: str
    draw: int
    seed: int
    warm_up: int
    length: int


class Result(NamedTuple):
    score: float
    cpu_seconds: float

    @property
    def passes(self) -> bool:
        return self.score >= PASS_MARK


def draw_run(seed: int, agent: str, task: str, draw: int) -> Run:
    rng = np.random.default_rng([seed, zlib.crc32(f"{agent} {task}".encode()), draw])
    entry = AGENTS[agent]
    warm_up = round(np.exp(rng.uniform(*np.log(WARM_UPS))))
    return Run(
        agent=agent,
        task=task,
        draw=draw,
        seed=int(rng.integers(2**31)),
        warm_up=warm_up if entry.has_warm_up else 0,
        length=round(entry.lengths[task] * rng.uniform(1, LENGTH_FACTOR)),
    )


def draw_runs(seed: int, agents: list[str], tasks: list[str], draws: int) -> list[Run]:
    return [
        draw_run(seed, agent, task, draw)
        for agent in agents
        for task in tasks
        if task in AGENTS[agent].lengths
        for draw in range(draws)
    ]


def draw_dirty_runs(seed: int, agents: list[str], kinds: list[str], draws: int) -> list[Run]:
    """The kinds of dirt of one draw share its oven and its seed with a clean run."""
    runs = []
    for agent in agents:
        for draw in range(draws if AGENTS[agent].oven_steps else 0):
            rng = np.random.default_rng([seed, zlib.crc32(f"{agent} oven".encode()), draw])
            shared = {"seed": int(rng.integers(2**31)), "length": AGENTS[agent].oven_steps}
            for kind in dict.fromkeys(["clean", *kinds]):
                runs.append(Run(agent=agent, task=kind, draw=draw, warm_up=0, **shared))
    return runs


def against_clean(results: dict[Run, Result]) -> dict[Run, Result]:
    """Divides the score of each dirty run by that of its clean run."""
    shares = dict(results)
    for run, result in results.items():
        if run.task in DIRT and run.task != "clean":
            clean = results[run._replace(task="clean")]
            shares[run] = result._replace(score=result.score / clean.score)
    return shares


def train(run: Run) -> Result:
    import keras_noisy as kn  # Here, so that only a process that trains pays for TensorFlow.

    started = time.process_time()
    rng = np.random.default_rng(run.seed)
    entry = AGENTS[run.agent]
    agent_class = getattr(kn.agents, entry.class_name)
    if run.task in DIRT:
        oven = Oven(rng, dirt=run.task, steps=run.length, is_discrete=entry.has_settings)
        agent = agent_class(seed=run.seed)
        agent.fit(oven, oven.dirt.stages * run.length, verbose=0)
        return Result(oven.score(agent.act_batch), time.process_time() - started)
    task = TASKS[run.task](rng)
    if agent_class is kn.agents.Imitation:
        agent = agent_class(seed=run.seed)
        problem = kn.Problem(task, lambda observation, info: task.best_actions(observation))
        agent.fit(problem, epochs=run.length // agent.batches_per_epoch, verbose=0)
    else:
        warm_up = {"learning_starts": run.warm_up} if entry.has_warm_up else {}
        agent = agent_class(gamma=task.gamma, seed=run.seed, **warm_up)
        agent.fit(task, run.warm_up + run.length, verbose=0)
    return Result(task.score(agent.act_batch), time.process_time() - started)


def train_all(runs: list[Run], processes: int) -> Iterator[Result]:
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[name] = "1"  # One core a run.
    if processes == 1:
        yield from map(train, runs)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(train, runs)


def describe(run: Run, result: Result) -> str:
    return (
        f"{run.agent} on {run.task}, draw {run.draw}, with a warm-up of {run.warm_up:,} and a "
        f"length of {run.length:,}: {result.score:.3f} in {result.cpu_seconds:.0f} CPU s"
    )


def report(results: dict[Run, Result]) -> str:
    """Returns a table of the scores, a list of the runs that fail, and their count."""
    tasks = [task for task in TASKS | DIRT if any(run.task == task for run in results)]
    scores: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for run, result in results.items():
        score = f"{result.score:.2f}"
        scores[run.agent][run.task].append(score if result.passes else f"**{score}**")
    rows = [["Agent", *tasks], ["---"] * (1 + len(tasks))]
    for agent, by_task in scores.items():
        rows.append([AGENTS[agent].class_name, *("; ".join(by_task[task]) for task in tasks)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    failures = [
        f"- {describe(run, result)}" for run, result in results.items() if not result.passes
    ]
    if failures:
        lines += ["", *failures]
    seconds = sum(result.cpu_seconds for result in results.values())
    passed = len(results) - len(failures)
    lines += ["", f"{passed} of {len(results)} runs reach {PASS_MARK}, in {seconds:.0f} CPU s."]
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--agents", nargs="+", choices=list(AGENTS), default=list(AGENTS))
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *DIRT])
    parser.add_argument("--dirty", action="store_true", help="run the oven in place of the tasks")
    parser.add_argument("--draws", type=int, default=2, help="the runs of an agent on a task")
    parser.add_argument("--processes", type=int, default=2, help="1 trains in this process")
    options = parser.parse_args(arguments)

    known = DIRT if options.dirty else TASKS
    tasks = [task for task in options.tasks or known if task in known]
    draw = draw_dirty_runs if options.dirty else draw_runs
    runs = draw(options.seed, options.agents, tasks, options.draws)
    if not runs:
        parser.error("There is no run: none of these agents takes any of these tasks.")
    print(f"Seed {options.seed}, at commit {origin.commit()}, on {origin.processor()}:\n")
    results = {}
    for run, result in zip(runs, train_all(runs, options.processes), strict=True):
        results[run] = result
        print(describe(run, result), file=sys.stderr, flush=True)
    results = against_clean(results)
    print(report(results))
    return 0 if all(result.passes for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
