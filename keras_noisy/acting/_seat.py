"""One player's steps, where others act between its move and what that leads to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._recorder import Recorder
from keras_noisy.acting._source import Episode, Experience
from keras_noisy.envs import EpisodeInfos, Outcome, View


class Seat:
    """Has an actor of one row, and makes a step of each move and all that follows until the next.

    Args:
        actor: Its noise, its memory and its exploration are this seat's alone.
        stream: Tells its experience from that of other seats.
        on_policy, info_keys: As for `fit`'s own recorder.

    Attributes:
        move: The view and the action of the move whose step is still open, if any.
        infos: What the running episode has reported in `info`.
    """

    def __init__(
        self, actor: Actor, stream: int, on_policy: bool, info_keys: Sequence[str]
    ) -> None:
        self.actor = actor
        self.infos = EpisodeInfos(1, info_keys)
        self.move: tuple[View, np.ndarray] | None = None
        self._stream = stream
        self._recorder = Recorder(actor, on_policy, self.infos)
        self._is_new = True
        self._reward = 0.0
        self._return = 0.0

    @property
    def capacity(self) -> int:
        return self._recorder.capacity

    def act(self, view: View, step: int) -> np.ndarray:
        """Opens a step. Call `finish` first, if one is open."""
        actions = self.actor.act(view, (0,) if self._is_new else (), step)
        self._is_new = False
        self.move = view, actions
        return actions

    def go_on_with(self, state: np.ndarray, so_far: Episode) -> None:
        """Takes over an episode that another actor began, with its recurrent state."""
        self._return = so_far.episode_return
        self._recorder.count_earlier_steps(so_far.length)
        self.infos.keep([(0, *entry) for entry in (so_far.info or {}).items()], valid=(True,))
        self.actor.announce_episode()
        self.actor.state = state
        self._is_new = False

    def pay(self, reward: Any) -> None:
        """Adds to the reward of the open step. One from before the first move has no step."""
        self._return += reward
        if self.move is not None:
            self._reward += reward

    def finish(self, view: View | None, terminated: bool = False, truncated: bool = False) -> int:
        """Closes any open step with what the seat sees now. Returns how many steps that made."""
        move = self.move
        has_ended = terminated or truncated
        self._is_new |= has_ended
        if move is None:
            if has_ended:
                self.infos.clear()
                self._return = 0.0
            return 0
        seen, actions = move
        outcome = Outcome(view or seen, (self._reward,), (terminated,), (truncated,), (True,))
        self._recorder.add(seen, actions, outcome)
        if has_ended:
            self._recorder.end_episode(0, self._return)
            self._return = 0.0
        self.move = None
        self._reward = 0.0
        return 1

    def abandon(self) -> None:
        """Forgets the open step and its episode. Call it when all steps have been taken."""
        self.move = None
        self._reward = 0.0
        self._return = 0.0
        self._is_new = True
        self._recorder.close_episodes([0])

    def take(self, slack: int = 0) -> list[Experience]:
        return [each._replace(stream=self._stream, slack=slack) for each in self._recorder.take()]
