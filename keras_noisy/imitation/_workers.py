"""Plays and labels problems in parallel, on a pool of workers."""

import copy
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_noisy.acting import Experience
from keras_noisy.distributed import Ray, pack, portable
from keras_noisy.imitation._problem import Problem, is_agent
from keras_noisy.imitation._source import Player, TeacherSource

# Problems that end within this time of each other always land in the same epoch.
_LEAST_PATIENCE_SECONDS = 1.0


class Worker:
    """Holds each problem that it has been asked to play."""

    def __init__(self, functions: bytes, problems: dict[str, Problem]) -> None:
        # These bytes come from the caller's own live objects, never from a file.
        self._open_player, self._set_weights = pickle.loads(functions)
        for problem in problems.values():
            if isinstance(problem.teacher, bytes):
                problem.teacher = pickle.loads(problem.teacher)
        self._problems = problems
        self._players: dict[str, Player] = {}

    def play(self, name: str, seed: int, weights: list[np.ndarray]) -> bytes:
        if name not in self._players:
            self._players[name] = self._open_player(name, self._problems[name])
        self._set_weights(weights)
        return pickle.dumps(self._players[name].play(seed, label=True))

    def close(self) -> None:
        for player in self._players.values():
            player.close()


class RemoteTeacherSource(TeacherSource):
    """Gives each problem to a free worker, and lets a slow one report in a later epoch.

    The first epoch waits for every problem, so that none is left out of a short run. The last
    does too, so that no labels are lost.

    Args:
        functions: Two functions for a worker: one opens a `Player`, and one sets the weights.
        get_weights: Returns the weights to set.
        is_last_epoch: Returns whether the running epoch is the last of the `fit`.
        arguments: Those of `TeacherSource`.
    """

    def __init__(
        self,
        workers: Ray,
        functions: Any,
        get_weights: Any,
        is_last_epoch: Callable[[], bool],
        *arguments: Any,
    ) -> None:
        super().__init__(*arguments)
        self._is_last_epoch = is_last_epoch
        packed, problems, self._get_weights = pack(functions), {}, get_weights
        for name, player in self._players.items():
            problem = problems[name] = copy.copy(player.problem)
            problem.env = portable(problem.env)
            teacher = problem.teacher if self._label else None  # Send it only if it is needed.
            problem.teacher = pack(teacher) if is_agent(teacher) else teacher
        self._pool = self.opened.enter_context(workers._pool(lambda _: Worker(packed, problems)))
        self._running: dict[int, str] = {}
        # The worker that last played each problem, and so holds its teacher's cache.
        self._homes: dict[str, int] = {}

    def _play(self, seeds: dict[str, int]) -> Iterator[Experience]:
        pool, running, started = self._pool, self._running, time.monotonic()
        weights = pool.share(self._get_weights())
        waits_for_all = not self._homes or self._is_last_epoch()
        waiting, late, has_reported = list(seeds), set(running.values()), False

        def at_home(name: str) -> bool:
            return self._homes.get(name) in pool.idle

        while waiting or running:
            for name in sorted(waiting, key=at_home, reverse=True):
                if pool.idle and name not in running.values():
                    worker = self._homes[name] if at_home(name) else pool.idle[0]
                    pool.submit(worker, "play", name, seeds[name], weights)
                    running[worker] = name
                    waiting.remove(name)
            patience = None
            if has_reported and not waits_for_all and set(waiting) <= set(running.values()):
                on_time, waited = set(running.values()) - late, time.monotonic() - started
                patience = max(_LEAST_PATIENCE_SECONDS, waited) if on_time else 0
            reply = pool.wait() if patience is None else pool.poll(patience)
            if reply is None:
                return
            name = running.pop(reply.worker)
            if not reply.lost:
                self._homes[name], has_reported = reply.worker, True
                yield pickle.loads(reply.value)
            elif name not in waiting:
                waiting.append(name)
