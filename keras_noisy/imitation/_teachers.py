"""The two kinds of teacher that are more than a function of `(observation, info)`."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def is_agent(teacher: object) -> bool:
    """Whether a teacher is a trained agent, which is asked through `act`."""
    return hasattr(teacher, "trainable_weights") and hasattr(teacher, "act")


def teacher_name(teacher: object) -> str:
    return getattr(teacher, "__name__", type(teacher).__name__)


class PlanningTeacher:
    """A teacher with a model of its environment, so that it can label states of its own choice."""

    def begin_episode(self) -> None:
        """Called before each of the student's episodes."""
        raise NotImplementedError

    def selects(self, observation: Any) -> bool:
        """Returns whether a state of the student's episode is worth a label."""
        raise NotImplementedError

    def continuation(
        self, observation: Any, rng: np.random.Generator
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields `(observation, info)` for each next state of a rollout of the teacher's own."""
        raise NotImplementedError
