"""Seconds from process start to a CartPole-v1 evaluation of 475. Run nothing else meanwhile.

    python benchmarks/time_to_solve.py

keras_noisy has its defaults. The peers have RL Baselines3 Zoo's recipe for this task, and one
thread. Each plays 10 episodes every 2,048 steps, and gives up after 50,000.
"""

import os
import statistics
import subprocess
import sys
import time

from speed_runs import hide_tensorflow
from zoo import DQN_RECIPES

SEEDS, STEPS, EVERY, GOAL, ENV = range(100, 105), 50_000, 2048, 475, "CartPole-v1"


def solves(library: str, seed: int) -> bool:
    if library == "keras_noisy":
        import keras_noisy as kn

        stop = kn.callbacks.StopOnReturn(GOAL)
        kn.agents.DQN(seed=seed).fit(
            ENV, STEPS, steps_per_epoch=EVERY, validation_env=ENV, callbacks=[stop], verbose=0
        )
        return stop.stopped_epoch is not None
    hide_tensorflow()
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    stop = StopTrainingOnRewardThreshold(GOAL)
    check = EvalCallback(
        make_vec_env(ENV, seed=seed + 1), stop, n_eval_episodes=10, eval_freq=EVERY, verbose=0
    )
    __import__(library).DQN("MlpPolicy", ENV, seed=seed, **DQN_RECIPES[ENV]).learn(STEPS, check)
    return check.best_mean_reward >= GOAL


def main() -> None:
    times = {"keras_noisy": [], "stable_baselines3": [], "sbx": []}
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    for seed in SEEDS:
        for library, values in times.items():
            threads = {} if library == "keras_noisy" else {"OMP_NUM_THREADS": "1"}
            command, start = [sys.executable, __file__, library, str(seed)], time.perf_counter()
            result = subprocess.run(
                command, env=env | threads, capture_output=True, text=True, check=True
            )
            values.append(time.perf_counter() - start if "True" in result.stdout else float("inf"))
    print("| Library | Median, s | Each seed |\n|---|---|---|")
    for library, values in times.items():
        each = ", ".join(f"{value:.0f}".replace("inf", "never") for value in values)
        print(f"| {library} | {statistics.median(values):.0f} | {each} |")


if __name__ == "__main__":
    print(solves(sys.argv[1], int(sys.argv[2]))) if len(sys.argv) > 1 else main()
