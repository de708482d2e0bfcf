"""`act` and `observe` for a batch whose rows may sit out steps."""

from typing import Any

import numpy as np

from keras_noisy.acting import ExternalCollector, Seat, first_bad_action
from keras_noisy.envs import StepChecker, View, row_of


def checked_flags(active: Any, rows: int | None) -> np.ndarray:
    flags = np.ones(rows or 1, bool) if active is None else np.asarray(active)
    if rows is None or flags.shape != (rows,) or not np.isin(flags, (0, 1)).all():
        raise ValueError(
            "`active` must be true or false for each row, in an `interact` with `num_envs`. "
            f"Received: active={active!r:.200} and num_envs={rows}"
        )
    return flags.astype(bool)


def views_of(
    checker: StepChecker, observations: Any, masks: Any, rows: list[int]
) -> dict[int, View]:
    """Checks some rows of a batch, given a checker of single rows. The others may hold anything."""
    views = {}
    for row in rows:
        views[row] = checker.view(row_of(observations, row), row_of(masks, row), last=[])
        checker.require_legal(views[row], excused=())
    return views


class ActiveRows:
    """Gives each row a seat, whose step runs from its action to its next one, or to its end.

    Args:
        source: Gets the steps.
        batch_checker: Checks what has a value for every row.
        running: The rows whose episodes began before any row sat out.
    """

    def __init__(
        self, source: ExternalCollector, batch_checker: StepChecker, running: list[int]
    ) -> None:
        self._source = source
        self._batch_checker = batch_checker
        self.checker = StepChecker(batch_checker.spaces, num_envs=None)
        self._seats: list[Seat] = source.seat_rows(running)
        self._movers: list[int] = []

    def finish(self, views: dict[int, View]) -> None:
        """Completes the last step of each row that is about to act."""
        self._source.count(sum(self._seats[row].finish(view) for row, view in views.items()))

    def act(self, views: dict[int, View]) -> np.ndarray:
        """Returns an action for every row. That of a row which sits out means nothing."""
        kind = self.checker.spaces.actions
        actions = np.zeros((len(self._seats), *kind.shape), kind.dtype)
        for row, view in views.items():
            actions[row] = self._seats[row].act(view, self._source.step)[0]
        bad_action = first_bad_action(actions)
        if bad_action is not None:
            raise bad_action[1].within(f"There is no action for row {bad_action[0]}")
        self._movers = list(views)
        return actions

    def chances(self) -> np.ndarray:
        """Returns the probability of each row's last action, or NaN if it sat out."""
        chances = np.full(len(self._seats), np.nan)
        for row in self._movers:
            seat = self._seats[row]
            assert seat.move is not None
            [chances[row]] = seat.actor.last_chances(seat.move[1])
        return chances

    def observe(
        self,
        *,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        next_action_mask: Any,
        action: Any,
        info: Any,
    ) -> None:
        """As `Interaction.observe`. Only a row whose episode ends needs its next observation."""
        seats = self._seats
        is_playing = np.array([seat.move is not None for seat in seats])
        if np.shape(reward) == is_playing.shape:
            reward = np.where(is_playing, reward, 0)
        (rewards, has_terminated, is_cut), ended = self._batch_checker.outcomes(
            reward, terminated, truncated
        )
        views = {}
        for row in filter(is_playing.__getitem__, ended):
            mask = row_of(next_action_mask, row)
            is_excused = has_terminated[row] or self._source.is_on_policy
            views[row] = self.checker.next_view(
                row_of(next_observation, row),
                mask,
                [has_terminated[row]],
                [0] if is_excused else [],
            )
        entries = []
        if info is not None:
            entries = self._batch_checker.info_entries(info, ended, self._source.episode_infos)
        moves = {}
        for row in self._movers if action is not None else ():
            move = seats[row].move
            assert move is not None
            moves[row] = move[0], self.checker.executed(row_of(action, row), move[1], move[0])

        for row, move in moves.items():
            seats[row].move = move
        for row, key, number in entries:
            seats[row].infos.keep([(0, key, number)], valid=[is_playing[row]])
        for row in np.flatnonzero(is_playing).tolist():
            seats[row].pay(rewards[row])
        for row, view in views.items():
            self._source.count(
                seats[row].finish(view, bool(has_terminated[row]), bool(is_cut[row]))
            )
