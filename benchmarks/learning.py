"""Trains agents on tasks and seeds, then prints a table and draws a plot of their final returns.

    python benchmarks/learning.py dqn sb3-dqn --tasks CartPole-v1 --seeds 100-109
    python benchmarks/learning.py dqn --tasks Acrobot-v1:50000 --seeds 0-2 --set n_step=1
    python benchmarks/learning.py defaults --tasks tuning --seeds 0-2
    python benchmarks/learning.py defaults --tasks Pendulum-v1@large Pendulum-v1@shifted

The agent `defaults` stands for every default agent that fits a task. The tasks `tuning` and
`held-out` are the halves of the suite, and `natural` is its tasks in natural units. After any of
them, `@large` multiplies the rewards by 1,000 and `@small` by 0.001, and `@shifted` turns each Box
entry x into 100 x + 500. The final returns stay in the plain task's units.

Each finished run is appended to the results file and is never repeated, so the script can be
stopped and continued. Delete the file after a change to the library. Seeds below 100 are for
tuning, and seeds from 100 on are for reporting.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import origin
from learning_runs import (
    AGENTS,
    HELD_OUT,
    TASKS,
    TUNING,
    Run,
    default_steps,
    find_task,
    fitting_agents,
    train,
)
from natural_tasks import NATURAL_TASKS

RESULTS = Path(__file__).parent / "results"
GROUPS = {
    TUNING: [name for name, task in TASKS.items() if task.half == TUNING],
    HELD_OUT: [name for name, task in TASKS.items() if task.half == HELD_OUT],
    "natural": list(NATURAL_TASKS),
}


def parse_pairs(options: argparse.Namespace) -> Iterator[tuple[str, str, int]]:
    """Yields each agent with its task and steps."""
    for text in options.tasks:
        name, _, steps = text.partition(":")
        name, at, variant = name.partition("@")
        for task in (plain + at + variant for plain in GROUPS.get(name, [name])):
            find_task(task)  # Refuses a wrong name before any run starts.
            for given in options.agents:
                for agent in fitting_agents(task) if given == "defaults" else [given]:
                    yield agent, task, int(steps or default_steps(agent, task))


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_runs(options: argparse.Namespace) -> list[Run]:
    pairs = dict.fromkeys(parse_pairs(options))
    return [
        Run(agent, settings, task, steps, seed)
        for seed in seed_range(options.seeds)
        for agent, task, steps in pairs
        for settings in options.set or [""]
    ]


def train_all(runs: list[Run], processes: int) -> Iterator[tuple[Run, dict]]:
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[name] = "1"  # One core a run.
    if processes == 1:
        yield from ((run, train(run)) for run in runs)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        pending = {pool.submit(train, run): run for run in runs}
        yield from ((pending[future], future.result()) for future in as_completed(pending))


def read_results(path: Path) -> dict[Run, dict]:
    results = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.endswith("}"):  # A kill can cut the last line short.
            row = json.loads(line)
            results[Run(*row["run"])] = row
    return results


def results_of(runs: list[Run], path: Path, processes: int) -> dict[Run, dict]:
    """Makes those runs that the file at `path` lacks, and adds them to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    finished = read_results(path)
    made_by = {"commit": origin.commit(), "processor": origin.processor()}
    for run, result in train_all([run for run in runs if run not in finished], processes):
        finished[run] = {"run": run, **result, **made_by}
        with path.open("a") as file:
            file.write(json.dumps(finished[run]) + "\n")
        print(*run, f"-> {result['return']:.2f}", file=sys.stderr, flush=True)
    return {run: finished[run] for run in runs}


def group(results: dict[Run, dict]) -> dict[tuple[str, int], dict[str, list[dict]]]:
    groups: dict = defaultdict(lambda: defaultdict(list))
    for run in sorted(results):
        groups[run.task, run.steps][f"{run.agent} {run.settings}".strip()].append(results[run])
    return groups


def raw_returns(rows: list[dict]) -> str:
    """Gives the mean returns of the agent, the rule and random actions, where there is a rule."""
    if "raw" not in rows[0]:
        return ""
    means = (np.mean([row["raw"][key] for row in rows]) for key in ("agent", "rule", "random"))
    return " / ".join(f"{mean:,.0f}" if abs(mean) >= 1000 else f"{mean:.4g}" for mean in means)


def print_table(results: dict[Run, dict]) -> None:
    columns = ["Task", "Half", "Steps", "Agent", "Reached", "Final figure of each seed"]
    columns += ["Agent / rule / random", "Wall s", "CPU s"]
    print("|", " | ".join(columns), "|")
    print("|" + "---|" * len(columns))
    for (name, steps), agents in group(results).items():
        task = find_task(name)
        for agent, rows in agents.items():
            returns = [row["return"] for row in rows]
            each = ", ".join(f"{r:.0f}" if abs(r) >= 20 else f"{r:.2f}" for r in returns)
            seconds = (f"{np.median([row[key] for row in rows]):.0f}" for key in ("wall", "cpu"))
            reached = f"{sum(r >= task.goal for r in returns)}/{len(rows)} at {task.goal:g}"
            cells = name, task.half, f"{steps:,}", agent, reached, each, raw_returns(rows), *seconds
            print("|", " | ".join(cells), "|")


def draw(results: dict[Run, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    groups = group(results)
    names = sorted({agent for agents in groups.values() for agent in agents})
    figure = Figure((2 + 2.3 * len(groups), 1.4 + 0.35 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for panel, ((task, steps), agents) in zip(panels, groups.items(), strict=True):
        for agent, rows in agents.items():
            level = names.index(agent)
            heights = level + np.linspace(-0.2, 0.2, len(rows) + 2)[1:-1]
            panel.scatter([row["return"] for row in rows], heights, color=f"C{level}", s=18)
        panel.axvline(find_task(task).goal, color="grey", linestyle=":")
        panel.set(title=f"{task}\n{steps:,} steps", xlabel="final return")
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("agents", nargs="+", choices=[*AGENTS, "defaults"])
    parser.add_argument(
        "--tasks", nargs="+", required=True, help=f"TASK[@VARIANT][:STEPS] of {[*GROUPS, *TASKS]}"
    )
    parser.add_argument("--seeds", default="100-104", help="FIRST[-LAST]")
    parser.add_argument("--set", action="append", help="a variant, as 'name=value name=value'")
    parser.add_argument("--processes", type=int, default=2, help="1 trains in this process")
    parser.add_argument("--results", type=Path, default=RESULTS / "learning.jsonl")
    options = parser.parse_args()

    try:
        runs = parse_runs(options)
    except ValueError as error:
        parser.error(str(error))
    results = results_of(runs, options.results, options.processes)
    print_table(results)
    draw(results, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
