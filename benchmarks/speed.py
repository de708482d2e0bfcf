"""Times keras_noisy beside Stable-Baselines3 and SBX. Run nothing else on the machine meanwhile.

    python benchmarks/speed.py
    python benchmarks/speed.py dqn-64-16/64 --rounds 5

Each library has its own process, and the same network, batch, schedule and number of updates.
After a warm-up they take turns, and the median is reported. Each peer runs with one thread and
with all, and the better counts. keras_noisy runs with TensorFlow's default threads.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from speed_runs import ROWS

NAMES = {"ours": "keras_noisy", "sb3": "Stable-Baselines3", "sbx": "SBX"}


class Runner:
    def __init__(self, library: str, row: str, threads: int) -> None:
        self.library, self.threads, self.results = library, threads, []
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        if library == "sbx" and threads == 1:
            env |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "NPROC": "1"}
        if threads == 1:
            env["OMP_NUM_THREADS"] = "1"
        script = Path(__file__).with_name("speed_runs.py")
        command = [sys.executable, "-u", script, library, row, str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=env | {"TF_CPP_MIN_LOG_LEVEL": "2"}, **pipes)
        self.start = self.read()

    def read(self) -> dict:
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        raise RuntimeError(f"The {self.library} process ended early.")

    def time_once(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.results.append(self.read())

    @property
    def speed(self) -> float:
        return statistics.median(result["speed"] for result in self.results)


def compare(row: str, rounds: int, peers: list[str]) -> None:
    cores = os.cpu_count()
    runners = [Runner("ours", row, cores)]
    for peer in (peer for peer in ROWS[row].peers if peer in peers):
        runners += [Runner(peer, row, threads) for threads in sorted({1, cores})]
    for _ in range(rounds):
        for runner in runners:
            runner.time_once()
    for runner in runners:
        runner.process.communicate()
    counts = {result["updates"] for runner in runners for result in runner.results}
    if len(counts) != 1:
        raise RuntimeError(f"The libraries made different numbers of updates: {counts}")
    for library in dict.fromkeys(runner.library for runner in runners):
        best = max((r for r in runners if r.library == library), key=lambda r: r.speed)
        print(
            f"| {row} | {NAMES[library]} | {best.threads} | {best.speed:,.0f} "
            f"| {runners[0].speed / best.speed:.1f}x "
            f"| {best.start['start_up']:.1f} | {best.start['warm_up']:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of {list(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["sb3", "sbx"])
    options = parser.parse_args()
    print("| Row | Library | Threads | Steps/s | Our lead | Start-up s | Compile and warm-up s |")
    print("|---|---|---|---|---|---|---|")
    for row in options.rows:
        compare(row, options.rounds, options.peers)


if __name__ == "__main__":
    main()
