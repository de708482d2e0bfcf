"""Plays and labels problems in parallel, on a pool of workers."""

import contextlib
import copy
import pickle
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_noisy.agents._agent import Agent
from keras_noisy.agents._imitation._problem import Problem
from keras_noisy.agents._imitation._rollouts import Player, Report, Reports, open_player

if TYPE_CHECKING:
    from keras_noisy.agents._imitation._agent import Imitation

# Problems that end within this time of each other always land in the same epoch.
_LEAST_PATIENCE_SECONDS = 1.0


@contextlib.contextmanager
def remote_reports(
    agent: "Imitation", workers: Any, problems: dict[str, Problem], label: bool
) -> Iterator[Reports]:
    student, shipped = workers._pack(agent), {}
    for name, problem in problems.items():
        teacher = problem.teacher if label else None  # One that is not asked need not travel.
        shipped[name] = copy.copy(problem)
        shipped[name].teacher = workers._pack(teacher) if isinstance(teacher, Agent) else teacher
    with workers._pool(lambda _: Worker(student, shipped)) as pool:
        yield Dispatcher(agent, pool)


class Worker:
    """A copy of the agent, and each problem that it has been asked to play."""

    def __init__(self, student: bytes, problems: dict[str, Problem]) -> None:
        # These bytes come from the caller's own live objects, never from a file.
        self._agent = pickle.loads(student)
        for problem in problems.values():
            if isinstance(problem.teacher, bytes):
                problem.teacher = pickle.loads(problem.teacher)
        self._problems, self._opened = problems, contextlib.ExitStack()
        self._players: dict[str, Player] = {}

    def play(self, name: str, seed: int, weights: list[np.ndarray]) -> Report:
        if name not in self._players:
            player = open_player(self._agent, name, self._problems[name])
            self._players[name] = self._opened.enter_context(player)
        self._agent.set_weights(weights)
        self._agent._weights_changed()
        return self._players[name].play(seed, label=True)

    def close(self) -> None:
        self._opened.close()


class Dispatcher:
    """Gives each problem to a free worker, and lets a slow one report in a later epoch.

    The first epoch waits for every problem, so that none is left out of a short run.
    """

    def __init__(self, agent: "Imitation", pool: Any) -> None:
        self._agent, self._pool = agent, pool
        self._running: dict[int, str] = {}
        # Where each problem was last played, which is where its teacher's cache is.
        self._homes: dict[str, int] = {}

    def __call__(self, seeds: dict[str, int]) -> Iterator[Report]:
        pool, running, started = self._pool, self._running, time.monotonic()
        weights, is_first = pool.share(self._agent.get_weights()), not self._homes
        waiting, late, has_reported = list(seeds), set(running.values()), False
        while waiting or running:
            for name in sorted(waiting, key=lambda name: self._homes.get(name) not in pool.idle):
                if pool.idle and name not in running.values():
                    worker = (
                        self._homes[name] if self._homes.get(name) in pool.idle else pool.idle[0]
                    )
                    pool.submit(worker, "play", name, seeds[name], weights)
                    running[worker] = name
                    waiting.remove(name)
            patience = None
            if has_reported and not is_first and set(waiting) <= set(running.values()):
                on_time = set(running.values()) - late
                patience = (
                    max(_LEAST_PATIENCE_SECONDS, time.monotonic() - started) if on_time else 0
                )
            reply = pool.wait() if patience is None else pool.poll(patience)
            if reply is None:
                return
            name = running.pop(reply.worker)
            if not reply.lost:
                self._homes[name], has_reported = reply.worker, True
                yield reply.value
            elif name not in waiting:
                waiting.append(name)
