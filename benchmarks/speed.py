"""Times keras_noisy beside Stable-Baselines3 and SBX. Run nothing else on the machine meanwhile.

    python benchmarks/speed.py
    python benchmarks/speed.py dqn-64-16/64 --rounds 5
    python benchmarks/speed.py --peers --beside ../an-earlier-checkout

Each library has its own process, and the same network, batch, schedule and number of updates.
After a warm-up they take turns, and the median is reported. Each peer is tried with one thread
and with all, and goes on with the faster. keras_noisy is shown with both, and
its lead is that of the faster.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from speed_runs import ROWS

NAMES = {"ours": "keras_noisy", "sb3": "Stable-Baselines3", "sbx": "SBX", "beside": "Beside"}


class Runner:
    def __init__(self, library: str, threads: int, checkout: str = "") -> None:
        self.library, self.threads = library, threads
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        if library == "beside":
            env["PYTHONPATH"], library = checkout, "ours"
        if threads == 1:
            env["OMP_NUM_THREADS"] = env["TF_NUM_INTRAOP_THREADS"] = "1"
        if threads == 1 and library == "sbx":
            env |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "NPROC": "1"}
        command = [sys.executable, Path(__file__).with_name("speed_runs.py"), library, str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=env | {"TF_CPP_MIN_LOG_LEVEL": "2"}, **pipes)
        self.start_up = self.read()

    def read(self):
        for line in self.process.stdout:
            if line.startswith("reply "):
                return json.loads(line.removeprefix("reply "))
        raise RuntimeError(f"The {self.library} process ended early.")

    def ask(self, request: str = ""):
        print(request, file=self.process.stdin, flush=True)
        return self.read()


def compare(row: str, rounds: int, runners: list[Runner]) -> None:
    runners = [r for r in runners if r.library in ("ours", "beside", *ROWS[row].peers)]
    warm_up = {runner: runner.ask(row) for runner in runners}
    trial = {runner: runner.ask()[0] for runner in runners}
    best = {runner.library: runner for runner in sorted(runners, key=trial.get)}
    results = {r: [] for r in runners if r in best.values() or r.library == "ours"}
    for _ in range(rounds):
        for runner, values in results.items():
            values.append(runner.ask())
    counts = {updates for values in results.values() for _, updates in values}
    if len(counts) != 1:
        raise RuntimeError(f"The libraries made different numbers of updates: {counts}")
    speeds = {r: statistics.median(speed for speed, _ in values) for r, values in results.items()}
    ours = max(speed for runner, speed in speeds.items() if runner.library == "ours")
    for runner, speed in speeds.items():
        print(
            f"| {row} | {NAMES[runner.library]} | {runner.threads} | {speed:,.0f} "
            f"| {ours / speed:.1f}x "
            f"| {runner.start_up:.1f} | {warm_up[runner]:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of {list(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["sb3", "sbx"])
    parser.add_argument("--beside", help="another checkout of keras_noisy, to time as a peer")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count()}))
    options = parser.parse_args()
    print("| Row | Library | Threads | Steps/s | Our lead | Start-up s | Compile and warm-up s |")
    print("|---|---|---|---|---|---|---|")
    names = ["ours", *options.peers, *["beside"] * bool(options.beside)]
    runners = [Runner(name, n, options.beside) for name in names for n in options.threads]
    for row in options.rows:
        compare(row, options.rounds, runners)
    for runner in runners:
        runner.process.communicate()


if __name__ == "__main__":
    main()
