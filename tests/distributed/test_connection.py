"""Starting a Ray, and joining one. No Ray is running when these tests begin."""

import os
import signal
import subprocess
import sys

import keras
import pytest

import keras_noisy as kn
from keras_noisy.distributed._ray import connected
from tests.distributed.test_ray import match, processes

CLUSTER = """
import sys, ray
context = ray.init(address="local", num_cpus=1, include_dashboard=False, logging_level="ERROR")
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.readline()
print("cpus", ray.cluster_resources()["CPU"], flush=True)
ray.shutdown()
"""


def test_a_ray_that_it_starts_is_stopped_and_leaves_the_users_handlers(ray_allowed, request):
    before = signal.signal(signal.SIGTERM, max), sys.excepthook, print
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before[0]))
    with pytest.raises(KeyboardInterrupt), connected(3, None) as ray:
        assert ray.cluster_resources()["CPU"] == 3
        raylet = ray.get(ray.remote(lambda: os.getppid()).remote())
        assert os.path.exists(f"/proc/{raylet}")
        assert signal.getsignal(signal.SIGTERM) is max
        assert "dashboard" not in ray._private.worker._global_node.all_processes
        raise KeyboardInterrupt
    assert (signal.getsignal(signal.SIGTERM), sys.excepthook, print) == (max, *before[1:])
    assert not ray.is_initialized() and not os.path.exists(f"/proc/{raylet}")


def test_a_ray_of_another_process_is_joined_and_left_running(ray_allowed, monkeypatch, tmp_path):
    import ray

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
        agent = kn.agents.ActorCritic(hidden_units=8, rollout_steps=20, seed=0)
        agent.compile(keras.optimizers.Adam(0.03), jit_compile=False)
        workers = kn.distributed.Ray(1, address)
        logs = agent.fit(match(tmp_path), 2000, steps_per_epoch=500, workers=workers, verbose=0)
        assert (agent.env_steps, agent.updates) == (2000, 100)
        assert logs.history["episode_return"][-1] > 0.9  # The worker's gradients were applied.
        assert processes(tmp_path) == [False] and not ray.is_initialized()
        monkeypatch.setenv("RAY_ADDRESS", address)  # As in a Ray job.
        with connected(1, None):
            assert ray.get_runtime_context().gcs_address == address
        assert "cpus 1.0" in cluster.communicate("\n")[0]


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\]"), connected(1, None):
        pass
