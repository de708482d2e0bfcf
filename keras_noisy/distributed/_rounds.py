"""Runs rounds of named requests on workers, as imitation does with its problems."""

import time
from collections.abc import Callable, Mapping

from keras_noisy.distributed._pool import Reply
from keras_noisy.distributed._ray import Ray
from keras_noisy.distributed._replica import Replica
from keras_noisy.distributed._worker import Task, WorkerSource

# Requests that end within this time of each other always land in the same round.
_LEAST_PATIENCE_SECONDS = 1.0


class Rounds(WorkerSource):
    """Gives each request of a round to a free worker, and lets a slow one answer in a later round.

    The first round waits for every answer, so that none is left out of a short run. The last does
    too, so that none is lost. A name goes back to the worker that last had it, if that one is free,
    since a task may keep a cache for each name.

    Args:
        workers, replica, open_task: As in `WorkerSource`.
        next_requests: Returns the requests of a new round, by name.
        is_last_round: Returns whether the round that is starting is the last.
    """

    def __init__(
        self,
        workers: Ray,
        replica: Replica,
        open_task: Callable[[], Task],
        next_requests: Callable[[], Mapping[str, object]],
        is_last_round: Callable[[], bool],
    ) -> None:
        super().__init__(workers, replica, open_task)
        self._next_requests = next_requests
        self._is_last_round = is_last_round
        # The name that each busy worker has, and the worker that last answered for each name.
        self._running: dict[int, str] = {}
        self._last_workers: dict[str, int] = {}

    def collect(self, steps: int, first_step: int) -> None:
        """Runs one round, whatever `steps` is."""
        requests = self._next_requests()
        parameters = self.share_parameters()
        started = time.monotonic()
        waits_for_all = not self._last_workers or self._is_last_round()
        stragglers = set(self._running.values())
        unsent = list(requests)
        has_answer = False
        while unsent or self._running:
            for name in sorted(unsent, key=self._has_free_worker, reverse=True):
                if self._send(name, parameters, requests[name]):
                    unsent.remove(name)
            # A name that is still running from an earlier round is not waited for.
            may_end = has_answer and set(unsent) <= set(self._running.values())
            reply: Reply | None
            if waits_for_all or not may_end:
                reply = self.pool.wait()
            else:
                reply = self.pool.poll(self._patience(stragglers, started))
            if reply is None:
                return
            name = self._running.pop(reply.worker)
            if not reply.lost:
                self._last_workers[name] = reply.worker
                self.received += reply.value
                has_answer = True
            elif name not in unsent:
                unsent.append(name)

    def _has_free_worker(self, name: str) -> bool:
        return self._last_workers.get(name) in self.pool.idle

    def _send(self, name: str, parameters: object, request: object) -> bool:
        """Returns `False` if no worker is free, or the name is still running."""
        if not self.pool.idle or name in self._running.values():
            return False
        worker = self.pool.idle[0]
        if self._has_free_worker(name):
            worker = self._last_workers[name]
        self.pool.submit(worker, parameters, request)
        self._running[worker] = name
        return True

    def _patience(self, stragglers: set[str], started: float) -> float:
        """Returns how long to wait for another answer: as long as the round has taken so far."""
        if set(self._running.values()) <= stragglers:
            return 0
        return max(_LEAST_PATIENCE_SECONDS, time.monotonic() - started)
