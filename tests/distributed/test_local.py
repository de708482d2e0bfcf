"""What a local Ray is started with. `ray.init` is replaced here, so no Ray starts."""

import os
from unittest import mock

import pytest
import ray
import requests
from ray._private import node, ray_constants, services
from ray._private.accelerators import TPUAcceleratorManager
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

from keras_noisy.distributed._ray import connected

LOOPBACK_SETTING = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
NETWORK_ADDRESS = "192.0.2.7"


class Stop(Exception):
    pass


@pytest.fixture(autouse=True)
def a_users_ray(monkeypatch):
    """Ray as a user on Linux has imported it, with every way out of the process intercepted."""
    for name in (LOOPBACK_SETTING, "RAY_USAGE_STATS_ENABLED", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: NETWORK_ADDRESS)
    monkeypatch.setattr(services, "start_ray_process", mock.Mock(side_effect=Stop))
    monkeypatch.setattr(requests, "get", mock.Mock(side_effect=requests.ConnectionError))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=Stop))
    monkeypatch.setattr(ray, "shutdown", mock.Mock())


def during_init(look, address=None):
    """Returns what `look` does with the arguments of `ray.init`, at the time of that call."""

    def init(**arguments):
        raise Stop(look(arguments))

    ray.init.side_effect = init
    with pytest.raises(Stop) as stopped, connected(1, address):
        pass
    return stopped.value.args[0]


def addresses(_):
    return ray.util.get_node_ip_address(), os.environ.get(LOOPBACK_SETTING)


def test_it_is_on_loopback_and_a_later_join_is_not():
    before = dict(os.environ)
    assert during_init(addresses) == ("127.0.0.1", "0")
    assert during_init(lambda _: os.environ["HOME"]) == before["HOME"]
    assert during_init(lambda _: os.environ["RAY_USAGE_STATS_ENABLED"]) == "0"
    assert dict(os.environ) == before
    assert during_init(addresses, address="auto") == (NETWORK_ADDRESS, None)


def test_the_server_that_asks_for_cloud_metadata_is_not_started():
    def start_api_server(_):
        head = mock.MagicMock(all_processes={})
        head.get_log_file_names.return_value = None, None
        head._ray_params.dashboard_host = "127.0.0.1"
        head._ray_params.dashboard_port = None
        node.Node.start_api_server(head, include_dashboard=False, raise_on_failure=False)
        return services.start_ray_process.call_count

    assert during_init(start_api_server) == 0
    assert start_api_server(None) == 1  # Afterwards, Ray is as it was.


def test_a_tpu_is_not_looked_up(monkeypatch):
    def resolve(arguments):
        spec = ResourceAndLabelSpec(num_gpus=0, resources=arguments.get("resources"))
        spec.resolve(is_head=True, node_ip_address="127.0.0.1")
        return requests.get.call_count

    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    assert during_init(resolve) == 0
    assert resolve({}) > 0


@pytest.mark.parametrize("change", ["a name is gone", "the setting has no effect"])
def test_a_ray_that_cannot_be_confined_is_not_started(monkeypatch, change):
    if change == "a name is gone":
        monkeypatch.delattr(services, "start_api_server")
    else:
        monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: NETWORK_ADDRESS)
    with pytest.raises(RuntimeError, match="call `ray.init` yourself"), connected(1, None):
        pass
    assert not ray.init.called
    assert ray_constants.ENABLE_RAY_CLUSTER
    assert LOOPBACK_SETTING not in os.environ
