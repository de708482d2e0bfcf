"""Starts a Ray that listens on loopback alone and makes no outbound request."""

import contextlib
import ipaddress
import operator
import os
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

# The processes that Ray starts inherit these. The first binds every port to loopback.
_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def start_local_ray(ray: ModuleType, num_cpus: int) -> None:
    """Starts it and connects to it. A later `ray.init` finds Ray's settings as they were.

    Raises:
        RuntimeError: If this version of Ray cannot be confined. Nothing has started then.
    """
    with _confined(ray):
        ray.init(
            address="local",
            # Ray's CPUs are only a count, so slow environments can have more workers than cores.
            num_cpus=num_cpus,
            # If Ray detects a TPU, it asks a metadata address for the TPU's type.
            resources={"TPU": 0},
            include_dashboard=False,
            logging_level="WARNING",
        )


@contextlib.contextmanager
def _confined(ray: ModuleType) -> Iterator[None]:
    """Replaces two of Ray's internal names, since `ray.init` has no argument for either."""
    replacements = {
        # Ray read the first variable of `_ENVIRONMENT` into this when it was imported.
        "_private.ray_constants.ENABLE_RAY_CLUSTER": False,
        # Even with no dashboard and no statistics, this server asks metadata addresses which cloud
        # it runs on. Workers do not use it.
        "_private.services.start_api_server": _no_api_server,
    }
    with contextlib.ExitStack() as stack:
        for path, replacement in replacements.items():
            module_path, _, name = path.rpartition(".")
            try:
                module = operator.attrgetter(module_path)(ray)
                stack.enter_context(mock.patch.object(module, name, replacement))
            except AttributeError:
                raise _cannot_confine(ray) from None
        for name, value in _ENVIRONMENT.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise _cannot_confine(ray)
        yield


def _no_api_server(*arguments: object, **options: object) -> tuple[None, None]:
    """Returns no URL and no process, as Ray does when it goes on without this server."""
    return None, None


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _cannot_confine(ray: ModuleType) -> RuntimeError:
    return RuntimeError(
        f"Ray {ray.__version__} cannot be kept off the network, so no local Ray was started. "
        "Install Ray 2.61, or call `ray.init` yourself before `fit`. A Ray that you start listens "
        "on this machine's network address, and may ask cloud-metadata addresses where it runs."
    )
