"""Problems and their teachers as a source of experience, in this process or on workers."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_noisy.acting import Actor, Experience, Policies, Source
from keras_noisy.distributed import Ray, Replica, Rounds
from keras_noisy.envs import Spaces, portable
from keras_noisy.exploration import Strategy
from keras_noisy.imitation._player import Player, PlaySettings
from keras_noisy.imitation._problem import Problem


class Players:
    """The problems of one `fit`, by name. Each opens its environment when it is first used."""

    def __init__(self, problems: dict[str, Problem], settings: PlaySettings) -> None:
        self.problems = problems
        self._settings = settings
        self._opened: dict[str, Player] = {}

    def __getitem__(self, name: str) -> Player:
        if name not in self._opened:
            self._opened[name] = Player(name, self.problems[name], self._settings)
        return self._opened[name]

    def shared_threshold(self) -> float | None:
        """Returns the problems' reward threshold, if they all have the same."""
        thresholds = {self[name].reward_threshold for name in self.problems}
        if len(thresholds) != 1:
            return None
        return thresholds.pop()

    def for_worker(self) -> "Players":
        """Returns the same problems with nothing opened, and with no teacher that is not asked."""
        problems = {}
        for name, problem in self.problems.items():
            problems[name] = copy.copy(problem)
            problems[name].env = portable(problem.env)
            if not self._settings.asks_teachers:
                problems[name].teacher = None
        return Players(problems, self._settings)

    def close(self) -> None:
        while self._opened:
            _, player = self._opened.popitem()
            player.close()


class PlayRequest(NamedTuple):
    """Asks for one epoch's episodes of a problem."""

    name: str
    seed: int


class PlayingTask:
    """Plays problems with the student's policies. A worker runs this as its task."""

    def __init__(
        self, players: Players, policies: Policies, strategies: Sequence[Strategy]
    ) -> None:
        self._players = players
        self._policies = policies
        self._strategies = strategies

    def run(self, request: PlayRequest) -> list[Experience]:
        return [self._players[request.name].play(self._make_actor, request.seed)]

    def close(self) -> None:
        self._players.close()

    def _make_actor(self, spaces: Spaces, rng: np.random.Generator) -> Actor:
        return Actor(self._policies.of(spaces), 1, self._strategies, rng)


class TeacherSource(Source):
    """Plays every problem in this process at each `collect`."""

    def __init__(
        self,
        players: Players,
        policies: Policies,
        strategies: Sequence[Strategy],
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self._task = PlayingTask(players, policies, strategies)
        self._names = list(players.problems)
        self._rng = rng

    def collect(self, steps: int, first_step: int) -> None:
        for request in _draw_requests(self._names, self._rng).values():
            self.received += self._task.run(request)


def teachers_on_workers(
    workers: Ray,
    replica: Replica,
    players: Players,
    policies: Policies,
    rng: np.random.Generator,
    is_last_epoch: Callable[[], bool],
) -> Source:
    """Returns a source that makes the requests of a `TeacherSource`, and runs them on workers."""
    return Rounds(
        workers=workers,
        replica=replica,
        open_task=functools.partial(
            PlayingTask, players.for_worker(), policies, replica.strategies
        ),
        next_requests=functools.partial(_draw_requests, list(players.problems), rng),
        is_last_round=is_last_epoch,
    )


def _draw_requests(names: Iterable[str], rng: np.random.Generator) -> dict[str, PlayRequest]:
    return {name: PlayRequest(name, seed=int(rng.integers(2**30))) for name in names}
