"""Ray starts only where it can reach nothing. Run these tests through `.ci/in-namespace`."""

import os
import socket
import sys

import pytest

from tests.helpers import ROOT


def pytest_itemcollected(item):
    if "ray_allowed" in item.fixturenames:
        item.add_marker("starts_ray")


@pytest.fixture(scope="session")
def ray_allowed(tmp_path_factory):
    """Lets a test start Ray, in this process or another."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        reason = f"Ray tests need loopback as the only interface, and there are {interfaces}."
        if os.environ.get("KERAS_NOISY_REQUIRE_RAY") == "1":
            pytest.fail(reason)
        pytest.skip(f"{reason} Use .ci/in-namespace.")
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # Workers import the tests.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray reads the first of those when it is imported, which another test may have done.
        constants = sys.modules.get("ray._private.ray_constants")
        if constants is not None:
            patch.setattr(constants, "ENABLE_RAY_CLUSTER", False)
        yield


@pytest.fixture(scope="module")
def local_ray(ray_allowed):
    """The `ray` module, connected to a Ray of two CPUs that a module's tests share."""
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, logging_level="WARNING")
    yield ray
    ray.shutdown()
