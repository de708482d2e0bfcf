"""Trains agents on tasks and seeds, then prints a table and draws a plot of their final returns.

    python benchmarks/learning.py dqn sb3-dqn --tasks CartPole-v1 --seeds 100-109
    python benchmarks/learning.py dqn --tasks Acrobot-v1:50000 --seeds 0-2 --set n_step=1

Each finished run is appended to the results file and is never repeated, so the script can be
stopped and continued. Delete the file after a change to the library. Seeds below 100 are for
tuning, and seeds from 100 on are for reporting.
"""

import argparse
import json
import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
from learning_runs import AGENTS, TASKS, Run, train

RESULTS = Path(__file__).parent / "results"


def parse_runs(options: argparse.Namespace) -> list[Run]:
    first, _, last = options.seeds.partition("-")
    runs = []
    for seed in range(int(first), int(last or first) + 1):
        for text in options.tasks:
            task, _, steps = text.partition(":")
            for agent in options.agents:
                for settings in options.set or [""]:
                    runs.append(Run(agent, settings, task, int(steps or TASKS[task].steps), seed))
    return runs


def read_results(path: Path) -> dict[Run, dict]:
    results = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.endswith("}"):  # A kill can cut the last line short.
            row = json.loads(line)
            results[Run(*row["run"])] = row
    return results


def group(results: dict[Run, dict]) -> dict[tuple[str, int], dict[str, list[dict]]]:
    groups: dict = defaultdict(lambda: defaultdict(list))
    for run in sorted(results):
        groups[run.task, run.steps][f"{run.agent} {run.settings}".strip()].append(results[run])
    return groups


def print_table(results: dict[Run, dict]) -> None:
    print("| Task | Steps | Agent | Reached | Final return of each seed | Wall s | CPU s |")
    print("|---|---|---|---|---|---|---|")
    for (task, steps), agents in group(results).items():
        goal = TASKS[task].goal
        for agent, rows in agents.items():
            returns = [row["return"] for row in rows]
            each = ", ".join(f"{r:.0f}" if abs(r) >= 20 else f"{r:.2f}" for r in returns)
            wall, cpu = (np.median([row[key] for row in rows]) for key in ("wall", "cpu"))
            reached = f"{sum(r >= goal for r in returns)}/{len(rows)} at {goal:g}"
            print(f"| {task} | {steps:,} | {agent} | {reached} | {each} | {wall:.0f} | {cpu:.0f} |")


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
        panel.axvline(TASKS[task].goal, color="grey", linestyle=":")
        panel.set(title=f"{task}\n{steps:,} steps", xlabel="final return")
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    parser.add_argument("--tasks", nargs="+", required=True, help=f"TASK[:STEPS] of {list(TASKS)}")
    parser.add_argument("--seeds", default="100-104", help="FIRST[-LAST]")
    parser.add_argument("--set", action="append", help="a variant, as 'name=value name=value'")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--results", type=Path, default=RESULTS / "learning.jsonl")
    options = parser.parse_args()

    runs = parse_runs(options)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    finished = read_results(options.results)
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[name] = "1"  # One core a run.
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        pending = {pool.submit(train, run): run for run in runs if run not in finished}
        for future in as_completed(pending):
            run = pending[future]
            finished[run] = {"run": run, **future.result()}
            with options.results.open("a") as file:
                file.write(json.dumps(finished[run]) + "\n")
            print(*run, f"-> {finished[run]['return']:.2f}", flush=True)

    results = {run: finished[run] for run in runs}
    print_table(results)
    draw(results, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
