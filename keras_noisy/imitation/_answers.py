"""Checks what a teacher returned, and turns it into a label."""

import numpy as np
from numpy.typing import ArrayLike

from keras_noisy._common.costs import LEAST_CAP
from keras_noisy.actions import Actions
from keras_noisy.imitation._costs import HIGHEST_COST, cost_label
from keras_noisy.imitation._problem import Problem
from keras_noisy.imitation._teachers import teacher_name


class AnswerReader:
    """Reads the answers of one problem's teacher."""

    def __init__(self, name: str, problem: Problem, actions: Actions) -> None:
        self._name = name
        self._problem = problem
        self._actions = actions

    def label(self, answer: ArrayLike, legal: np.ndarray) -> bytes | None:
        """Returns the bytes that end an example's row, or `None` if every action is a dead end."""
        if not self._actions.discrete:
            columns = self._actions.labels(self._action(answer, legal), legal, LEAST_CAP)
            return b"".join(np.float32(column).tobytes() for column in columns.values())
        label = cost_label(self._costs(answer, legal), legal, self._problem.dead_end_cost)
        if label is None:
            return None
        return label.costs.tobytes() + label.cap.tobytes()

    def _action(self, answer: ArrayLike, legal: np.ndarray) -> np.ndarray:
        """Returns the answer as a batch of one action, in the network's format."""
        actions = self._actions
        try:
            columns = [
                np.asarray(column, float).reshape(1, *kind.space.shape)
                for (_, kind), column in zip(actions.parts, actions.split([answer]), strict=True)
            ]
            taken = actions.from_env(actions.nest(columns))
        except (TypeError, ValueError):
            raise self._bad(f"{answer!r:.200}") from None
        if not np.isfinite(taken).all():
            raise self._bad(f"{answer!r:.200}")
        if not actions.are_legal(taken, legal[None]).all():
            raise self._bad(f"the action {answer!r}, which the mask forbids")
        return actions.clip(taken)

    def _costs(self, answer: ArrayLike, legal: np.ndarray) -> np.ndarray:
        """Returns a cost for each action of a `Discrete` space, given those costs or one action."""
        space = self._actions.space
        try:
            values = np.asarray(answer, np.float64)
        except (TypeError, ValueError):
            raise self._bad(f"{answer!r:.200}") from None
        given = np.asarray(answer)
        if values.ndim and given.dtype == bool:
            raise self._bad(f"the booleans {answer!s}, which could mark good actions or dear ones")
        if values.shape == legal.shape:
            # The costs of illegal actions are not checked.
            if not (values[legal] > -HIGHEST_COST).all():
                raise self._bad(f"the costs {values}, with a NaN or minus infinity")
            # Float32 costs stay so, since their dtype says how far apart equal ones may lie.
            return given if given.dtype == np.float32 else values
        if values.ndim:
            raise self._bad(f"shape {values.shape}")
        is_chosen = np.arange(len(legal)) + space.start == values
        if not is_chosen.any():
            raise self._bad(f"{answer!r}, which is no action of {space}")
        if not legal[is_chosen].all():
            raise self._bad(f"the action {answer!r}, which the mask forbids")
        return np.where(is_chosen, 0.0, 1.0)

    def _bad(self, received: str) -> ValueError:
        actions = self._actions
        wanted = f"one action of {actions.space}"
        if actions.discrete:
            wanted = f"a cost for each action, of shape ({actions.size},), one legal action"
        return ValueError(
            f"The teacher `{teacher_name(self._problem.teacher)}` of the problem {self._name!r} "
            f"must return {wanted}, or None. Received: {received}"
        )
