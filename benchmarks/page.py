"""Fills the tables of docs/benchmarks.md from the files in benchmarks/recorded.

    python benchmarks/speed.py > benchmarks/recorded/speed.md
    python benchmarks/learning.py sac --tasks Hopper-v5 --results benchmarks/recorded/learning.jsonl
    python benchmarks/page.py

The page marks a table with a comment, and its end with `<!-- end -->`. `<!-- file NAME -->` is the
recorded file of that name. `<!-- runs AGENTS on TASKS -->` is the recorded runs of learning.py, and
`<!-- grid AGENTS on TASKS -->` is their returns alone, with a column for each task. learning.py
repeats no run that its file has, so delete the lines that a change has outdated.
"""

import argparse
import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
BLOCK = re.compile(r"(<!-- (file|runs|grid) ([^\n]+) -->\n).*?(<!-- end -->)", re.DOTALL)

AGENT_NAMES = {
    "actor-critic": "ActorCritic",
    "epsilon-greedy": "DQN, `EpsilonGreedy`",
    "no-lasting": "DQN without lasting actions",
    "no-noise": "DQN without layer noise",
    "no-novelty": "DQN without `Novelty`",
    "parameter-noise": "DQN, `ParameterNoise`",
    "posterior-dqn": "PosteriorDQN",
    "rainbow": "Rainbow",
    "recurrent-dqn": "DQN, `sequence_length=12, batch_size=16`",
    "recurrent-ppo": "PPO, `sequence_length=16`",
    "sb3-dqn": "Stable-Baselines3's DQN, tuned",
}


def number(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 20 else f"{value:z.2f}").replace("-", "−")


def agent_name(agent: str) -> str:
    return AGENT_NAMES.get(agent, agent.upper())


def select(selection: str, lines: list[str]) -> tuple[list[str], list[str], dict]:
    """Takes `AGENTS on TASKS`, and lines of learning.py's results.

    Returns the agents, the tasks, and the runs by their task's place, their agent's, and steps.
    """
    agents, tasks = (part.split() for part in selection.split(" on "))
    groups = defaultdict(list)
    for row in sorted(map(json.loads, lines), key=lambda row: row["run"]):
        agent, settings, task, steps, _ = row["run"]
        if agent in agents and task in tasks and not settings:
            groups[tasks.index(task), agents.index(agent), steps].append(row)
    return agents, tasks, groups


def grid_table(selection: str, lines: list[str]) -> str:
    agents, tasks, groups = select(selection, lines)
    cells: dict = defaultdict(lambda: [""] * len(tasks))
    for (task, agent, _), rows in groups.items():
        if cells[agent][task]:
            raise ValueError(f"{agents[agent]} has runs of several lengths on {tasks[task]}.")
        cells[agent][task] = "; ".join(number(row["return"]) for row in rows)
    table = [["Agent", *tasks], ["---"] * (1 + len(tasks))]
    table += [[agent_name(agents[agent]), *cells[agent]] for agent in sorted(cells)]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def runs_table(selection: str, lines: list[str]) -> str:
    agents, tasks, groups = select(selection, lines)
    table = ["| Task | Agent | Steps | Each seed | Median | CPU s |", "|---|---|---|---|---|---|"]
    for (task, agent, steps), rows in sorted(groups.items()):
        returns = [row["return"] for row in rows]
        name = agent_name(agents[agent])
        cpu = statistics.median(row["cpu"] for row in rows)
        table.append(
            f"| {tasks[task]} | {name} | {steps:,} | {'; '.join(map(number, returns))} "
            f"| {number(statistics.median(returns))} | {cpu:.0f} |"
        )
    return "\n".join(table)


def filled(page: str) -> str:
    def block(match: re.Match) -> str:
        start, kind, argument, end = match.groups()
        if kind == "file":
            table = (RECORDED / argument).read_text("utf-8").strip()
        else:
            lines = (RECORDED / "learning.jsonl").read_text().splitlines()
            table = {"runs": runs_table, "grid": grid_table}[kind](argument, lines)
        return f"{start}\n{table}\n\n{end}"

    return BLOCK.sub(block, page)


if __name__ == "__main__":
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
