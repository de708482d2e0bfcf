"""Who may sit in a seat of a game, and does not learn from it."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._policy import require_defined
from keras_noisy.actions import Actions
from keras_noisy.envs import Spaces, Turn


class Player(Protocol):
    """Plays any number of seats of one game at a time."""

    def begin_game(self) -> None: ...

    def leave(self, seat: Hashable) -> None:
        """Ends a seat's episode. If the seat joins again, it begins another."""

    def move(self, turn: Turn) -> np.ndarray:
        """Returns a batch of one action, in the network's form."""


class RandomPlayer:
    """Takes each legal choice equally often, and each amount of a range."""

    def __init__(self, spaces: Spaces, rng: np.random.Generator) -> None:
        self._spaces = spaces
        self._rng = rng

    def begin_game(self) -> None:
        pass

    def leave(self, seat: Hashable) -> None:
        pass

    def move(self, turn: Turn) -> np.ndarray:
        assert turn.view is not None
        actions = self._spaces.actions
        flat = np.empty(int(np.prod(actions.shape)), actions.dtype)
        entries = len(actions.choices)
        flat[entries:] = self._rng.uniform(-1, 1, len(flat) - entries)
        if entries:
            scores = 1 + self._rng.random(actions.size)
            if self._spaces.mask_key is not None:
                scores *= turn.view[-1][0]
            flat[:entries] = [own.argmax() for own in np.split(scores, actions.starts[1:])]
        return flat.reshape(1, *actions.shape)


class PolicyPlayer:
    """Has an actor for each seat. `step` is what their exploration's schedules see."""

    def __init__(self, make_actor: Callable[[], Actor], step: int = 0) -> None:
        self._make_actor = make_actor
        self._step = step
        self._free: list[Actor] = []
        self._seated: dict[Hashable, Actor] = {}

    def begin_game(self) -> None:
        for seat in list(self._seated):
            self.leave(seat)

    def leave(self, seat: Hashable) -> None:
        if seat in self._seated:
            self._free.append(self._seated.pop(seat))

    def move(self, turn: Turn) -> np.ndarray:
        assert turn.view is not None
        is_new = turn.seat not in self._seated
        if is_new:
            self._seated[turn.seat] = self._free.pop(0) if self._free else self._make_actor()
        actor = self._seated[turn.seat]
        actions = actor.act(turn.view, (0,) if is_new else (), self._step)
        require_defined(actor.results)
        return actions


class FunctionPlayer:
    """Asks a user's function of the observation."""

    def __init__(self, function: Callable[[Any], Any], spaces: Spaces) -> None:
        self._function = function
        self._actions: Actions = spaces.actions
        self._is_masked = spaces.mask_key is not None

    def begin_game(self) -> None:
        pass

    def leave(self, seat: Hashable) -> None:
        pass

    def move(self, turn: Turn) -> np.ndarray:
        assert turn.view is not None
        action = self._function(turn.observation)
        try:
            actions = self._actions.from_env([action])
            is_legal = not self._is_masked or all(self._actions.are_legal(actions, turn.view[-1]))
        except (TypeError, ValueError):
            is_legal = False
        if not (is_legal and np.isfinite(actions).all()):
            raise ValueError(
                f"The `opponent` must return a legal action of {self._actions.space}. In seat "
                f"{turn.seat!r} it returned: {action!r:.200}"
            )
        return actions
