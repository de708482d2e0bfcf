"""The earlier versions of a policy, which keep self-play from going round in circles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.acting._policy import Policy

# A version is kept after this many steps, or once the steps have grown by this share.
_FEWEST_STEPS_BETWEEN_VERSIONS = 2000
_GROWTH_BETWEEN_VERSIONS = 0.15
_MOST_VERSIONS = 12
# Changing the rival costs as much as some tens of moves.
_STEPS_OF_A_RIVAL = 1000
_FEWEST_GAMES_TO_JUDGE = 10
# The verdict is taken afresh after so many games, since a later fit may bring another game.
_GAMES_OF_A_VERDICT = 100


class Version(NamedTuple):
    step: int
    weights: list[np.ndarray]


@dataclasses.dataclass
class _Spread:
    """How much a return varies from game to game. The sums are of its distance from the first."""

    first: float
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.total += value - self.first
        self.squares += (value - self.first) ** 2

    def variance(self, games: int) -> float:
        return self.squares / games - (self.total / games) ** 2


class _Returns:
    """Follows the sum of the seats' returns, and then each seat's. One that is absent gets 0."""

    def __init__(
        self, games: int = 0, spreads: Sequence[Sequence[float]] = (), verdict: bool | None = None
    ) -> None:
        self._games = games
        self._spreads = [_Spread(*sums) for sums in spreads]
        self._verdict = verdict

    @property
    def is_empty(self) -> bool:
        return not self._games and self._verdict is None

    def add(self, returns: Sequence[float]) -> None:
        values = [sum(returns), *returns]
        for value in values[len(self._spreads) :]:
            self._spreads.append(_Spread(first=0.0 if self._games else value))
        for spread, value in itertools.zip_longest(self._spreads, values):
            spread.add(value or 0.0)
        self._games += 1
        if self._games < _GAMES_OF_A_VERDICT:
            return
        verdict = self._judge()
        if verdict is not None:
            self._verdict = verdict
            self._games = 0
            self._spreads = []

    @property
    def are_opposed(self) -> bool:
        return bool(self._judge() if self._verdict is None else self._verdict)

    def _judge(self) -> bool | None:
        """Whether the seats' returns are correlated nearly as in a zero-sum game, if they tell."""
        if self._games < _FEWEST_GAMES_TO_JUDGE:
            return None
        of_sum, *of_seats = (spread.variance(self._games) for spread in self._spreads)
        deviations = [math.sqrt(variance) for variance in of_seats if variance > 0]
        if len(deviations) < 2:
            return None
        covariances = of_sum - sum(of_seats)
        most_possible = sum(deviations) ** 2 - sum(of_seats)
        zero_sum_correlation = -1 / (len(deviations) - 1)
        return covariances < 2 / 3 * zero_sum_correlation * most_possible

    def get_state(self) -> dict[str, Any]:
        spreads = [list(dataclasses.astuple(spread)) for spread in self._spreads]
        return {"games": self._games, "spreads": spreads, "verdict": self._verdict}


class League:
    """Finds out whether the seats play against each other, and then keeps versions of `policy`.

    Attributes:
        rival: The version to play against now, or `None`.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._returns = _Returns()
        self._versions: list[Version] = []
        self._seated: int | None = None
        self.rival: Version | None = None

    def __getstate__(self) -> dict[str, object]:
        """A worker gets one rival at a time."""
        return vars(League(self._policy))

    def count_game(self, returns: Sequence[float]) -> None:
        if len(returns) > 1:
            self._returns.add([float(each) for each in returns])

    def advance(self, step: int) -> None:
        """Keeps the present weights if that is due, and chooses the rival. No burst may run."""
        if not self._returns.are_opposed:
            self.rival = None
            return
        latest = self._versions[-1].step if self._versions else None
        wait = max(_FEWEST_STEPS_BETWEEN_VERSIONS, _GROWTH_BETWEEN_VERSIONS * step)
        if latest is None or step - latest >= wait:
            weights = [np.array(weight.numpy()) for weight in self._policy.snapshot.source]
            self._versions = [*self._versions, Version(step, weights)][-_MOST_VERSIONS:]
        self.rival = self._versions[step // _STEPS_OF_A_RIVAL % len(self._versions)]

    def rival_policy(self) -> Policy:
        """Returns a policy with the rival's weights. It is the same object each time."""
        assert self.rival is not None
        policy = self._earlier_policy
        if self._seated != self.rival.step:
            for weight, value in zip(policy.snapshot.source, self.rival.weights, strict=True):
                weight.assign(value)
            policy.snapshot.version.advance()
            self._seated = self.rival.step
        return policy

    @functools.cached_property
    def _earlier_policy(self) -> Policy:
        return self._policy.with_own_weights()

    def get_state(self) -> dict[str, Any]:
        """Returns its entries of the agent's state."""
        if self._returns.is_empty:
            return {}
        versions = [list(version) for version in self._versions]
        return {"league": {"returns": self._returns.get_state(), "versions": versions}}

    def set_state(self, state: dict[str, Any]) -> None:
        own = state.get("league", {"returns": {}, "versions": []})
        shapes = [tuple(weight.shape) for weight in self._policy.snapshot.source]
        self._returns = _Returns(**own["returns"])
        self._versions = [
            Version(step, weights)
            for step, weights in own["versions"]
            if [weight.shape for weight in weights] == shapes
        ]
        self._seated = None
        self.rival = None
