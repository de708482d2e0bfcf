"""Turns an actor's single steps into experience."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.acting._actor import LARGE_VIEW_BYTES, Actor
from keras_noisy.acting._comparison import Comparison, gaps_and_shifts, share_that_differs
from keras_noisy.acting._source import Episode, Experience
from keras_noisy.envs import EpisodeInfos, Fault, NotFiniteError, Outcome, View
from keras_noisy.replay import DEPARTS, PROBABILITY, Columns

# Limits on the steps that are held as Python objects before they are stacked into arrays.
_MOST_STEPS = 1024
_MOST_BYTES = 32_000_000
# Disagreement is estimated from a sample of the steps, since it runs the policy again.
_FEWEST_BETWEEN_COMPARISONS = 16
_MOST_COMPARED = 64
_MOST_LARGE_VIEWS_COMPARED = 4
# A comparison keeps this many bytes of its observations, or else one.
_KEPT_BYTES = 64_000
_LARGEST_FLOAT32 = np.float32(3e38)

# One step of all environments: the view, the actions, the recurrent state, the noise, the policy's
# results, whether there is a guide, its number, and then the fields of its `Outcome`. It is one
# plain tuple, since each object that a step keeps alive costs time in the garbage collector.
_Row = tuple[Any, ...]
_STATE = 2
_NOISE = 3
_RESULTS = 4


class _EpisodeEnd(NamedTuple):
    """`time` indexes the held steps. `score` is the return that the environment reported."""

    time: int
    env: int
    score: float | None
    info: dict[str, float]


class Recorder:
    """Holds an actor's steps as Python objects, and stacks them when they are taken.

    Args:
        actor: The actor that chooses the actions.
        on_policy: Whether the columns include the noise and the recurrent state of each step.
        episode_infos: Has what the running episodes have reported in `info`.

    Attributes:
        capacity: The most steps to add before the next `take`.
        fault: What was wrong with the step after the held ones, if anything.
    """

    def __init__(self, actor: Actor, on_policy: bool, episode_infos: EpisodeInfos) -> None:
        self._actor = actor
        self._episode_infos = episode_infos
        self._on_policy = on_policy
        self._spaces = actor.policy.spaces
        self._num_envs = actor.context.num_envs
        self._rows: list[_Row] = []
        self._ends: list[_EpisodeEnd] = []
        # The return and the length of each open episode, up to the last `take`.
        self._returns = np.zeros(self._num_envs)
        self._lengths = np.zeros(self._num_envs)
        self._steps_since_comparison = 0
        self._has_compared = False
        self._disagreement = 0.0
        is_large = self._spaces.view_bytes > LARGE_VIEW_BYTES
        self._places = _spread_places(_MOST_LARGE_VIEWS_COMPARED if is_large else _MOST_COMPARED)
        step_bytes = 2 * self._spaces.view_bytes
        self.capacity = max(1, min(_MOST_STEPS, _MOST_BYTES // step_bytes))
        self.fault: Fault | None = None

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def add(self, view: View, actions: np.ndarray, outcome: Outcome) -> None:
        """Holds the step that the actor has just taken."""
        actor = self._actor
        context = actor.context
        choice = (view, actions, actor.seen_state, context.noise, actor.results)
        self._rows.append((*choice, context.has_guide, context.step, *outcome))

    def end_episode(self, env: int, score: float | None = None) -> None:
        """Notes that an environment's episode ended at the last step."""
        info = self._episode_infos.take(env)
        self._ends.append(_EpisodeEnd(len(self._rows) - 1, env, score, info))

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
            length = int(self._lengths[env])
            info = self._episode_infos.take(env)
            episodes.append(Episode(self._returns.item(env), length, step=0, info=info))
            self._returns[env] = 0
            self._lengths[env] = 0
        return Experience(data=None, steps=0, episodes=episodes, disagreement=self._disagreement)

    def count_earlier_steps(self, steps: int) -> None:
        """Adds to the length of the open episodes."""
        self._lengths += steps

    def take(self) -> list[Experience]:
        """Returns the held steps as one experience, or none if there is nothing to tell."""
        rows = self._rows
        ends = self._ends
        fault = self.fault
        self._rows = []
        self._ends = []
        self.fault = None

        if rows:
            columns = self._stack(rows)
            bad_action = first_bad_action(columns["action"])
            if bad_action is None:
                return [self._experience(columns, rows, ends, fault)]
            # Only the steps before that action are kept.
            length, fault = bad_action
            if length:
                columns = {name: column[:length] for name, column in columns.items()}
                ends = [end for end in ends if end.time < length]
                return [self._experience(columns, rows, ends, fault)]
        if fault is None:
            return []
        return [Experience(None, 0, episodes=[], disagreement=self._disagreement, fault=fault)]

    def _experience(
        self,
        columns: Columns,
        rows: list[_Row],
        ends: list[_EpisodeEnd],
        fault: Fault | None,
    ) -> Experience:
        valid = columns["valid"].ravel().nonzero()[0]
        episodes = self._finish_episodes(columns, ends)
        comparison = self._compare(columns, rows, valid)
        return Experience(
            data=columns,
            steps=len(valid),
            episodes=episodes,
            disagreement=self._disagreement,
            fault=fault,
            comparison=comparison,
            info_keys=self._episode_infos.given,
        )

    def _stack(self, rows: list[_Row]) -> Columns:
        """Returns `(time, env, ...)` columns."""
        views, actions, states, noise, results, has_guide, steps, *outcomes = zip(
            *rows, strict=True
        )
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
        if any(has_guide) and not self._on_policy:
            differs = join(actions) != join([each[0] for each in results])
            columns[DEPARTS] = differs.reshape(*shape, -1).any(-1) & np.array(has_guide)[:, None]
        if self._actor.knows_chances and not self._on_policy:
            columns[PROBABILITY] = self._actor.chances_of(
                actions=columns["action"].ravel(),
                steps=np.repeat(steps, self._num_envs),
                view=[
                    columns[name].reshape(-1, *columns[name].shape[2:]) for name in spaces.fields
                ],
                results=list(map(np.concatenate, zip(*results, strict=True))),
            ).reshape(shape)
        if self._on_policy and noise[0] is not None:
            columns["noise"] = join(noise)
        if self._on_policy and states[0].size:
            columns["state"] = join(states)
        return columns

    def _finish_episodes(self, columns: Columns, ends: list[_EpisodeEnd]) -> list[Episode]:
        """Returns the episodes that ended, and adds the remaining steps to the open ones."""
        rewards = columns["reward"] * columns["valid"]
        steps_so_far = columns["valid"].cumsum(axis=0)
        episodes = []
        for time, env, score, info in ends:
            own_rewards = rewards[: time + 1, env]
            own_steps = steps_so_far.item(time, env)
            if score is None:
                score = self._returns.item(env) + math.fsum(own_rewards.tolist())
            length = int(self._lengths.item(env)) + own_steps
            step = sum(steps_so_far[time].tolist())
            episodes.append(Episode(score, length, step=step, info=info))
            # The sums below cover all the steps, so this episode's are taken out in advance.
            own_rewards[:] = 0
            self._returns[env] = 0
            self._lengths[env] = -own_steps
        self._returns += rewards.sum(axis=0)
        self._lengths += steps_so_far[-1]
        return episodes

    def _compare(self, columns: Columns, rows: list[_Row], valid: np.ndarray) -> Comparison | None:
        """Compares some of the steps with the clean policy, and updates the disagreement.

        Returns:
            The noisy layers' part in it, for a policy that has such layers or Q-values.
        """
        self._steps_since_comparison += len(valid)
        steps = self._steps_since_comparison
        if (self._has_compared and steps < _FEWEST_BETWEEN_COMPARISONS) or not len(valid):
            return None
        self._steps_since_comparison = 0
        self._has_compared = True
        chosen = valid
        if len(valid) > len(self._places):
            chosen = valid[(self._places * len(valid)).astype(np.intp)]

        def pick(name: str) -> np.ndarray:
            column = columns[name]
            return column.reshape(-1, *column.shape[2:]).take(chosen, axis=0)

        actor = self._actor
        arguments = [pick(name) for name in self._spaces.fields]
        mask = None if self._spaces.mask_key is None else arguments[-1]
        if actor.policy.recurrent:
            arguments.append(np.concatenate([row[_STATE] for row in rows])[chosen])
        clean = actor.decide(arguments)
        self._disagreement = share_that_differs(clean["action"], pick("action"))
        if not (actor.policy.noise_layout.size or "values" in clean):
            return None
        noisy = self._with_layer_noise(rows, chosen, arguments) or clean
        gaps, shifts = gaps_and_shifts(clean, noisy, mask, self._spaces.actions)
        kept = max(1, _KEPT_BYTES // sum(array[0].nbytes for array in arguments))
        return Comparison(
            steps=steps,
            disagreement=share_that_differs(clean["action"], noisy["action"]),
            gaps=gaps,
            shifts=shifts,
            arguments=[array[:kept].copy() for array in arguments],
        )

    def _with_layer_noise(
        self, rows: list[_Row], chosen: np.ndarray, arguments: list[np.ndarray]
    ) -> dict[str, np.ndarray] | None:
        """Returns the policy's results at the chosen steps with only its layers' noise, if any."""
        actor = self._actor
        if not actor.is_noisy:
            return None
        if actor.is_perturbed:
            noise = np.concatenate([row[_NOISE] for row in rows])[chosen]
            return actor.decide_with_noise(arguments, noise)
        return {
            name: np.concatenate([row[_RESULTS][place] for row in rows])[chosen]
            for place, name in enumerate(actor.policy.names)
            if name in ("action", "values", "logits")
        }


def _spread_places(count: int) -> np.ndarray:
    """Returns where the compared steps lie, as shares of all.

    Multiples of the golden ratio shift each within its stretch, so that the sample keeps in step
    with no rhythm of the task.
    """
    return (np.arange(count) + np.arange(count) * 0.618034 % 1) / count


def first_bad_action(actions: np.ndarray) -> tuple[int, Fault] | None:
    """Returns the first index at which an action is no finite float32, and the error for it."""
    if actions.dtype.kind != "f" or np.abs(actions).max(initial=0) < _LARGEST_FLOAT32:
        return None
    is_bad = ~(np.abs(actions) < _LARGEST_FLOAT32)
    message = f"an action holds {actions[is_bad][0]}. Check the network and the exploration."
    return int(is_bad.nonzero()[0][0]), NotFiniteError(message)
