"""Trains an ASNet on small problems of each domain of the ASNets paper, and runs it on large ones.

    python benchmarks/planning.py DIRECTORY
    python benchmarks/planning.py DIRECTORY --domains cosanostra --seeds 0-1

DIRECTORY has the published files in the folders `tireworld`, `cosanostra` and `blocksworld`, each
with its `domain.pddl`. Training time counts grounding, the teacher, tracing and compiling. Seeds
up to 101 were used for tuning, and later ones are for reporting.
"""

import argparse
import re
import time
from collections import defaultdict
from pathlib import Path

from learning import seed_range

#: For each domain: what finds a problem's size in its file's name, the largest size to train on,
#: and the epochs.
DOMAINS = {
    "tireworld": (r"triangle-tire-(\d+)", 3, 5),
    "cosanostra": (r"cosanostra-n(\d+)", 5, 5),
    "blocksworld": (r"prob_bw_n(\d+)_", 9, 10),
}
TITLES = {"tireworld": "Tireworld", "cosanostra": "CosaNostra", "blocksworld": "Blocksworld"}
#: A long run ends at a low rate, or its last updates' noise decides the rare situations.
RATES = [(6, 3e-4), (9, 1e-4)]


def files_by_size(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    found = ((re.match(pattern, path.name), path) for path in folder.glob("*.pddl"))
    return sorted((int(match[1]), path) for match, path in found if match)


def run(name: str, folder: Path, seed: int, runs: int) -> None:
    import keras_noisy as kn

    wall, cpu = time.perf_counter(), time.process_time()
    pattern, largest, epochs = DOMAINS[name]
    domain, files = folder / "domain.pddl", files_by_size(folder, pattern)
    sources = [(path, None) for size, path in files if size <= largest]
    if name == "tireworld":
        sources = [(folder / "triangle-tire-small.pddl", f"triangle-tire-{n}") for n in (1, 2, 3)]
    problems = [kn.planning.load(domain, path, name=key, heuristics=True) for path, key in sources]
    network = kn.planning.ASNet(domain, heuristics=True, seed=seed)
    agent = kn.agents.Imitation(
        network, l2=2e-4, batches_per_epoch=700, learning_rate_steps=RATES, seed=seed
    )
    agent.compile(jit_compile=False)  # XLA would take longer to compile than it saves here.
    agent.fit(problems, epochs=epochs, verbose=0)
    seconds = f"{time.perf_counter() - wall:.0f} | {time.process_time() - cpu:.0f}"
    solved = defaultdict(list)
    for size, path in (file for file in files if file[0] > largest):
        problem = kn.planning.load(domain, path, heuristics=True, max_episode_steps=300)
        results = agent.evaluate(problem, runs, seed=1000 * seed, verbose=0)
        solved[size].append(str(round(runs * results["success_rate"])))
    cell = "; ".join(f"**{size}:** {', '.join(counts)}" for size, counts in solved.items())
    print(f"| {TITLES[name]} | {seed} | {seconds} | {cell} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    parser.add_argument("--seeds", default="102-103", help="FIRST[-LAST]")
    parser.add_argument("--runs", type=int, default=30, help="of each problem")
    options = parser.parse_args()
    for name in options.domains:
        if not (options.directory / name / "domain.pddl").exists():
            parser.error(f"There is no file {options.directory / name / 'domain.pddl'}.")
    print(f"| Domain | Seed | Training, wall s | CPU s | **Size:** successes of {options.runs} |")
    print("|---|---|---|---|---|")
    for name in options.domains:
        for seed in seed_range(options.seeds):
            run(name, options.directory / name, seed, options.runs)


if __name__ == "__main__":
    main()
