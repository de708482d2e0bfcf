"""Tiny environments, networks and readers that many tests use."""

import dataclasses
import gc
import resource
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator, ScalarEvent
from tensorflow import make_ndarray

import keras_noisy as kn

ROOT = Path(__file__).parent.parent

if "Taxi-v4" not in gym.registry:  # An older Gymnasium has the same task as v3.
    gym.registry["Taxi-v4"] = dataclasses.replace(gym.spec("Taxi-v3"), id="Taxi-v4")


def seed_keras(seed=0):
    """Seeds Python, NumPy and Keras, and leaves TensorFlow's own seed alone.

    Keras's random ops do not read TensorFlow's seed. Setting it would empty TensorFlow's cache of
    prepared functions, and an agent that tests share would have to prepare its own again.
    """
    with mock.patch("tensorflow.random.set_seed"):
        keras.utils.set_random_seed(seed)


def slow_but_for(quick_names, names):
    """Returns `names` as parameters of a test. `make test` runs it on `quick_names` alone."""
    return [
        name if name in quick_names else pytest.param(name, marks=pytest.mark.slow)
        for name in names
    ]


class Counter(gym.Env):
    """Shows its step number, and pays `reward(step)`. It ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncates=False, reward=lambda step: 1.0, masked=False):
        self.length = length
        self.truncates = truncates
        self.reward = reward
        self.masked = masked
        self.total = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), self.info()

    def step(self, action):
        self.count += 1
        self.total += 1
        over = self.count >= self.length
        reward = self.reward(self.total)
        return (
            self.observe(),
            reward,
            over and not self.truncates,
            over and self.truncates,
            self.info(),
        )

    def observe(self):
        return np.array([self.count], np.float32)

    def info(self):
        return {"action_mask": np.eye(2, dtype=np.int8)[self.count % 2]} if self.masked else {}

    def close(self):
        self.closed = True


class Random(gym.Env):
    """Emits random members of any space, and insists on valid actions."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.2, False, {}


def network(inputs=4, actions=2, *middle):
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            kn.layers.NoisyDense(8, "relu", name="hidden"),
            *middle,
            kn.layers.DuelingHead(actions, noisy=True, name="head"),
        ]
    )


def linear(bias, inputs=1):
    """A network whose Q-values start as `bias` for every observation."""
    start = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(bias)}
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(len(bias), **start)])


def quick(agent_class=kn.agents.DQN, *args, optimizer=None, burst=4, jit=False, **settings):
    """An agent that starts to learn at once, and skips XLA's compile time."""
    agent = agent_class(*args, **{"learning_starts": 8, "batch_size": 8, "seed": 0} | settings)
    agent.compile(optimizer, steps_per_execution=burst, jit_compile=jit)
    return agent


def stored(agent):
    """Returns the replay's columns, oldest slot first."""
    return agent.replay.get_state()["columns"]


def assert_same(first, second):
    """Compares nested states bit for bit."""
    keras.tree.assert_same_structure(first, second)
    for (path, a), b in zip(
        keras.tree.flatten_with_path(first), keras.tree.flatten(second), strict=True
    ):
        np.testing.assert_array_equal(a, b, err_msg=str(path))


class Events(EventAccumulator):
    """Shows what `tf.summary` wrote, which is tensors, under the kinds that TensorBoard shows."""

    def Tags(self):
        tags = super().Tags()
        for kind in ("scalars", "histograms"):
            own = [
                x
                for x in tags["tensors"]
                if self.SummaryMetadata(x).plugin_data.plugin_name == kind
            ]
            tags[kind] = [*tags[kind], *own]
        return tags

    def Scalars(self, tag):
        old = super().Scalars(tag) if tag in self.scalars.Keys() else []
        new = self.Tensors(tag) if tag in self.tensors.Keys() else []
        return old + [ScalarEvent(0, x.step, make_ndarray(x.tensor_proto).item()) for x in new]


def events(log_dir):
    return Events(str(log_dir), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()


def run_python(code, *arguments, **options):
    """Runs `code` in a new process, and returns what it printed."""
    # The child collects garbage as seldom as this process does, which speeds up its imports.
    preamble = f"import gc; gc.set_threshold{gc.get_threshold()}\n"
    result = subprocess.run(
        [sys.executable, "-c", preamble + code, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


class FileSizeLimit:
    """Makes writes past a size fail, as on a full disk, at most until the block ends."""

    def __enter__(self):
        self.before = resource.getrlimit(resource.RLIMIT_FSIZE)
        return self

    def set(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, self.before[1]))

    def lift(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.before)

    def __exit__(self, *_):
        self.lift()
