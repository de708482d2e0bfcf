"""Three ways for a pool of workers to be an agent's source of experience."""

import functools
import itertools
import pickle
from typing import Any, NamedTuple

import gymnasium as gym

from keras_noisy.acting import Source
from keras_noisy.distributed._ray import Ray
from keras_noisy.distributed._shipping import pack, portable
from keras_noisy.distributed._worker import Replica, Sync, Worker

# Steps per message to the replay buffer: enough to amortise the overhead, few enough to keep the
# workers' weights fresh.
_FEWEST_STEPS, _MOST_STEPS = 64, 256


class Job(NamedTuple):
    """One `fit` on workers.

    Attributes:
        env, num_envs: As in `fit`.
        seed: The seed from which each worker's stream of steps derives its seeds.
        last_step: The step at which `fit` ends.
    """

    workers: Ray
    env: Any
    num_envs: int | None
    seed: int
    last_step: int


class PoolSource(Source):
    """Asks workers for steps. Each has one request at most, so nothing queues up.

    A worker's steps are one stream. A replacement worker starts a new stream, with new seeds.
    `burst_steps` is the number of environment steps between bursts of updates.
    """

    _method = "collect"

    def __init__(self, job: Job, replica: Replica, burst_steps: int) -> None:
        super().__init__()
        workers, env, num_envs, seed, self._last_step = job
        self._sync, self._burst_steps = Sync(replica.weights, replica.strategies), burst_steps
        self._width = env.num_envs if isinstance(env, gym.vector.VectorEnv) else num_envs or 1
        self._sharing = workers.num_workers if self._method == "collect" else 1
        self._stream_numbers = itertools.count()
        self._streams = [next(self._stream_numbers) for _ in range(workers.num_workers)]
        self._asked: dict[int, int] = {}
        make_worker = functools.partial(Worker, pack(replica), portable(env), num_envs, seed)
        self._pool = self.opened.enter_context(workers._pool(make_worker))

    def _ask(self, steps: int, most: int, first_step: int) -> None:
        """Splits up to `steps` among the idle workers, in multiples of their `num_envs`."""
        idle, parameters = self._pool.idle, None
        for place, worker in enumerate(idle):
            even = min(most, -(-steps // (len(idle) - place)))
            share = min(steps, -(-even // self._width) * self._width)
            if share <= 0:
                return
            if parameters is None:
                parameters = self._sync.read(self._sharing)
                parameters = self._pool.share(parameters) if len(idle) > 1 else parameters
            request = parameters, self._streams[worker], share, first_step
            self._pool.submit(worker, self._method, *request)
            self._asked[worker] = share
            steps -= share

    def _receive(self) -> None:
        """Waits for one worker. If it died, its steps are still missing and get requested again."""
        reply = self._pool.wait()
        del self._asked[reply.worker]
        if reply.lost:
            self._streams[reply.worker] = next(self._stream_numbers)
        else:
            self.received += pickle.loads(reply.value)

    def _ask_ahead(self, most: int, first_step: int) -> None:
        """Keeps every worker busy, without requesting steps past the end of `fit`."""
        first_step += sum(experience.steps for experience in self.received)
        left = self._last_step - first_step - sum(self._asked.values())
        self._ask(left, most, first_step)


class Together(PoolSource):
    """All workers collect a share of each rollout, with the same weights."""

    def collect(self, steps: int, first_step: int) -> None:
        self._ask(steps, steps, first_step)
        while self._asked:
            self._receive()
        self.received.sort(key=lambda experience: experience.stream)


class Feeding(PoolSource):
    """Workers go on exploring while the caller learns, and wait if it falls behind."""

    _largest_request = 0

    def collect(self, steps: int, first_step: int) -> None:
        # The agent never requests more than an epoch of steps, so no message skips an epoch.
        self._largest_request = max(self._largest_request, steps)
        most = min(max(self._burst_steps, _FEWEST_STEPS), _MOST_STEPS, self._largest_request)
        self._ask_ahead(most, first_step)
        self._receive()
        self._ask_ahead(most, first_step)


class Pushing(PoolSource):
    """Each worker takes the weights, rolls out, and returns gradients, waiting for no other."""

    _method = "push"

    def collect(self, steps: int, first_step: int) -> None:
        # A worker is asked again only here, once its last gradients have been applied.
        self._ask_ahead(self._burst_steps, first_step)
        self._receive()
