"""Keeps a map of a task for as long as its rewards are rare."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.exploration._cells import Tiles
from keras_noisy.exploration._experience import FROM_STEPS
from keras_noisy.exploration._map import END, Moves, Ways, find_ways
from keras_noisy.exploration._survey import Trail, needs_guide, usual_reward
from keras_noisy.exploration._tables import join_rows

# The tiles are fitted to this many steps, which also show whether rewards are rare.
_SURVEY_STEPS = 1000
# The ways are found again after so many steps, or later if the map is so large that it takes long.
_FEWEST_STEPS_BETWEEN_PLANS = 256
_MOVES_FOR_EACH_STEP_BETWEEN_PLANS = 25
# A map with more entries than this, moves times options, is drawn anew.
_MOST_ENTRIES = 1_000_000
# A map has run out of places if it finds none in so many steps for each move that it knows.
_STALE = 2
# Once a gain is found, the need for a guide halves each time that so many steps and so many more
# gains have come. It ends after some halvings.
_STEPS_A_HALVING = 10_000
_GAINS_A_HALVING = 150
_HALVINGS = 5
# A gain this many times the largest so far is a new find.
_NEW_FIND = 2
# After so many steps with no gain, a task that needed no guide is surveyed again.
_QUIET_STEPS = 10_000
# A prize is a gain of at least this share of the largest.
_PRIZE = 0.25
# The task has changed if no prize comes for so many times the usual wait, and at least so long.
_WAITS_IN_A_DROUGHT = 20
_SHORTEST_DROUGHT = 2000
# Under a cost for each step, ending an episode saves the cost of so many.
_HORIZON = 99


class Guidance(NamedTuple):
    """All that acting needs of a map. `need` runs from 0 to 1."""

    tiles: Tiles
    ways: Ways
    need: float


@dataclasses.dataclass
class _Record:
    """The numbers that an atlas keeps."""

    usual_reward: float = 0.0
    best_gain: float = 0.0
    steps_since_find: int = 0
    gains_since_find: int = 0
    prizes_since_find: int = 0
    steps_since_prize: int = 0
    is_resting: bool = False
    stale_steps: int = 0
    quiet_steps: int = 0
    quiet_reward: float = 0.0
    waiting_steps: int = 0


class Atlas:
    """Surveys a task, maps it while rewards are rare, and rests once they come.

    Attributes:
        guidance: `None` while it surveys or rests.
    """

    guidance: Guidance | None
    # The steps since the last plan, and one merged `Moves` of those before, if there is a map.
    _waiting: list[Trail]
    _moves: list[Moves]

    def __init__(self) -> None:
        self._restart()

    @property
    def is_resting(self) -> bool:
        return self._record.is_resting

    def rest_through(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Takes the place of `add` while it rests, and notices if the rewards have dried up."""
        record = self._record
        usual = min(record.quiet_reward, 0.0)
        record.quiet_reward = float(rewards[-1])
        record.quiet_steps += len(rewards)
        if _gains(rewards, terminated, usual).any():
            record.quiet_steps = 0
        if record.quiet_steps >= _QUIET_STEPS:
            self._restart()

    def add(self, trail: Trail) -> None:
        record = self._record
        self._waiting.append(trail)
        record.waiting_steps += len(trail.reward)
        if record.waiting_steps < self._steps_between_plans():
            return
        trail = join_rows(self._waiting)
        self._waiting = []
        record.waiting_steps = 0
        if self.guidance is not None:
            self._extend(trail, self._tiles_for(trail, self.guidance.tiles))
            return
        tiles = Tiles.fit(trail.before, trail.after)
        record.usual_reward = usual_reward(trail.reward)
        if needs_guide(trail, tiles.cells(trail.before)):
            self._extend(trail, tiles)
        else:
            self._rest()

    def only_guidance(self) -> "Atlas":
        """Returns an atlas that guides alike, without what this one learns from."""
        other = Atlas()
        other.guidance = self.guidance
        return other

    def get_state(self) -> dict[str, Any]:
        return {
            "record": dataclasses.asdict(self._record),
            FROM_STEPS: {
                "waiting": [list(join_rows(self._waiting))] if self._waiting else [],
                "moves": [list(moves) for moves in self._moves],
                "guidance": _guidance_to_state(self.guidance),
            },
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """A state that lacks its map begins with a survey, unless it was at rest."""
        self._restart()
        record = _Record(**state["record"])
        if FROM_STEPS in state:
            held = state[FROM_STEPS]
            self._record = record
            self._waiting = [Trail(*trail) for trail in held["waiting"]]
            self._moves = [Moves(*moves) for moves in held["moves"]]
            self.guidance = _guidance_from_state(held["guidance"])
        elif record.is_resting:
            self._record = record

    def _restart(self) -> None:
        self.guidance = None
        self._record = _Record()
        self._waiting = []
        self._moves = []

    def _rest(self) -> None:
        self._restart()
        self._record.is_resting = True

    def _steps_between_plans(self) -> int:
        if not self._moves:
            return _SURVEY_STEPS
        for_size = len(self._moves[0].cell) // _MOVES_FOR_EACH_STEP_BETWEEN_PLANS
        return max(_FEWEST_STEPS_BETWEEN_PLANS, for_size)

    def _tiles_for(self, trail: Trail, tiles: Tiles) -> Tiles:
        """Starts a finer map if this one has run out of places, and has not shown a reward."""
        record = self._record
        moves = self._moves[0]
        if record.best_gain or record.stale_steps < max(_SURVEY_STEPS, _STALE * len(moves.cell)):
            return tiles
        record.stale_steps = 0
        finer = tiles.finer()
        if len(set(finer.cells(trail.before))) == len(set(tiles.cells(trail.before))):
            return tiles
        self._moves = []
        return finer

    def _extend(self, trail: Trail, tiles: Tiles) -> None:
        record = self._record
        gains = _gains(trail.reward, trail.terminated, record.usual_reward)
        new = Moves(
            cell=np.array(tiles.cells(trail.before)),
            option=trail.option,
            next_cell=np.where(trail.terminated, END, tiles.cells(trail.after)),
            visits=np.ones(len(gains), np.int64),
            gain=gains,
            legal=trail.legal,
            next_legal=trail.next_legal & ~trail.terminated[:, None],
        )
        moves = join_rows([*self._moves, new]).merged()
        self._moves = [moves]
        self._count_finds(gains)
        halvings = min(
            record.steps_since_find / _STEPS_A_HALVING, record.gains_since_find / _GAINS_A_HALVING
        )
        if halvings >= _HALVINGS:
            self._rest()
        elif moves.legal.size > _MOST_ENTRIES or self._is_in_a_drought():
            self._restart()
        else:
            ways = find_ways(moves, seeks_gain=record.best_gain > 0)
            has_grown = self.guidance is None or len(ways.cells) != len(self.guidance.ways.cells)
            record.stale_steps = 0 if has_grown else record.stale_steps + len(gains)
            self.guidance = Guidance(tiles, ways, need=0.5**halvings)

    def _count_finds(self, gains: np.ndarray) -> None:
        record = self._record
        if gains.max() > _NEW_FIND * record.best_gain:
            record.best_gain = float(gains.max())
            record.steps_since_find = 0
            record.gains_since_find = 0
            record.prizes_since_find = 0
            record.steps_since_prize = 0
        elif record.best_gain:
            record.steps_since_find += len(gains)
            record.gains_since_find += int(np.count_nonzero(gains > 0))
            prizes = int(np.count_nonzero(gains >= _PRIZE * record.best_gain))
            record.prizes_since_find += prizes
            record.steps_since_prize = 0 if prizes else record.steps_since_prize + len(gains)

    def _is_in_a_drought(self) -> bool:
        """Whether the map no longer leads to the prizes that it did."""
        record = self._record
        # The survey's steps stand for the wait before the find itself.
        waited = _SURVEY_STEPS + record.steps_since_find - record.steps_since_prize
        usual_wait = waited / (1 + record.prizes_since_find)
        return record.steps_since_prize > max(_SHORTEST_DROUGHT, _WAITS_IN_A_DROUGHT * usual_wait)


def _gains(rewards: np.ndarray, terminated: np.ndarray, usual: float) -> np.ndarray:
    """Returns what each step brought beyond the usual reward."""
    return rewards - usual + _HORIZON * max(-usual, 0) * terminated


def _guidance_to_state(guidance: Guidance | None) -> list[Any]:
    if guidance is None:
        return []
    return [list(guidance.tiles), list(guidance.ways), guidance.need]


def _guidance_from_state(state: list[Any]) -> Guidance | None:
    if not state:
        return None
    tiles, ways, need = state
    return Guidance(Tiles(*tiles), Ways(*ways), need)
