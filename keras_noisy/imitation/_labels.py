"""Asks a teacher about states, and turns its answers into examples."""

from typing import Any

import numpy as np

from keras_noisy.envs import View
from keras_noisy.imitation._costs import HIGHEST_COST, LEAST_CAP, cost_label
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._problem import Problem, is_agent


class Labeller:
    """Labels one problem's states during one epoch, each once.

    Attributes:
        rows: The examples so far.
        has_asked: Whether any state has left the teacher a choice.
    """

    def __init__(
        self, name: str, problem: Problem, examples: Examples, rng: np.random.Generator
    ) -> None:
        self._name, self._examples, self._rng = name, examples, rng
        self._teacher = problem.teacher
        self._dead_end_cost = problem.dead_end_cost
        self._spaces, self._plans = examples.spaces, hasattr(problem.teacher, "_continuation")
        self._seen: set[bytes] = set()
        self.rows: list[bytes] = []
        self.has_asked = False

    def begin_episode(self) -> None:
        if is_agent(self._teacher):
            self._teacher.reset_state()
        elif self._plans:
            self._teacher._begin_episode()

    def visit(self, view: View, observation: Any, info: dict[str, Any]) -> None:
        """Labels a state and, if the teacher can plan, the states of its rollout from there."""
        if self._plans and not self._teacher._selects(observation):
            return
        if self._label(view, observation, info) and self._plans:
            for following in self._teacher._continuation(observation, self._rng):
                # The teacher's rollout from an already seen state has been labelled before.
                if not self._label(self._spaces.stack(following[:1]), *following):
                    break

    def _label(self, view: View, observation: Any, info: dict[str, Any]) -> bool:
        """Returns whether the state is new."""
        teacher, key = self._teacher, self._examples.key(view)
        masked = self._spaces.mask_key is not None
        legal = view[-1][0] if masked else np.ones(self._spaces.actions.size, bool)
        is_new = key not in self._seen
        wanted = is_new and self._spaces.actions.leaves_a_choice(legal)
        if is_new:
            self._seen.add(key)
            self._check(view)
        answer = None
        if is_agent(teacher):
            if wanted or teacher.sequence_length:  # A recurrent teacher must see every step.
                answer = teacher.act(observation, action_mask=legal if masked else None)
        elif wanted:
            try:
                answer = teacher(observation, info)
            except TimeoutError:
                answer = None
        if wanted:
            self.has_asked = True
        if wanted and answer is not None:
            self._store(key, answer, legal)
        return is_new

    def _store(self, key: bytes, answer: Any, legal: np.ndarray) -> None:
        actions = self._spaces.actions
        if not actions.discrete:
            columns = actions.labels(self._action(answer, legal), legal, LEAST_CAP)
            self.rows.append(key + b"".join(np.float32(x).tobytes() for x in columns.values()))
            return
        label = cost_label(self._costs(answer, legal), legal, self._dead_end_cost)
        if label is not None:  # At a dead end there is nothing to learn.
            self.rows.append(key + label.costs.tobytes() + label.cap.tobytes())

    def _action(self, answer: Any, legal: np.ndarray) -> np.ndarray:
        """Returns the teacher's answer as a batch of one action, in the network's format."""
        actions = self._spaces.actions
        try:
            taken = actions.from_env(
                np.reshape(np.asarray(answer, float), (1, *actions.space.shape))
            )
        except (TypeError, ValueError):
            raise self._bad(f"{answer!r:.200}") from None
        if not np.isfinite(taken).all():
            raise self._bad(f"{answer!r:.200}")
        if not actions.are_legal(taken, legal[None]).all():
            raise self._bad(f"the action {answer!r}, which the mask forbids")
        return actions.clip(taken)

    def _costs(self, answer: Any, legal: np.ndarray) -> np.ndarray:
        space = self._spaces.actions.space
        try:
            values = np.asarray(answer, np.float64)
        except (TypeError, ValueError):
            raise self._bad(f"{answer!r:.200}") from None
        if values.ndim and np.asarray(answer).dtype == bool:
            raise self._bad(f"the booleans {answer}, which could mark good actions or dear ones")
        if values.shape == legal.shape:
            # The costs of illegal actions are not checked.
            if not (values[legal] > -HIGHEST_COST).all():
                raise self._bad(f"the costs {values}, with a NaN or minus infinity")
            # Float32 costs stay so, since their dtype says how far apart equal ones may lie.
            is_float32 = np.asarray(answer).dtype == np.float32
            return values.astype(np.float32) if is_float32 else values
        if values.ndim:
            raise self._bad(f"shape {values.shape}")
        chosen = np.arange(len(legal)) + space.start == values
        if not chosen.any():
            raise self._bad(f"{answer!r}, which is no action of {space}")
        if not legal[chosen].all():
            raise self._bad(f"the action {answer!r}, which the mask forbids")
        return np.where(chosen, 0.0, 1.0)

    def _bad(self, what: str) -> ValueError:
        teacher = getattr(self._teacher, "__name__", type(self._teacher).__name__)
        actions = self._spaces.actions
        wanted = f"a cost for each action, of shape ({actions.size},), one legal action,"
        return ValueError(
            f"The teacher `{teacher}` of the problem {self._name!r} must return "
            f"{wanted if actions.discrete else f'one action of {actions.space},'} or None. "
            f"Received: {what}"
        )

    def _check(self, view: View) -> None:
        for field, leaf, array in zip(self._spaces.fields, self._spaces.leaves, view, strict=False):
            fixed = self._examples.fixed.get(field)
            if fixed is not None and not np.array_equal(fixed, array[0]):
                raise ValueError(
                    f"'{leaf.name}' of the problem {self._name!r} left its space, whose bounds "
                    f"are equal. Widen them. Received: {array[0]}"
                )
