"""Workers on environments and in processes that were not made for them."""

import os

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy.distributed._ray import connected


def test_a_worker_may_write_to_its_arrays_and_gets_them_once_the_gpu_is_hidden(local_ray):
    class Threads:
        """Unpickles as the thread count, which a worker sets along with its devices."""

        def __reduce__(self):
            return tf.config.threading.get_intra_op_parallelism_threads, ()

    class Worker:
        def __init__(self, state=np.zeros(99_999), threads=Threads()):  # noqa: B008
            state += 1
            self.seen = state.sum(), threads

        def report(self):
            return self.seen

        def fail(self):
            class Odd(Exception):
                def __init__(self, door, floor):
                    super().__init__(f"door {door} on floor {floor}")

            raise Odd(1, 2)

        def die(self):
            os._exit(1)

    with kn.distributed.Ray(1)._pool(lambda _: Worker()) as pool:
        pool.submit(0, "report")
        assert pool.wait().value == (99_999, 1)
        pool.submit(0, "fail")
        with pytest.raises(RuntimeError, match="Odd: door 1 on floor 2"):
            pool.wait()
        pool.submit(0, "die")
        with pytest.warns(RuntimeWarning, match="is replaced: .*(exit|died unexpectedly)"):
            assert pool.wait().lost


def test_a_problem_that_the_script_registered_is_known_on_a_worker(local_ray, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Mine-v0", gym.spec("CartPole-v1").entry_point)
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    problem = kn.Problem("Mine-v0", lambda state, info: -model(state[None]).numpy()[0])
    agent = kn.agents.Imitation(hidden_units=2, rollouts_per_epoch=1, batches_per_epoch=1)
    agent.compile(jit_compile=False)
    history = agent.fit(problem, epochs=1, workers=kn.distributed.Ray(1), verbose=0)
    assert history.history["dataset_size/Mine-v0"][0] > 5


def test_the_running_ray_is_known_by_its_hosts_name(local_ray):
    port = int(local_ray.get_runtime_context().gcs_address.rpartition(":")[2])
    with connected(1, f"localhost:{port}") as ray:
        assert ray is local_ray
    with (
        pytest.raises(ValueError, match="already connected"),
        connected(1, f"localhost:{port + 1}"),
    ):
        pass
