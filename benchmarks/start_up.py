"""Times the wait for the default DQN's first update. Run nothing else on the machine meanwhile.

    python benchmarks/start_up.py ../an-earlier-checkout

Fresh processes of this checkout and the other take turns. Each imports the library, and then trains
on CartPole-v1 until just after its first updates. The same number of steps is timed once more, and
taken off, which leaves building, tracing and compiling.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import time
marks = [time.perf_counter()]
import keras_noisy as kn
marks.append(time.perf_counter())
agent = kn.agents.DQN(seed=0)
for _ in range(2):
    agent.fit("CartPole-v1", agent.learning_starts + 128, verbose=0)
    marks.append(time.perf_counter())
    assert agent.updates
imported, first, second = (b - a for a, b in zip(marks, marks[1:]))
print(imported, first - second)
"""


def measure(checkout: Path) -> list[float]:
    env = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-P", "-c", PROGRAM]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return [float(word) for word in result.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = {"This code": Path(__file__).parents[1], options.checkout.name: options.checkout}
    rounds = [[measure(path) for path in checkouts.values()] for _ in range(options.rounds)]
    print("| Code | Importing, s | Building and compiling, s |\n|---|---|---|")
    for name, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
        cells = (
            f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})"
            for x in zip(*runs, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
