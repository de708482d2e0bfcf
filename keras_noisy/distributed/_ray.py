"""The `workers` argument of `fit`. Starts or joins Ray, and stops only a Ray that it started."""

import builtins
import contextlib
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keras_noisy._common import checks
from keras_noisy.distributed._local import start_local_ray
from keras_noisy.distributed._pool import Pool
from keras_noisy.runtime import uninterrupted


class Ray:
    """Spreads an agent's `fit` over Ray workers. Callbacks, logs and saving stay in the caller.

    ActorCritic's workers send gradients asynchronously. PPO's workers collect each rollout
    together. For an agent with a replay buffer, workers explore and fill the buffer. Each worker
    has `num_envs` environments. Workers start and end with `fit`; one that dies is replaced.

    Args:
        num_workers: How many processes step environments. Each takes one of Ray's CPUs.
        address: A running cluster to join, as `ray.init` takes it. `None` uses the Ray that this
            process is connected to, or the one that `RAY_ADDRESS` names, as in a Ray job. With
            neither, it starts a local one for the length of `fit`, which listens on loopback alone
            and makes no outbound request.
    """

    def __init__(self, num_workers: int, address: str | None = None) -> None:
        self.num_workers = checks.integer("num_workers", num_workers)
        if not isinstance(address, str | None) or address in ("", "local"):
            raise ValueError(
                "`address` must be a running cluster's, such as 'auto' or 'HOST:6379', or None to "
                f"start a local Ray. Received: address={address!r}"
            )
        self.address = address

    def __repr__(self) -> str:
        return f"Ray({self.num_workers}, address={self.address!r})"

    @contextlib.contextmanager
    def _pool(self, make_worker: Callable[[int], Any]) -> Iterator[Pool]:
        """Opens a pool whose worker `i` holds `make_worker(i)`. No worker outlives the block."""
        with (
            connected(self.num_workers, self.address) as ray,
            contextlib.closing(Pool(ray, self.num_workers, make_worker)) as pool,
        ):
            yield pool


def require_ray(workers: Any) -> None:
    if not isinstance(workers, Ray | None):
        raise TypeError(f"`workers` must be a `kn.distributed.Ray`. Received: {workers!r}")


def import_ray() -> Any:
    """Returns the `ray` module, whose import would replace the handler of uncaught exceptions."""
    with _keeping_handlers():
        return checks.import_extra("ray", "ray")


@contextlib.contextmanager
def connected(num_workers: int, address: str | None) -> Iterator[Any]:
    """Yields the `ray` module, connected to a cluster with a CPU for each worker."""
    ray = import_ray()
    with contextlib.ExitStack() as stack:
        if ray.is_initialized():
            _require_same(ray, address)
        else:
            stack.callback(setattr, builtins, "print", print)  # Ray patches `print` for its logs.
            stack.callback(_leave, ray)
            # If interrupted, `ray.init` loses track of the processes that it has started.
            with uninterrupted(), _keeping_handlers():
                _enter(ray, num_workers, address or os.environ.get("RAY_ADDRESS"))
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if cpus < num_workers:
            raise ValueError(
                f"Each worker takes one of Ray's CPUs, and this Ray has {cpus}. Use fewer workers, "
                f"or start it with `num_cpus={num_workers}`. Received: num_workers={num_workers}"
            )
        yield ray


@contextlib.contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Undoes what Ray does to the handlers of SIGTERM and of uncaught exceptions."""
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if handler is not None:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, handler)


def _enter(ray: Any, num_workers: int, address: str | None) -> None:
    if address in (None, "", "local"):
        start_local_ray(ray, num_cpus=num_workers)
    else:
        ray.init(address=address, logging_level="WARNING")


def _leave(ray: Any) -> None:
    """Stops a Ray that this process started, and disconnects from one that it joined."""
    with uninterrupted(), _keeping_handlers():
        ray.shutdown()


def _require_same(ray: Any, address: str | None) -> None:
    if address is None or address == "auto" or "://" in address:  # Cannot compare Ray Client URLs.
        return
    current = ray.get_runtime_context().gcs_address
    if address != current and not _endpoints(ray, address) & _endpoints(ray, current):
        raise ValueError(
            f"This process is already connected to the Ray at {current}. Leave `address` out to "
            f"use that one, or call `ray.shutdown()` first. Received: address={address!r}"
        )


def _endpoints(ray: Any, address: str) -> set[tuple[str, str]]:
    """Returns each IP address and port that `HOST:PORT` stands for."""
    host, _, port = address.rpartition(":")
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host.strip("[]"), None)}
    except OSError:
        return set()
    own = ray.util.get_node_ip_address()  # Ray replaces "localhost" with this address.
    return {(own if ipaddress.ip_address(ip).is_loopback else ip, port) for ip in found}
