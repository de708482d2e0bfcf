"""Checks every agent's training, resume and export on a GPU, and times it beside the CPU.

    python benchmarks/gpu.py
    python benchmarks/gpu.py check dqn sac
    python benchmarks/gpu.py time pong-nature

With no GPU, a second logical CPU stands for it. That shows that calls follow the weights, and
nothing about a GPU. The exit status is 1 if any check fails.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import keras
import numpy as np
import origin
import tensorflow as tf

import keras_noisy as kn

#: Of 20 for perfect play. Chance gives 10.
LEAST_RETURN = 17
TIMED_SECONDS = 3


class Match(gym.Env):
    """Shows a number at each of 20 steps, and pays for naming its sign, or for repeating it."""

    def __init__(self, is_continuous=False, is_screen=False):
        self.is_continuous = is_continuous
        self.is_screen = is_screen
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_continuous else gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        if is_screen:
            self.observation_space = gym.spaces.Box(0, 255, (40, 40, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        numbers = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.number = numbers[0]
        if not self.is_screen:
            return numbers
        screen = np.zeros((40, 40, 1), np.uint8)
        column = int(20 + 18 * self.number)
        screen[:, column - 2 : column + 2] = 255
        return screen

    def step(self, action):
        if self.is_continuous:
            reward = 1 - abs(float(action[0]) - float(self.number))
        else:
            reward = float(action == (self.number > 0))
        self.steps += 1
        return self.show(), reward, False, self.steps == 20, {}


class Case(NamedTuple):
    make_agent: Callable[[], Any]
    make_env: Callable[[], gym.Env] = Match
    steps: int = 3000
    policy: str = "float32"


def own_network() -> Any:
    layers = [keras.layers.Dense(64, "gelu"), kn.layers.DuelingHead(2, noisy=True)]
    agent = kn.agents.DQN(keras.Sequential([keras.Input((2,)), *layers]), **COMMON)
    agent.compile(keras.optimizers.AdamW(1e-3))
    return agent


def maker(name: str, **arguments: Any) -> Callable[[], Any]:
    return lambda: getattr(kn.agents, name)(**COMMON | arguments)


def continuous() -> gym.Env:
    return Match(is_continuous=True)


def screens() -> gym.Env:
    return Match(is_screen=True)


def pong() -> gym.Env:
    return kn.envs.atari("ALE/Pong-v5")


COMMON = {"gamma": 0.5, "seed": 0}
EARLY = {"learning_starts": 500, "n_step": 1}
CHECKED = {
    "dqn": Case(maker("DQN")),
    "own-network": Case(own_network),
    "rainbow": Case(maker("Rainbow")),
    "posterior": Case(maker("PosteriorDQN")),
    "recurrent-dqn": Case(maker("DQN", sequence_length=4), policy="mixed_bfloat16"),
    "patches": Case(maker("DQN", **EARLY), screens),
    "nature": Case(maker("DQN", encoder="nature", **EARLY), screens),
    "naf": Case(maker("NAF"), continuous),
    "sac": Case(maker("SAC"), continuous),
    "td3": Case(maker("TD3"), continuous),
    "ppo": Case(maker("PPO"), steps=8000),
    "recurrent-ppo": Case(maker("PPO", sequence_length=4), steps=8000),
    "actor-critic": Case(maker("ActorCritic"), steps=20_000),
    "imitation": Case(lambda: kn.agents.Imitation(seed=0)),
}
# These keep the default settings, but for an early start of the updates.
SOON = {"gamma": 0.99, "learning_starts": 200}
TIMED = {
    "dqn-64": Case(maker("DQN", **SOON), steps=1024),
    "dqn-128": Case(maker("DQN", hidden_units=(128, 128), **SOON), steps=1024),
    "dqn-256": Case(maker("DQN", hidden_units=(256, 256), **SOON), steps=1024),
    "sac-64": Case(maker("SAC", **SOON), continuous, steps=512),
    "sac-256": Case(maker("SAC", hidden_units=(256, 256), **SOON), continuous, steps=512),
    "ppo-64": Case(maker("PPO"), steps=8000),
    "pong": Case(maker("DQN", **SOON), pong, steps=512),
    "pong-nature": Case(maker("DQN", encoder="nature", **SOON), pong, steps=512),
}


def train(agent: Any, case: Case, steps: int) -> None:
    if isinstance(agent, kn.agents.Imitation):
        problem = kn.Problem(case.make_env, lambda state, info: int(state[0] > 0), name="match")
        agent.fit([problem], epochs=max(1, steps // 1000), verbose=0)
    else:
        agent.fit(case.make_env(), steps, verbose=0)


def where(agent: Any) -> str:
    devices = {weight.value.device.rpartition("device:")[2] for weight in agent.weights}
    return ", ".join(sorted(devices))


def largest_difference(one: Any, other: Any) -> float:
    pairs = zip(one.network.get_weights(), other.network.get_weights(), strict=True)
    return max(float(np.abs(a - b).max()) for a, b in pairs)


def score(agent: Any, case: Case) -> float:
    return agent.evaluate(case.make_env(), episodes=10, seed=100, verbose=0)["episode_return"]


def check(case: Case, device: str, folder: Path) -> list[str]:
    """Returns a row's cells. Only the first `fit` and the loads are inside a `tf.device` block."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(case.policy)
    with tf.device(device):
        agent = case.make_agent()
        train(agent, case, case.steps)
    assert where(agent) == device, where(agent)
    learned = score(agent, case)
    assert learned >= LEAST_RETURN, learned

    agent.save(folder / "agent.keras")
    with tf.device("CPU:0"):
        on_cpu = keras.saving.load_model(folder / "agent.keras")
    assert abs(score(on_cpu, case) - learned) < 0.5
    with tf.device(device):
        resumed = keras.saving.load_model(folder / "agent.keras")
    updates = agent.updates
    train(agent, case, 500)
    train(resumed, case, 500)
    assert resumed.updates == agent.updates > updates
    difference = largest_difference(agent, resumed)
    assert score(resumed, case) >= LEAST_RETURN

    # Each export is run in its own runtime, and compared with `act`.
    with contextlib.redirect_stdout(io.StringIO()):
        agent.export(folder / "policy")
        agent.export(folder / "policy.onnx", format="onnx")
        agent.export(folder / "policy.tflite", format="litert")
    lines = kn.agents.Summary(agent).describe()
    runs = [lines[name].partition(",")[0] for name in ("Acts with", "Learns with")]
    return [f"{learned:.1f}", f"{difference:.1g}" if difference else "Same bits", "3 of 3", *runs]


def steps_per_second(case: Case, device: str) -> float:
    with tf.device(device):
        agent = case.make_agent()
        train(agent, case, case.steps)
    env = case.make_env()
    steps = 0
    start = time.perf_counter()
    while time.perf_counter() - start < TIMED_SECONDS:
        agent.fit(env, 2 * case.steps, verbose=0)
        steps += 2 * case.steps
    return steps / (time.perf_counter() - start)


def compare(case: Case, device: str, folder: Path) -> list[str]:
    keras.config.set_dtype_policy(case.policy)
    speeds = [steps_per_second(case, each) for each in ("CPU:0", device)]
    agent = case.make_agent()
    agent.build_for(case.make_env())
    return [*(f"{speed:,.0f}" for speed in speeds), where(agent)]


def run_table(header: str, run: Callable[..., list[str]], cases: dict, device: str) -> bool:
    """Prints a row for each case, and returns whether all of them passed."""
    print(f"\n{header}\n|{'---|' * (header.count('|') - 1)}", flush=True)
    has_passed = True
    for name, case in cases.items():
        try:
            with tempfile.TemporaryDirectory() as folder:
                cells = run(case, device, Path(folder))
        except Exception as error:
            traceback.print_exc()
            cells = [f"FAILED: {error!r:.200}"]
            has_passed = False
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return has_passed


def other_device() -> tuple[str, str]:
    """Returns the device to try, and its description."""
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        tf.config.experimental.set_memory_growth(gpus[0], True)
        return "GPU:0", tf.config.experimental.get_device_details(gpus[0])["device_name"]
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return "CPU:1", "no GPU"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=["check", "time"])
    parser.add_argument("names", nargs="*", help=f"of {[*CHECKED, *TIMED]}")
    options = parser.parse_args()
    device, description = other_device()
    print(f"{origin.commit()}, {origin.processor()}, {description}")
    passes = []
    if options.part != "time":
        header = "| Agent | Return, of 20 | Resumed weights | Exports | Acts with | Learns with |"
        cases = {name: CHECKED[name] for name in options.names or CHECKED}
        passes.append(run_table(header, check, cases, device))
    if options.part != "check":
        header = f"| Agent | Steps/s on CPU:0 | On {device} | With no `tf.device`, it takes |"
        cases = {name: TIMED[name] for name in options.names or TIMED}
        passes.append(run_table(header, compare, cases, device))
    sys.exit(0 if all(passes) else 1)


if __name__ == "__main__":
    main()
