"""What `fit` takes as `workers`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from keras_noisy._common import checks
from keras_noisy.agents._collector import Source
from keras_noisy.distributed._connection import connected
from keras_noisy.distributed._pool import Pool
from keras_noisy.distributed._shipping import pack
from keras_noisy.distributed._sources import open_source


class Ray:
    """Spreads an agent's `fit` over Ray workers. Callbacks, logs and saving stay in the caller.

    ActorCritic's workers push gradients without waiting for each other. PPO's collect each
    rollout together. Those of an agent with a replay explore, and feed it. Each has `num_envs`
    environments of its own. They start with `fit` and end with it; one that dies is replaced.

    Args:
        num_workers: How many processes step environments. Each takes one of Ray's CPUs.
        address: A running cluster to join, as `ray.init` takes it. `None` uses the Ray that this
            process is connected to, or else starts a local one for the length of `fit`, with no
            dashboard and no usage statistics.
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

    def _open(self, agent: Any, env: Any, num_envs: int | None) -> Source:
        return open_source(self, agent, env, num_envs)

    def _pack(self, agent: Any) -> bytes:
        """Returns a built agent for a worker's `pickle.loads`, without its data or its traces."""
        return pack(agent)

    @contextlib.contextmanager
    def _pool(self, make_worker: Callable[[int], Any]) -> Iterator[Pool]:
        """Yields a pool whose worker `i` holds `make_worker(i)`. No worker outlives the block.

        For example:

            with workers._pool(Worker) as pool:
                for index in pool.idle:
                    pool.submit(index, "play", weights)
                reply = pool.wait()  # If `reply.lost`, submit the call again.
        """
        with (
            connected(self.num_workers, self.address) as ray,
            contextlib.closing(Pool(ray, self.num_workers, make_worker)) as pool,
        ):
            yield pool
