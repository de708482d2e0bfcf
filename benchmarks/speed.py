"""Times keras_noisy beside Stable-Baselines3 and SBX. Run nothing else on the machine meanwhile.

    python benchmarks/speed.py
    python benchmarks/speed.py dqn-64-16/64 --rounds 5
    python benchmarks/speed.py --peers --beside ../an-earlier-checkout

Each library has its own process, and the same network, batch, schedule and number of updates.
After a warm-up they take turns of five seconds or more, and the median is reported with the range.
Each peer is tried with one thread and with all, and goes on with the faster. keras_noisy has
TensorFlow's default threads.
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

TURN_SECONDS, TRIAL_SECONDS = 5, 1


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

    def ask(self, request: str | int):
        print(request, file=self.process.stdin, flush=True)
        return self.read()


def compare(row: str, rounds: int, runners: list[Runner]) -> None:
    runners = [r for r in runners if r.library in ("ours", "beside", *ROWS[row].peers)]
    warm_up = {runner: runner.ask(row) for runner in runners}
    libraries = [runner.library for runner in runners]
    trial = {r: r.ask(TRIAL_SECONDS)[0] if libraries.count(r.library) > 1 else 0 for r in runners}
    best = {runner.library: runner for runner in sorted(runners, key=trial.get)}
    results = {runner: [] for runner in runners if runner in best.values()}
    for _ in range(rounds):
        for runner, values in results.items():
            values.append(runner.ask(TURN_SECONDS))
    ratios = {round(ratio, 3) for values in results.values() for _, ratio in values}
    if len(ratios) != 1:
        raise RuntimeError(f"The libraries made different numbers of updates a step: {ratios}")
    speeds = {runner: [speed for speed, _ in values] for runner, values in results.items()}
    ours = statistics.median(speeds[best["ours"]])
    for runner, own in speeds.items():
        speed = statistics.median(own)
        print(
            f"| {row} | {NAMES[runner.library]} | {runner.threads} "
            f"| {speed:,.0f} ({min(own):,.0f} to {max(own):,.0f}) | {ours / speed:.2f}x "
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
    options = parser.parse_args()
    print("| Row | Library | Threads | Steps/s | Our lead | Start-up s | Compile and warm-up s |")
    print("|---|---|---|---|---|---|---|")
    cores = os.cpu_count()
    runners = [Runner("ours", cores)]
    runners += [Runner(name, threads) for name in options.peers for threads in sorted({1, cores})]
    runners += [Runner("beside", cores, options.beside)] if options.beside else []
    for row in options.rows:
        compare(row, options.rounds, runners)
    for runner in runners:
        runner.process.communicate()


if __name__ == "__main__":
    main()
