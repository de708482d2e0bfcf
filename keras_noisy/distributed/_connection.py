"""Starts or joins Ray, and undoes only that."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from keras_noisy._common import checks
from keras_noisy.runtime._interrupts import uninterrupted

_STATISTICS = "RAY_USAGE_STATS_ENABLED"


@contextlib.contextmanager
def connected(num_workers: int, address: str | None) -> Iterator[Any]:
    """Yields the `ray` module, connected to a cluster with a CPU for each worker."""
    ray = checks.import_extra("ray", "ray")
    with contextlib.ExitStack() as stack:
        if ray.is_initialized():
            _require_same(ray, address)
        else:
            stack.callback(_leave, ray)
            with uninterrupted():  # Cut short, `ray.init` loses track of what it has started.
                _enter(ray, num_workers, address)
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if cpus < num_workers:
            raise ValueError(
                f"Each worker takes one of Ray's CPUs, and this Ray has {cpus}. Use fewer workers, "
                f"or start it with `num_cpus={num_workers}`. Received: num_workers={num_workers}"
            )
        yield ray


def _enter(ray: Any, num_workers: int, address: str | None) -> None:
    if address is not None:
        ray.init(address=address, logging_level="WARNING")
        return
    before, os.environ[_STATISTICS] = os.environ.get(_STATISTICS), "0"
    try:
        # Ray's CPUs are only a count, so slow environments can have more workers than cores.
        ray.init(
            address="local", num_cpus=num_workers, include_dashboard=False, logging_level="WARNING"
        )
    finally:
        if before is None:
            del os.environ[_STATISTICS]
        else:
            os.environ[_STATISTICS] = before


def _leave(ray: Any) -> None:
    """Stops a Ray that this process started, and disconnects from one that it joined."""
    with uninterrupted():
        ray.shutdown()


def _require_same(ray: Any, address: str | None) -> None:
    if address in (None, "auto"):
        return
    current = ray.get_runtime_context().gcs_address
    if address != current:
        raise ValueError(
            f"This process is already connected to the Ray at {current}. Leave `address` out to "
            f"use that one, or call `ray.shutdown()` first. Received: address={address!r}"
        )
