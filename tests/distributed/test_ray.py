"""Training on a real Ray that is already running. Each worker takes seconds to start."""

import os
import signal
import time

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn


def match(folder, at_step=lambda step: None):
    """Returns a class that pays for naming the bit it shows, and notes each process it runs in."""
    caller = os.getpid()

    class Match(gym.Env):
        observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
        steps = 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.bit = self.np_random.integers(2)
            return np.array([2 * self.bit - 1], np.float32), {}

        def step(self, action):
            assert os.getpid() != caller
            if not self.steps:
                (folder / f"{os.getpid()}.pid").touch()
            self.steps += 1
            at_step(self.steps)
            return np.zeros(1, np.float32), float(action == self.bit), True, False, {}

    return Match


def processes(folder):
    """Returns whether each process that stepped an environment still runs."""

    def runs(pid):
        try:
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0] not in "ZX"
        except (FileNotFoundError, ProcessLookupError):
            return False

    pids = [path.stem for path in folder.glob("*.pid")]
    for _ in range(300):  # Ray counts a worker as dead a moment before its process has ended.
        if not any(map(runs, pids)):
            break
        time.sleep(0.1)
    return list(map(runs, pids))


def fit(agent, env, steps, workers, **arguments):
    agent.compile(keras.optimizers.Adam(0.03), jit_compile=False)
    workers = kn.distributed.Ray(workers)
    return agent.fit(env, steps, steps_per_epoch=500, workers=workers, verbose=0, **arguments)


def test_actor_critic_learns_asynchronously(local_ray, tmp_path):
    agent = kn.agents.ActorCritic(hidden_units=8, rollout_steps=20, seed=0)
    logs = fit(agent, match(tmp_path), 2000, 2).history
    assert (agent.env_steps, agent.updates) == (2000, 100)
    assert logs["episode_return"][-1] > 0.9
    assert processes(tmp_path) == [False, False] and local_ray.is_initialized()


def test_ppo_finishes_although_a_worker_is_killed(local_ray, tmp_path):
    def die_once(step):
        if step == 120:
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    agent = kn.agents.PPO(hidden_units=8, rollout_steps=100, target_kl=None, seed=0)
    with pytest.warns(RuntimeWarning, match="died, and is replaced"):
        logs = fit(agent, match(tmp_path, die_once), 1000, 2).history
    assert (agent.env_steps, agent.updates) == (1000, 100)
    assert logs["episode_return"][-1] > 0.9
    assert processes(tmp_path) == [False] * 3


def test_dqn_is_fed_until_its_environment_raises(local_ray, tmp_path):
    """The network is a local subclass, and only the caller has registered the environment."""

    def jam(step):
        if step > 2000:
            raise OSError("the door is jammed")

    class Network(keras.Model):
        def __init__(self, head):
            super().__init__()
            self.scale, self.head = keras.layers.Lambda(lambda x: 2 * x), head

        def call(self, x):
            return self.head(self.scale(x))

    agent = kn.agents.DQN(
        Network(keras.layers.Dense(2, kernel_initializer="zeros")),
        exploration=kn.exploration.EpsilonGreedy([(0, 1), (500, 0)]),
        learning_starts=100,
        updates_per_step=0.25,
        seed=0,
    )
    gym.register("JammedMatch-v0", match(tmp_path, jam))
    try:
        with pytest.raises(OSError, match=r"(?s)in step.*in jam.*the door is jammed"):
            fit(agent, "JammedMatch-v0", 5000, 1)
    finally:
        del gym.registry["JammedMatch-v0"]
    assert 2000 - 256 <= len(agent.replay) == agent.env_steps <= 2000
    assert 0 <= (agent.env_steps - 100) // 4 - agent.updates < 64
    assert agent.history.history["episode_return"][2] > 0.9
    assert processes(tmp_path) == [False]


def test_ctrl_c_ends_a_worker_that_is_stuck(local_ray, tmp_path):
    caller = os.getpid()

    def interrupt_and_hang(step):
        os.kill(caller, signal.SIGINT)
        while True:
            signal.pause()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(kn.agents.PPO(hidden_units=8), match(tmp_path, interrupt_and_hang), 100, 1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert processes(tmp_path) == [False]


def test_what_cannot_work_is_refused_at_once(local_ray):
    agent = kn.agents.PPO(hidden_units=8)
    with pytest.raises(ValueError, match="this Ray has 2"):
        fit(agent, "CartPole-v1", 100, 3)
    with pytest.raises(ValueError, match="already connected"):
        agent.fit("CartPole-v1", 100, workers=kn.distributed.Ray(1, "127.0.0.1:1"), verbose=0)
    with open(__file__) as file, pytest.raises(TypeError, match="cannot be pickled"):
        generator = (line for line in file)
        fit(agent, lambda: generator and gym.make("CartPole-v1"), 100, 1)
