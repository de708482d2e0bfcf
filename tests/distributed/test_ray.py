"""Training on a real Ray that is already running. Each worker takes seconds to start."""

import os
import signal
import time

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy.distributed import _pool
from keras_noisy.distributed._ray import connected
from tests import helpers
from tests.agents.corridor import Corridor, data_of, student, to_goal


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


def test_a_pool_from_start_to_end(local_ray, monkeypatch):
    class Threads:
        """Unpickles as the thread count, which a worker sets along with its devices."""

        def __reduce__(self):
            return tf.config.threading.get_intra_op_parallelism_threads, ()

    class Odd(Exception):
        """It cannot be unpickled."""

        def __init__(self, door, floor):
            super().__init__(f"door {door} on floor {floor}")

    class Runner:
        def __init__(self, calls=np.zeros(99_999), threads=Threads()):  # noqa: B008
            self.calls = calls
            self.threads = threads

        def run(self, method):
            self.calls += 1
            return getattr(self, method)()

        def report(self):
            return self.calls, self.threads

        def fail(self):
            raise KeyError("no such door")

        def fail_oddly(self):
            raise Odd(1, 2)

        def die(self):
            os._exit(1)

    def call(method):
        pool.submit(0, method)
        return pool.wait()

    with kn.distributed.Ray(1).open_pool(Runner) as pool:
        for count in (1, 2):
            calls, threads = call("report").value
            assert (calls[0], calls.flags.writeable, threads) == (count, True, 1)
        with pytest.raises(KeyError, match=r"(?s)in fail.*no such door"):
            call("fail")
        with pytest.raises(RuntimeError, match="Odd: door 1 on floor 2"):
            call("fail_oddly")
        with pytest.warns(RuntimeWarning, match="0 died, and is replaced: .*(exit|unexpectedly)"):
            assert call("die") == (0, None, True)
        assert pool.idle == [0]
        calls, _ = call("report").value
        assert calls[0] == 1
        monkeypatch.setattr(_pool, "_MOST_DEATHS", 1)
        with pytest.raises(RuntimeError, match="times in a row"):
            call("die")
    assert local_ray.is_initialized()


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
    assert processes(tmp_path) == [False] * 3 and local_ray.is_initialized()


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


def test_a_stuck_problem_holds_up_no_other_and_reports_late(local_ray, tmp_path):
    gate, caller = tmp_path / "gate", os.getpid()

    class Unregistered(keras.layers.Dense):
        pass

    def gated(observation, info):
        assert os.getpid() != caller
        while gate.exists():
            time.sleep(0.02)
        return to_goal(observation, info)

    def steer(epoch, logs):
        """Blocks the slow teacher after the first epoch, and frees it after the fourth."""
        seen.append({name: entry["counts"][0] for name, entry in data_of(agent).items()})
        if epoch == 0:
            gate.touch()
        elif epoch == 3:
            gate.unlink()
        agent.stop_training = seen[-1]["slow"] > 1

    head = Unregistered(3, kernel_initializer="zeros")
    agent = student(keras.Sequential([keras.Input((2,)), head]))
    seen = []
    goals = {"slow": 2, "left": -2, "far": 3}
    trained = kn.agents.DQN(helpers.linear([0, 1, 0], inputs=2))
    trained.build_for(Corridor())
    teachers = {"slow": gated, "left": to_goal, "far": trained}
    problems = [kn.Problem(Corridor(goals[name]), teachers[name], name=name) for name in goals]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=steer)
    workers = kn.distributed.Ray(2)
    logs = agent.fit(problems, epochs=500, workers=workers, callbacks=[callback], verbose=0).history
    assert seen[0] == {"slow": 1, "left": 1, "far": 1}
    assert seen[3]["slow"] == 1 and seen[3]["left"] > 2 and seen[-1]["slow"] > 1
    assert logs["success_rate/left"][-1] == 1  # So the workers got the new weights.


def test_what_cannot_work_is_refused_at_once(local_ray):
    agent = kn.agents.PPO(hidden_units=8)
    with pytest.raises(ValueError, match="this Ray has 2"):
        fit(agent, "CartPole-v1", 100, 3)
    with pytest.raises(ValueError, match="already connected"):
        agent.fit("CartPole-v1", 100, workers=kn.distributed.Ray(1, "127.0.0.1:1"), verbose=0)
    with connected(1, local_ray.get_runtime_context().gcs_address) as ray:
        assert ray is local_ray
    with open(__file__) as file, pytest.raises(TypeError, match="cannot be pickled"):
        generator = (line for line in file)
        fit(agent, lambda: generator and gym.make("CartPole-v1"), 100, 1)
