"""Collects experience from games of several seats, which all share one policy."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._collector import Collector
from keras_noisy.acting._league import League
from keras_noisy.acting._players import Player, PolicyPlayer, RandomPlayer
from keras_noisy.acting._recorder import first_bad_action
from keras_noisy.acting._seat import Seat
from keras_noisy.acting._source import Experience, GameResult, Source
from keras_noisy.envs import Fault, Game, GameStepper, Stepper, Turn

# Where the seats play against each other, these shares of the games have the agent in one seat.
_AGAINST_RANDOM = 0.05
_AGAINST_EARLIER = 0.1
# The other games open with random moves, each with this probability, and nobody learns from
# those. The agent then meets good play in positions that its own taste would never bring about.
_OPENS_AT_RANDOM = 0.8
# An earlier version moves at random this often, so that the games against it differ.
_SLIPS = 0.1


def collector_for(stepper: Stepper, actor: Actor, on_policy: bool, league: League) -> Source:
    """Returns the source that steps environments in this process."""
    if isinstance(stepper, GameStepper):
        return SelfPlay(stepper, actor, on_policy, league)
    return Collector(stepper, actor, on_policy)


@dataclasses.dataclass
class _Table:
    """One game in progress.

    Attributes:
        turn: The turn that is to be played next.
        opponent: "random" or "earlier" if the agent has only the seat `own_seat`, and else `None`.
        opening: How many random moves are still to be made.
        seats: Those in which the agent is playing.
        returns: Of every seat so far.
    """

    game: Game
    turn: Turn
    opponent: str | None
    own_seat: Hashable
    opening: int
    seats: dict[Hashable, Seat] = dataclasses.field(default_factory=dict)
    returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)


class SelfPlay(Source):
    """Plays one turn at a time, at each copy of the game in turn. A step is one seat's move."""

    actor: Actor

    def __init__(self, stepper: GameStepper, actor: Actor, on_policy: bool, league: League) -> None:
        super().__init__()
        self.actor = actor.for_one_row()
        self._stepper = stepper
        self._on_policy = on_policy
        self._league = league
        self._rng = actor.context.rng
        self._random = RandomPlayer(actor.policy.spaces, self._rng)
        self._earlier = [PolicyPlayer(self._earlier_actor) for _ in range(stepper.num_envs)]
        self._tables: dict[int, _Table] = {}
        self._copy = 0
        self._seats: list[Seat] = []
        self._free_seats: list[Seat] = []
        self._results: list[GameResult] = []
        self._fault: Fault | None = None
        stepper.needs_truncated_masks = not on_policy

    @property
    def disturbed(self) -> bool:
        return self._stepper.disturbed

    def collect(self, steps: int, first_step: int) -> None:
        stepper = self._stepper
        step = first_step
        try:
            if stepper.disturbed:
                stepper.reset(derive_seed(stepper.seed, step))
                self._tables = {}
                self._free_seats = list(self._seats)
                for seat in self._seats:
                    seat.abandon()
            while step < first_step + min(steps, self._seats[0].capacity if self._seats else 1):
                step += self._play_turn(step)
        except Fault as fault:
            self._fault = fault
        except Exception as error:
            error.add_note(f"This happened at step {step + 1} of training, on {stepper.name}.")
            raise

    def take(self) -> list[Experience]:
        taken = [experience for seat in self._seats for experience in seat.take()]
        if self._results or self._fault:
            games = tuple(self._results)
            taken.append(Experience(None, 0, [], disagreement=0.0, fault=self._fault, games=games))
        self._results = []
        self._fault = None
        return taken

    def _play_turn(self, step: int) -> int:
        """Returns how many steps the turn has completed: 0 or 1."""
        copy = self._copy
        self._copy = (copy + 1) % self._stepper.num_envs
        if copy not in self._tables:
            self._tables[copy] = self._begin_game(copy)
        table = self._tables[copy]
        turn = table.turn
        table.returns[turn.seat] = table.returns.get(turn.seat, 0.0) + turn.reward
        steps = 0
        move = None
        if table.opening:
            table.opening -= 1
            move = None if turn.has_ended else self._random.move(turn)
        elif table.opponent is None or turn.seat == table.own_seat:
            seat = table.seats.get(turn.seat) or self._take_seat(table)
            seat.pay(turn.reward)
            seat.infos.keep(turn.entries, valid=(True,))
            steps = seat.finish(turn.view, turn.terminated, turn.truncated)
            if turn.has_ended:
                self._free_seats.append(table.seats.pop(turn.seat))
            else:
                move = self._own_move(seat, turn, step + steps)
        elif not turn.has_ended:
            move = self._opponent(table, copy).move(turn)
        else:
            self._earlier[copy].leave(turn.seat)
        try:
            table.turn = table.game.send(move)
        except StopIteration:
            own = table.returns.get(table.own_seat)
            self._results.append(GameResult(tuple(table.returns.values()), table.opponent, own))
            del self._tables[copy]
        return steps

    def _own_move(self, seat: Seat, turn: Turn, step: int) -> np.ndarray:
        assert turn.view is not None
        move = seat.act(turn.view, step)
        bad_action = first_bad_action(move)
        if bad_action is not None:
            raise bad_action[1]
        return move

    def _begin_game(self, copy: int) -> _Table:
        game = self._stepper.game(copy)
        opponent = None
        own_seat = None
        opening = 0
        if self._league.rival is not None:
            draw = self._rng.random()
            if draw < _AGAINST_RANDOM + _AGAINST_EARLIER:
                opponent = "random" if draw < _AGAINST_RANDOM else "earlier"
                seats = self._stepper.seats
                own_seat = seats[int(self._rng.integers(len(seats)))]
            else:
                opening = self._rng.geometric(1 - _OPENS_AT_RANDOM) - 1
        self._earlier[copy].begin_game()
        return _Table(game, next(game), opponent, own_seat, opening)

    def _take_seat(self, table: _Table) -> Seat:
        if not self._free_seats:
            keys = self._stepper.episode_infos.asked
            seat = Seat(self.actor.for_one_row(), len(self._seats) + 1, self._on_policy, keys)
            self._seats.append(seat)
            self._free_seats.append(seat)
        table.seats[table.turn.seat] = self._free_seats.pop(0)
        return table.seats[table.turn.seat]

    def _opponent(self, table: _Table, copy: int) -> Player:
        if table.opponent == "random" or self._league.rival is None or self._rng.random() < _SLIPS:
            return self._random
        self._league.rival_policy()
        return self._earlier[copy]

    def _earlier_actor(self) -> Actor:
        return Actor(self._league.rival_policy(), num_envs=1, strategies=[], rng=self._rng)
