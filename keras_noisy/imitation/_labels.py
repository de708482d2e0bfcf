"""Asks a teacher about states, and turns its answers into examples."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_noisy.envs import View
from keras_noisy.imitation._answers import AnswerReader
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._problem import Problem
from keras_noisy.imitation._teachers import PlanningTeacher, is_agent


class Labeller:
    """Labels one problem's states during one epoch, each once.

    Args:
        name, problem: The problem, and its name in this `fit`.
        blank: An empty data set of the problem's spaces.
        rng: Draws the rollouts of a teacher that plans.

    Attributes:
        rows: The examples so far.
        has_asked: Whether any state has left the teacher a choice.
    """

    def __init__(
        self, name: str, problem: Problem, blank: Examples, rng: np.random.Generator
    ) -> None:
        self._name = name
        self._teacher = problem.teacher
        self._blank = blank
        self._spaces = blank.spaces
        self._rng = rng
        self._reader = AnswerReader(name, problem, blank.spaces.actions)
        self._seen: set[bytes] = set()
        self.rows: list[bytes] = []
        self.has_asked = False

    def begin_episode(self) -> None:
        if is_agent(self._teacher):
            self._teacher.reset_state()
        elif isinstance(self._teacher, PlanningTeacher):
            self._teacher.begin_episode()

    def visit(self, view: View, observation: Any, info: dict[str, Any]) -> None:
        """Labels a state and, if the teacher can plan, the states of its rollout from there."""
        teacher = self._teacher
        if not isinstance(teacher, PlanningTeacher):
            self._label(view, observation, info)
        elif teacher.selects(observation) and self._label(view, observation, info):
            for following, following_info in teacher.continuation(observation, self._rng):
                is_new = self._label(self._spaces.stack([following]), following, following_info)
                if not is_new:  # The teacher's rollout from there has been labelled before.
                    break

    def _label(self, view: View, observation: Any, info: dict[str, Any]) -> bool:
        """Returns whether the state is new."""
        key = self._blank.key(view)
        is_new = key not in self._seen
        if is_new:
            self._seen.add(key)
            self._require_fixed_parts(view)
        legal = np.ones(self._spaces.actions.size, bool)
        if self._spaces.mask_key is not None:
            [legal] = view[-1]

        if is_new and self._spaces.actions.leaves_a_choice(legal):
            self.has_asked = True
            answer = self._ask(observation, info, legal)
            label = None if answer is None else self._reader.label(answer, legal)
            if label is not None:
                self.rows.append(key + label)
        elif is_agent(self._teacher) and self._teacher.sequence_length:
            self._ask(observation, info, legal)  # A recurrent teacher must see every step.
        return is_new

    def _ask(self, observation: Any, info: dict[str, Any], legal: np.ndarray) -> ArrayLike | None:
        if is_agent(self._teacher):
            mask = None if self._spaces.mask_key is None else legal
            return self._teacher.act(observation, action_mask=mask)
        try:
            return self._teacher(observation, info)
        except TimeoutError:
            return None

    def _require_fixed_parts(self, view: View) -> None:
        for field, leaf, array in zip(self._spaces.fields, self._spaces.leaves, view, strict=False):
            fixed = self._blank.fixed.get(field)
            if fixed is not None and not np.array_equal(fixed, array[0]):
                raise ValueError(
                    f"'{leaf.name}' of the problem {self._name!r} left its space, whose bounds "
                    f"are equal. Widen them. Received: {array[0]}"
                )
