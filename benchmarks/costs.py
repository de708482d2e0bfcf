"""What logging, priorities, saving and scale cost. Run nothing else on the machine meanwhile.

    python benchmarks/costs.py logging priorities saving long-run scale sweep
    python benchmarks/costs.py exploration interact overlap update

Speeds are ratios of runs that take turns in one process.
"""

import gc
import statistics
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
import psutil

import keras_noisy as kn
from keras_noisy.learning import Learner

ENV = "CartPole-v1"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speeds(runs: dict[str, Callable[[int], object]], steps: int, rounds: int) -> dict[str, float]:
    """Returns each run's median steps per second."""
    times = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            times[name].append(seconds(lambda run=run: run(steps)))
    return {name: steps / statistics.median(values[1:]) for name, values in times.items()}


def fitting(agent: kn.agents.Agent, **arguments: object) -> Callable[[int], object]:
    return lambda steps: agent.fit(ENV, steps, verbose=0, **arguments)


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def filled(replay: kn.replay.Uniform, env: object = ENV) -> kn.agents.DQN:
    agent, rng = (
        kn.agents.DQN(replay=replay, hidden_units=(64, 64), seed=0),
        np.random.default_rng(0),
    )
    agent.build_for(env)
    shape, rows = agent.network.input.shape[1:], replay.capacity // 100
    for _ in range(100):
        states = rng.normal(size=(2, rows, *shape)) / 10
        replay.add(
            kn.Transition(
                states[0],
                rng.integers(2, size=rows),
                rng.random(rows),
                np.full(rows, 0.9),
                states[1],
            )
        )
    return agent


class Timed(kn.callbacks.NoisyTensorBoard):
    """Keeps the seconds of its calls in each epoch, by the clock and of its thread's CPU."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.calls: list[float] = []
        self.cpu_calls: list[float] = []

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(0.0)
        self.cpu_calls.append(0.0)
        self._timed(super().on_epoch_begin, epoch, logs)

    def on_layer_logs(self, measure):
        self._timed(super().on_layer_logs, measure)

    def on_epoch_end(self, epoch, logs=None):
        self._timed(super().on_epoch_end, epoch, logs)

    def _timed(self, hook, *arguments):
        start = time.thread_time()
        self.calls[-1] += seconds(lambda: hook(*arguments))
        self.cpu_calls[-1] += time.thread_time() - start


def logging(folder: str) -> None:
    agent, callback = kn.agents.DQN(seed=0), Timed(folder)
    runs = {"without": fitting(agent), "with": fitting(agent, callbacks=[callback])}
    speed = speeds(runs, 20_000, rounds=7)
    share = statistics.median(callback.calls) * speed["with"] / 2000
    cpu = 1e3 * statistics.median(callback.cpu_calls)
    print(
        f"- With `NoisyTensorBoard`, DQN keeps {speed['with'] / speed['without']:.0%} of its "
        f"speed. The callback's calls take {share:.1%} of the run, and {cpu:.1f} ms of CPU an "
        f"epoch. Its first epoch takes {callback.calls[0]:.1f} s, for the graph."
    )
    # An old callback and a new one take turns, since the machine's speed drifts.
    old, new = Timed(f"{folder}/old"), Timed(f"{folder}/new")
    agent.fit(ENV, 990, steps_per_epoch=1, callbacks=[old], verbose=0)
    for pair in ([old, new], [new, old]):
        agent.fit(ENV, 10, steps_per_epoch=1, callbacks=pair, verbose=0)
    early, late = (1e3 * statistics.median(each.calls[-20:]) for each in (new, old))
    print(f"- That callback's 10th call takes about {early:.0f} ms, its 1,000th {late:.0f} ms.")


def exploration(_: str) -> None:
    others = kn.agents.DQN().default_exploration()[:-1]
    runs = {
        "with": fitting(kn.agents.DQN(seed=0)),
        "without": fitting(kn.agents.DQN(exploration=others, average_updates=None, seed=0)),
    }
    speed = speeds(runs, 20_000, rounds=7)
    share = speed["with"] / speed["without"]
    print(f"- With `Novelty` and the average of its weights, DQN keeps {share:.0%} of its speed.")


def priorities(_: str) -> None:
    replays = {
        "uniform 1M": kn.replay.Uniform(10**6),
        "prioritized 1M": kn.replay.Prioritized(10**6),
        "prioritized 100k": kn.replay.Prioritized(10**5),
    }
    speed = speeds({name: fitting(filled(replay)) for name, replay in replays.items()}, 4096, 5)
    for other in ("uniform 1M", "prioritized 100k"):
        share = speed["prioritized 1M"] / speed[other]
        print(f"- A prioritized replay of 1M gives {share:.0%} of the speed of {other}.")


def saving(folder: str) -> None:
    space = gym.spaces.Box(-1, 1, (500,))
    agent = filled(
        kn.replay.Uniform(250_000),
        gym.wrappers.TransformObservation(gym.make(ENV), lambda _: space.sample(), space),
    )
    for save, name in ((agent.save, "agent.keras"), (agent.save_weights, "agent.weights.h5")):
        before = peak = megabytes()
        writer = threading.Thread(target=save, args=(f"{folder}/{name}",))
        writer.start()
        while writer.is_alive():
            peak = max(peak, megabytes())
            time.sleep(0.002)
        print(f"- Saving a replay of 1 GB as `{name}` takes {peak - before:.0f} MB more memory.")
        kn.agents.DQN().load_weights(f"{folder}/{name}")


def long_run(_: str) -> None:
    memory = []
    watcher = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: memory.append(megabytes()))
    agent = kn.agents.DQN(updates_per_step=0.125, seed=0)
    logs = agent.fit(
        ENV, 2_000_000, num_envs=8, steps_per_epoch=20_000, callbacks=[watcher], verbose=0
    ).history
    full, speed = agent.replay.capacity // 20_000, logs["steps_per_second"]
    fifths = "; ".join(f"{np.median(part):,.0f}" for part in np.split(np.array(speed), 5))
    print(
        f"- A run of 2M steps, on 8 environments with an update in 8 steps, has {memory[full]:,.0f}"
        f" MB once its replay is full, and {memory[-1]:,.0f} MB at its end. Its fifths run at "
        f"{fifths} steps/s."
    )
    tenth = sum(1 / value for value in speed[:10])
    print(f"- Ten times the steps take {sum(1 / value for value in speed) / tenth:.1f}x the time.")


def scale(_: str) -> None:
    runs = {count: fitting(kn.agents.DQN(seed=0), num_envs=count) for count in (4, 40)}
    speed = speeds(runs, 4000, 3)
    ratio = 10 * speed[4] / speed[40]
    print(f"- Ten times the environments, and so the steps, take {ratio:.1f}x the time.")
    agents, sizes = {}, []
    for capacity in (10**6, 10**7):
        agents[capacity] = agent = filled(kn.replay.Uniform(capacity))
        sizes.append(sum(column.nbytes for column in agent.replay.get_state()["columns"].values()))
    speed = speeds({capacity: fitting(agent) for capacity, agent in agents.items()}, 4000, 3)
    print(
        f"- Ten times the capacity takes {speed[10**6] / speed[10**7]:.2f}x the time, and "
        f"{sizes[1] / sizes[0]:.1f}x the replay's memory."
    )


def sweep(_: str) -> None:
    """Trains and drops 30 default agents, with other seeds, discounts and learning rates."""
    sizes, started = [], time.process_time()
    for run in range(30):
        agent = kn.agents.DQN(gamma=0.99 - run / 1000, seed=run)
        agent.build_for(ENV)
        agent.compile()
        agent.optimizer.learning_rate = 1e-3 * (1 + run / 30)
        agent.fit(ENV, 1200, verbose=0)
        del agent
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(
        f"- A sweep of 30 default agents has {sizes[0]:,.0f} MB after the first, and "
        f"{sizes[-1]:,.0f} MB after the last. It takes {time.process_time() - started:.0f} CPU s."
    )


def interact(_: str) -> None:
    def drive(agent, env, steps: int) -> None:
        observation, _ = env.reset(seed=0)
        with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
            for _ in range(steps):
                observation, reward, terminated, truncated, _ = env.step(run.act(observation))
                run.observe(reward, observation, terminated, truncated)
                if terminated or truncated:
                    observation, _ = env.reset()

    for name, task, steps in (
        ("DQN", ENV, 6000),
        ("PPO", ENV, 12_000),
        ("SAC", "Pendulum-v1", 1000),
    ):
        agent, env = getattr(kn.agents, name)(seed=0), gym.make(task)
        agent.fit(env, 2200, verbose=0)
        turns = partial(agent.fit, env, steps, verbose=0), partial(drive, agent, env, steps)
        ratios = sorted(seconds(turns[0]) / seconds(turns[1]) for _ in range(5))
        print(
            f"- With `interact`, {name} has {ratios[2]:.0%} of `fit`'s speed "
            f"({ratios[0]:.0%} to {ratios[-1]:.0%})."
        )


def overlap(_: str) -> None:
    """On an environment that sleeps as long as its share of the updates takes."""
    agents = {flag: kn.agents.SAC(learning_starts=0, seed=0) for flag in (False, True)}
    for flag, agent in agents.items():
        agent.compile(overlap=flag)
        agent.fit("Pendulum-v1", 200, verbose=0)
    pause = seconds(lambda: agents[False].fit("Pendulum-v1", 1000, verbose=0)) / 1000
    slow = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda x: time.sleep(pause) or x)
    turns = [partial(agent.fit, slow, 2000, verbose=0) for agent in agents.values()]
    ratios = sorted(seconds(turns[0]) / seconds(turns[1]) for _ in range(3))
    print(
        f"- On an environment that sleeps {1e3 * pause:.1f} ms a step, as long as SAC's update, "
        f"overlap gives {ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})."
    )


def update(_: str) -> None:
    """The default DQN's update, beside the time that its multiplications alone would take."""
    agent = kn.agents.DQN(seed=0)
    agent.compile(overlap=False)
    agent.fit(ENV, 3000, verbose=0)
    spent, learn = [], Learner.update

    def timed(*arguments):
        start, results = time.perf_counter(), learn(*arguments)
        spent.append((time.perf_counter() - start) / len(results["loss"]))
        return results

    with mock.patch.object(Learner, "update", timed):
        agent.fit(ENV, 20_000, verbose=0)
    kernels = [w for w in agent.network.trainable_weights if w.ndim == 2 and "sigma" not in w.name]
    # Three forward passes, and a backward one that costs two. A product is two operations.
    operations = 5 * 2 * agent.batch_size * sum(np.prod(kernel.shape) for kernel in kernels)
    a = np.ones((64, 64), np.float32)
    product = min(timeit.repeat(lambda: a @ a, number=1000, repeat=20)) / 1000
    rate = 2 * 64**3 / product
    print(
        f"- The default DQN's update takes {1e6 * statistics.median(spent):.0f} µs. Its matrix "
        f"products are {operations / 1e6:.1f} million operations, or {1e6 * operations / rate:.0f} "
        f"µs at the {rate / 1e9:.0f} billion a second that NumPy reaches on 64 x 64 matrices."
    )


PARTS = {
    "logging": logging,
    "exploration": exploration,
    "priorities": priorities,
    "saving": saving,
    "long-run": long_run,
    "scale": scale,
    "sweep": sweep,
    "interact": interact,
    "overlap": overlap,
    "update": update,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[part](temporary)
