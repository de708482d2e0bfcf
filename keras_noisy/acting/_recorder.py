"""Turns an actor's single steps into experience."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._source import Episode, Experience
from keras_noisy.envs import Fault, NotFiniteError, Outcome, View
from keras_noisy.replay import Columns

# Limits on the steps that are held as Python objects before they are stacked into arrays.
_MOST_STEPS = 1024
_MOST_BYTES = 32_000_000
# `action_disagreement` is estimated from a sample of the steps, since it runs the policy again.
_FEWEST_BETWEEN_COMPARISONS = 16
_MOST_COMPARED = 64
_LARGEST_FLOAT32 = np.float32(3e38)

# One step of all environments: the view, the actions, the recurrent state, the noise, and then the
# fields of its `Outcome`. It is one plain tuple, since each object that a step keeps alive costs
# time in Python's garbage collector.
_Row = tuple[Any, ...]


class _EpisodeEnd(NamedTuple):
    """`time` indexes the held steps. `score` is the return that the environment reported."""

    time: int
    env: int
    score: float | None


class Recorder:
    """Holds an actor's steps as Python objects, and stacks them when they are taken.

    Args:
        actor: The actor that chooses the actions.
        on_policy: Whether the columns include the noise and the recurrent state of each step.

    Attributes:
        capacity: The most steps to add before the next `take`.
        fault: What was wrong with the step after the held ones, if anything.
    """

    def __init__(self, actor: Actor, on_policy: bool) -> None:
        self._actor = actor
        self._on_policy = on_policy
        self._spaces = actor.policy.spaces
        self._num_envs = actor.context.num_envs
        self._rows: list[_Row] = []
        self._ends: list[_EpisodeEnd] = []
        # The return and the length of each open episode, up to the last `take`.
        self._returns = np.zeros(self._num_envs)
        self._lengths = np.zeros(self._num_envs)
        self._steps_since_comparison = _FEWEST_BETWEEN_COMPARISONS
        self._disagreement = 0.0
        step_bytes = 2 * self._spaces.view_bytes
        self.capacity = max(1, min(_MOST_STEPS, _MOST_BYTES // step_bytes))
        self.fault: Fault | None = None

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def add(self, view: View, actions: np.ndarray, outcome: Outcome) -> None:
        """Holds the step that the actor has just taken."""
        actor = self._actor
        self._rows.append((view, actions, actor.seen_state, actor.context.noise) + outcome)

    def end_episode(self, env: int, score: float | None = None) -> None:
        """Notes that an environment's episode ended at the last step."""
        self._ends.append(_EpisodeEnd(len(self._rows) - 1, env, score))

    def truncate(self, envs: list[int]) -> None:
        """Marks the last held step of each of these environments as truncated."""
        *others, truncated, valid = self._rows[-1]
        truncated = np.array(truncated, bool)
        truncated[envs] = True
        self._rows[-1] = (*others, truncated, valid)
        for env in envs:
            self.end_episode(env)

    def close_episodes(self, envs: Sequence[int]) -> Experience:
        """Ends open episodes whose steps have all been taken, and returns them with no steps."""
        episodes = []
        for env in envs:
            episodes.append(Episode(self._returns.item(env), int(self._lengths[env]), step=0))
            self._returns[env] = 0
            self._lengths[env] = 0
        return Experience(data=None, steps=0, episodes=episodes, disagreement=self._disagreement)

    def take(self) -> list[Experience]:
        """Returns the held steps as one experience, or none if there is nothing to tell."""
        rows = self._rows
        ends = self._ends
        fault = self.fault
        self._rows = []
        self._ends = []
        self.fault = None

        if rows:
            columns, states = self._stack(rows)
            bad_action = first_bad_action(columns["action"])
            if bad_action is None:
                return [self._experience(columns, states, ends, fault)]
            # Only the steps before that action are kept.
            length, fault = bad_action
            if length:
                columns = {name: column[:length] for name, column in columns.items()}
                ends = [end for end in ends if end.time < length]
                return [self._experience(columns, states, ends, fault)]
        if fault is None:
            return []
        return [Experience(None, 0, episodes=[], disagreement=self._disagreement, fault=fault)]

    def _experience(
        self,
        columns: Columns,
        states: np.ndarray | None,
        ends: list[_EpisodeEnd],
        fault: Fault | None,
    ) -> Experience:
        valid = columns["valid"].ravel().nonzero()[0]
        episodes = self._finish_episodes(columns, ends)
        self._measure_disagreement(columns, states, valid)
        return Experience(columns, len(valid), episodes, self._disagreement, fault)

    def _stack(self, rows: list[_Row]) -> tuple[Columns, np.ndarray | None]:
        """Returns `(time, env, ...)` columns, and any recurrent states as `(time * env, size)`."""
        views, actions, states, noise, *outcomes = zip(*rows, strict=True)
        next_views, rewards, terminated, truncated, valid = outcomes
        spaces = self._spaces
        shape = (len(rows), self._num_envs)

        def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate(arrays).reshape(*shape, *arrays[0].shape[1:])

        columns: Columns = {"action": join(actions).astype(spaces.actions.dtype, copy=False)}
        for name, arrays in zip(spaces.fields, zip(*views, strict=True), strict=True):
            columns[name] = join(arrays)
        for name, arrays in zip(spaces.next_fields, zip(*next_views, strict=True), strict=True):
            columns[name] = join(arrays)
        columns["reward"] = np.array(rewards, np.float64)
        columns["terminated"] = np.array(terminated, bool).reshape(shape)
        columns["truncated"] = np.array(truncated, bool).reshape(shape)
        columns["valid"] = np.array(valid, bool).reshape(shape)
        if self._on_policy and noise[0] is not None:
            columns["noise"] = join(noise)
        if not states[0].size:
            return columns, None
        if self._on_policy:
            columns["state"] = join(states)
        return columns, np.concatenate(states)

    def _finish_episodes(self, columns: Columns, ends: list[_EpisodeEnd]) -> list[Episode]:
        """Returns the episodes that ended, and adds the remaining steps to the open ones."""
        rewards = columns["reward"] * columns["valid"]
        steps_so_far = columns["valid"].cumsum(axis=0)
        episodes = []
        for time, env, score in ends:
            own_rewards = rewards[: time + 1, env]
            own_steps = steps_so_far.item(time, env)
            if score is None:
                score = self._returns.item(env) + math.fsum(own_rewards.tolist())
            length = int(self._lengths.item(env)) + own_steps
            episodes.append(Episode(score, length, step=sum(steps_so_far[time].tolist())))
            # The sums below cover all the steps, so this episode's are taken out in advance.
            own_rewards[:] = 0
            self._returns[env] = 0
            self._lengths[env] = -own_steps
        self._returns += rewards.sum(axis=0)
        self._lengths += steps_so_far[-1]
        return episodes

    def _measure_disagreement(
        self, columns: Columns, states: np.ndarray | None, valid: np.ndarray
    ) -> None:
        """Compares some of the actions, evenly spread, with those of the clean policy."""
        self._steps_since_comparison += len(valid)
        if self._steps_since_comparison < _FEWEST_BETWEEN_COMPARISONS or not len(valid):
            return
        self._steps_since_comparison = 0
        chosen = valid
        if len(valid) > _MOST_COMPARED:
            chosen = valid[np.arange(_MOST_COMPARED) * len(valid) // _MOST_COMPARED]

        def pick(name: str) -> np.ndarray:
            column = columns[name]
            return column.reshape(-1, *column.shape[2:]).take(chosen, axis=0)

        arguments = [pick(name) for name in self._spaces.fields]
        if states is not None:
            arguments.append(states[chosen])
        differences = np.abs(self._actor.greedy(arguments) - pick("action"))
        differs = differences.reshape(len(chosen), -1).max(axis=1) > 1e-4
        self._disagreement = float(np.count_nonzero(differs)) / len(chosen)


def first_bad_action(actions: np.ndarray) -> tuple[int, Fault] | None:
    """Returns the first index at which an action is no finite float32, and the error for it."""
    if actions.dtype.kind != "f" or np.abs(actions).max(initial=0) < _LARGEST_FLOAT32:
        return None
    is_bad = ~(np.abs(actions) < _LARGEST_FLOAT32)
    message = f"an action holds {actions[is_bad][0]}. Check the network and the exploration."
    return int(is_bad.nonzero()[0][0]), NotFiniteError(message)
