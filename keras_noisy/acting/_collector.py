"""Collects experience from a stepper with an actor."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.envs import Stepper
from keras_noisy.replay import Columns

# Limits on what is held as Python objects before it is handed over.
_MOST_STEPS, _MOST_BYTES = 1024, 32_000_000
# With short bursts, a few steps stand for the others in `action_disagreement`.
_FEWEST_BETWEEN_COMPARISONS = 16


class Episode(NamedTuple):
    """A finished episode. `step` is where it ended, counted from the start of its experience."""

    episode_return: float
    length: int
    step: int


class Experience(NamedTuple):
    """Consecutive steps of one group of environments.

    Attributes:
        data: What the agent learns from, or `None`. From a `Collector` it is `(time, env, ...)`
            columns: the spaces' `fields` and `next_fields`, `action`, `reward`, `terminated`,
            `truncated`, `valid`, and `noise` if it is kept. Workers may send gradients instead,
            and a teacher sends labels.
        steps: The number of transitions.
        episodes: The episodes that ended.
        disagreement: The share of the actions that differ from the clean policy's.
        fault: What was not finite in the step after these, if anything.
        stream: Tells groups of environments apart.
        measures: Further values for the epoch's logs.
    """

    data: Any
    steps: int
    episodes: list[Episode]
    disagreement: float
    fault: str | None = None
    stream: int = 0
    measures: tuple[tuple[str, float], ...] = ()


class Source:
    """Where an agent's experience comes from: a `Collector`, workers, or teachers."""

    def __init__(self) -> None:
        self.received: list[Experience] = []
        self.opened = contextlib.ExitStack()

    def collect(self, steps: int, first_step: int) -> None:
        """Gathers up to about `steps` steps. Ctrl-C may interrupt it."""
        raise NotImplementedError

    def take(self) -> list[Experience]:
        """Hands over what was gathered, without waiting."""
        received, self.received = self.received, []
        return received


class Collector(Source):
    """The source that steps environments in this process."""

    def __init__(self, stepper: Stepper, actor: Actor, keep_noise: bool = False) -> None:
        super().__init__()
        self._stepper, self._actor, self._keep_noise = stepper, actor, keep_noise
        self._rows: list[tuple[Any, ...]] = []
        self._ends: list[tuple[int, int, float | None]] = []
        self._returns, self._lengths = np.zeros((2, stepper.num_envs))
        self._uncompared, self._disagreement = _FEWEST_BETWEEN_COMPARISONS, 0.0
        step_bytes = 2 * sum(math.prod(s) * dtype.itemsize for s, dtype in stepper.spaces.specs)
        self._most = max(1, min(_MOST_STEPS, _MOST_BYTES // step_bytes))

    def collect(self, steps: int, first_step: int) -> None:
        stepper, actor, rows, context = self._stepper, self._actor, self._rows, self._actor.context
        step, end = first_step, first_step + min(steps, self._most)
        while step < end:
            view = stepper.view
            actions = actor.act(view, stepper.started, step)
            rows.append((view, actions, actor.seen_state, context._noise, *stepper.step(actions)))
            step += stepper.transitions
            for env in stepper.ended:
                self._ends.append((len(rows) - 1, env, stepper.score(env)))

    def take(self) -> list[Experience]:
        rows, ends, self._rows, self._ends = self._rows, self._ends, [], []
        if not rows:
            return []
        columns, states = self._stack(rows)
        length, fault = _first_fault(columns)
        if fault:
            columns = {name: column[:length] for name, column in columns.items()}
            ends = [end for end in ends if end[0] < length]
        valid = columns["valid"].ravel().nonzero()[0]
        episodes = self._tally(columns, ends)
        disagreement = self._compare(columns, states, valid)
        return [Experience(columns if length else None, len(valid), episodes, disagreement, fault)]

    def _stack(self, rows: list[tuple[Any, ...]]) -> tuple[Columns, Any]:
        views, actions, states, noise, next_views, rewards, *flags = zip(*rows, strict=True)
        spaces, shape = self._stepper.spaces, (len(rows), self._stepper.num_envs)

        def join(arrays: Any) -> np.ndarray:
            return np.concatenate(arrays).reshape(*shape, *arrays[0].shape[1:])

        columns: Columns = {"action": join(actions).astype(spaces.actions.dtype, copy=False)}
        for names, group in ((spaces.fields, views), (spaces.next_fields, next_views)):
            columns.update(zip(names, map(join, zip(*group, strict=True)), strict=True))
        try:
            columns["reward"] = np.array(rewards, np.float64).reshape(shape)
        except ValueError:  # Some rewards are arrays of one number.
            columns["reward"] = np.array(
                [[np.asarray(r).item() for r in row] for row in rewards], float
            )
        for name, values in zip(("terminated", "truncated", "valid"), flags, strict=True):
            columns[name] = np.array(values, bool).reshape(shape)
        if self._keep_noise and noise[0] is not None:
            columns["noise"] = join(noise)
        return columns, np.concatenate(states) if states[0].size else None

    def _tally(self, columns: Columns, ends: list[tuple[int, int, float | None]]) -> list[Episode]:
        valid = columns["valid"]
        if not len(valid):
            return []
        rewards, episodes = columns["reward"] * valid, []
        steps = valid.sum(1).cumsum() if ends else valid
        for time, env, score in ends:
            total = self._returns[env] + rewards[: time + 1, env].sum()
            length = self._lengths[env] + valid[: time + 1, env].sum()
            total = total if score is None else score
            episodes.append(Episode(float(total), int(length), int(steps[time])))
            # Take back what the sums below will add of the episodes that are over.
            rewards[: time + 1, env] = self._returns[env] = 0
            self._lengths[env] -= length
        self._returns += rewards.sum(0)
        self._lengths += valid.sum(0)
        return episodes

    def _compare(self, columns: Columns, states: Any, valid: np.ndarray) -> float:
        """Measures the disagreement on up to 64 of the steps, evenly spread."""
        self._uncompared += len(valid)
        if self._uncompared < _FEWEST_BETWEEN_COMPARISONS or not len(valid):
            return self._disagreement
        chosen = valid if len(valid) <= 64 else valid[np.arange(64) * len(valid) // 64]
        *arguments, taken = (
            columns[name].reshape(-1, *columns[name].shape[2:]).take(chosen, 0)
            for name in (*self._stepper.spaces.fields, "action")
        )
        greedy = self._actor.greedy(arguments if states is None else [*arguments, states[chosen]])
        changed = np.abs(greedy - taken).reshape(len(chosen), -1).max(1) > 1e-4
        self._uncompared, self._disagreement = 0, float(np.count_nonzero(changed)) / len(chosen)
        return self._disagreement


def _first_fault(columns: Columns) -> tuple[int, str | None]:
    """Returns the first time at which a value is no finite float32, and what that value is."""
    first, fault = len(columns["reward"]), None
    for name in sorted(columns, key=lambda name: name == "action"):  # A cause before its effect.
        column = columns[name][:first]
        if column.dtype.kind == "f" and not np.abs(column).max(initial=0) < np.float32(3e38):
            bad = ~(np.abs(column) < 3e38)
            first = int(bad.nonzero()[0][0])
            what = "the reward is" if name == "reward" else "an observation holds"
            fault = f"{'an action holds' if name == 'action' else what} {column[bad][0]}"
    return first, fault
