"""The `workers` argument of `fit`. Starts or joins Ray, and stops only a Ray that it started."""

import builtins
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from keras_noisy._common import checks
from keras_noisy.distributed._local import start_local_ray
from keras_noisy.distributed._pool import Pool, Runner
from keras_noisy.distributed._shipping import pack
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
    def open_pool(self, make_worker: Callable[[], Runner]) -> Iterator[Pool]:
        """Starts the workers for one `fit`, which calls this. No worker outlives the block."""
        recipe = pack(make_worker, import_ray().cloudpickle)
        with (
            connected(self.num_workers, self.address) as ray,
            contextlib.closing(Pool(ray, self.num_workers, recipe)) as pool,
        ):
            yield pool


def require_ray(workers: object) -> None:
    if not isinstance(workers, Ray | None):
        raise TypeError(f"`workers` must be a `kn.distributed.Ray`. Received: {workers!r}")


def import_ray() -> ModuleType:
    """Returns the `ray` module, whose import would replace the handler of uncaught exceptions."""
    with _keeping_handlers():
        return checks.import_extra("ray", "ray")


@contextlib.contextmanager
def connected(num_workers: int, address: str | None) -> Iterator[ModuleType]:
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
    handler = signal.getsignal(signal.SIGTERM)
    hook = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if handler is not None:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, handler)


def _enter(ray: ModuleType, num_workers: int, address: str | None) -> None:
    if address in (None, "", "local"):
        start_local_ray(ray, num_cpus=num_workers)
    else:
        ray.init(address=address, logging_level="WARNING")


def _leave(ray: ModuleType) -> None:
    """Stops a Ray that this process started, and disconnects from one that it joined."""
    with uninterrupted(), _keeping_handlers():
        ray.shutdown()


def _require_same(ray: ModuleType, address: str | None) -> None:
    if address is None or address == "auto" or "://" in address:  # Cannot compare Ray Client URLs.
        return
    current = ray.get_runtime_context().gcs_address
    if address != current:
        raise ValueError(
            f"This process is already connected to the Ray at {current}. Leave `address` out to "
            f"use that one, or call `ray.shutdown()` first. Received: address={address!r}"
        )
