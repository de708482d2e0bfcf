"""Measures Ray workers. Run nothing else on the machine meanwhile.

    .ci/in-namespace python benchmarks/workers.py speed-up   # one worker and four, at 10 ms a step
    .ci/in-namespace python benchmarks/workers.py costs      # what a message costs the learner
    .ci/in-namespace python benchmarks/workers.py learning   # asynchronous ActorCritic, CartPole

The first epoch holds the start of Ray and the workers, and all compiling. It is timed apart.
"""

import argparse
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import gymnasium as gym
import keras
import numpy as np

import keras_noisy as kn
from keras_noisy.learning import Learner

STEP_SECONDS, EPOCH = 0.01, 1024
AGENTS = {
    "dqn": lambda: kn.agents.DQN(learning_starts=256, seed=0),
    "ppo": lambda: kn.agents.PPO(rollout_steps=EPOCH, seed=0),  # It compiles in the first epoch.
    "actor-critic": lambda: kn.agents.ActorCritic(seed=0),
}


class Slow(gym.Wrapper):
    """CartPole that sleeps at each step. Its first step waits until all workers have started."""

    def __init__(self, folder: Path, workers: int) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.missing = folder, workers

    def step(self, action):
        if self.missing:
            (self.folder / str(os.getpid())).touch()
            while len(os.listdir(self.folder)) < self.missing:
                time.sleep(0.05)
            self.missing = 0
        time.sleep(STEP_SECONDS)
        return super().step(action)


class Meter(keras.callbacks.Callback):
    """Notes at each epoch's end: steps, seconds, batches, CPU seconds, and those in updates."""

    def __init__(self) -> None:
        super().__init__()
        self.marks, self.batches, self.learning = [], 0, 0.0
        self.started, self.learn = time.perf_counter(), Learner.learn

    def timed_learn(self, learner, actor):
        before = time.process_time()
        yield from self.learn(learner, actor)
        self.learning += time.process_time() - before

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1

    def on_epoch_end(self, epoch, logs=None):
        now = time.perf_counter() - self.started
        self.marks.append((logs["step"], now, self.batches, time.process_time(), self.learning))


def measure(name: str, env, steps: int, workers: int) -> tuple[float, np.ndarray]:
    """Returns the seconds of the first epoch, and what `Meter` counted after it."""
    agent = AGENTS[name]()
    meter = Meter()
    ray = kn.distributed.Ray(workers) if workers else None
    with mock.patch.object(Learner, "learn", lambda *both: meter.timed_learn(*both)):
        agent.fit(env, steps, steps_per_epoch=EPOCH, callbacks=[meter], workers=ray, verbose=0)
    return meter.marks[0][1], np.subtract(meter.marks[-1], meter.marks[0])


def speed_up(names: list[str]) -> None:
    print("| Agent | One worker, steps/s | Four workers | Speed-up | First epoch of four, s |")
    print("|---|---|---|---|---|")
    for name in names:
        speeds = []
        for workers in (1, 4):
            with tempfile.TemporaryDirectory() as folder:
                env = functools.partial(Slow, Path(folder), workers)
                first, (steps, seconds, *_) = measure(name, env, EPOCH * (1 + workers), workers)
            speeds.append(steps / seconds)
        one, four = speeds
        print(f"| {name} | {one:.0f} | {four:.0f} | {four / one:.1f}x | {first:.0f} |", flush=True)


def costs(names: list[str]) -> None:
    print(
        "| Agent | Steps a message | Message, ms | Its updates, ms | Learner's limit, steps/s ",
        end="",
    )
    print("| No workers, steps/s | One worker, steps/s |\n|---|---|---|---|---|---|---|")
    for name in names:
        _, (local_steps, local_seconds, *_) = measure(name, "CartPole-v1", 16 * EPOCH, 0)
        _, (steps, seconds, messages, cpu, learning) = measure(name, "CartPole-v1", 16 * EPOCH, 1)
        print(
            f"| {name} | {steps / messages:.0f} | {1e3 * (cpu - learning) / messages:.1f} "
            f"| {1e3 * learning / messages:.1f} | {steps / cpu:,.0f} "
            f"| {local_steps / local_seconds:,.0f} | {steps / seconds:,.0f} |",
            flush=True,
        )


def learning(seed: int) -> None:
    agent, started = kn.agents.ActorCritic(seed=seed), time.perf_counter()
    workers = kn.distributed.Ray(2)
    agent.fit("CartPole-v1", 300_000, steps_per_epoch=30_000, workers=workers, verbose=2)
    seconds = time.perf_counter() - started
    result = agent.evaluate("CartPole-v1", 100, seed=10_000, verbose=0)
    print(f"Seed {seed}: a return of {result['episode_return']:.1f}, after {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("speed-up", "costs", "learning"))
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--seed", type=int, default=100, help="for `learning`")
    options = parser.parse_args()
    # Ray would give workers the lowest priority, and any other process would starve them.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if options.what == "learning":
        learning(options.seed)
    else:
        {"speed-up": speed_up, "costs": costs}[options.what](options.agents)


if __name__ == "__main__":
    main()
