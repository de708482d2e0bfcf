"""The one route by which steps reach the statistics."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.runtime import Arrays
from keras_noisy.scaling._observations import ObservationHistory
from keras_noisy.scaling._rewards import RewardHistory, Stretch
from keras_noisy.scaling._sample import Sample
from keras_noisy.scaling._stages import Change, Stages

#: The stream of steps that come in batches, in any order and perhaps more than once.
BATCHES = "batches"
#: The stream of a data set's steps.
LOGGED = "logged"

# Statistics are updated in batches, since an update costs as much as several steps. Steps wait
# until they add this share to all that came before, or reach one of these limits.
_GROWTH = 1 / 8
_MOST_STEPS = 1000
_MOST_BYTES = 32_000_000
# The fewest steps that count. With fewer, the scale would shrink to the spread of a good policy's
# returns, while the values still span those of a poor one.
_MEMORY = 100_000
# Wider observations are images or one-hots, whose entries have no units of their own.
_WIDEST_TO_COMPARE = 1024
_WINDOW_SIZE = 512
_ENDS = "reward", "terminated", "truncated"


class _Waiting(NamedTuple):
    stream: Hashable
    steps: Arrays


class History:
    """Gathers steps, and passes them on to the histories of observations and of rewards.

    Attributes:
        observations, rewards: Each is `None` if that part is not scaled.
        memory: How many of the latest steps count.
        seen: How many steps it has ever counted.
        stage_start: How many it had counted when the task went on in other units, or 0.
    """

    def __init__(
        self, observations: ObservationHistory | None, rewards: RewardHistory | None
    ) -> None:
        self.observations = observations
        self.rewards = rewards
        self.memory = _MEMORY
        self.seen = 0
        self.stage_start = 0
        self._stages = Stages()
        self._has_new_stage = False
        self._last_windows = [0, 0]
        self._start_window()
        self.discard_waiting()

    def remember(self, steps: int) -> None:
        """Makes the statistics cover at least so many steps, as many as a replay holds."""
        self.memory = max(steps, _MEMORY)

    def take_new_stage(self) -> int | None:
        """Returns the steps of a stage in other units, if one has begun since the last call."""
        if not self._has_new_stage:
            return None
        self._has_new_stage = False
        return int(self.seen - self.stage_start + self._waiting_steps)

    def wanted(self, steps: Arrays) -> Arrays:
        """Returns the columns of `steps` that it reads."""
        fields = self.observations.entries.fields if self.observations else []
        return {name: steps[name] for name in (*fields, *_ENDS, "valid") if name in steps}

    def add(self, steps: Arrays, stream: Hashable) -> bool:
        """Takes `(time, env, ...)` columns, and returns whether it is time to `flush`."""
        steps = self.wanted(steps)
        count = int(np.count_nonzero(steps["valid"]))
        if not count or not (self.observations or self.rewards):
            return False
        self._waiting.append(_Waiting(stream, steps))
        self._waiting_steps += count
        self._waiting_bytes += sum(column.nbytes for column in steps.values())
        due = min(_MOST_STEPS, _GROWTH * (self.seen - self.stage_start))
        if self._waiting_steps >= due or self._waiting_bytes >= _MOST_BYTES:
            return True
        if self.rewards is None:
            return False
        valid = steps["valid"]
        return self.rewards.is_surprised_by(steps["reward"][valid], steps["terminated"][valid])

    def flush(self) -> bool:
        """Counts the waiting steps, and returns whether there were any."""
        waiting = self._waiting
        count = self._waiting_steps
        self.discard_waiting()
        if not waiting:
            return False
        self.seen += int(count)
        rows = np.zeros((count, 0))
        if self.observations:
            entries = self.observations.entries
            rows = entries.join({name: _joined(waiting, name) for name in entries.fields})
        streams = {stream for stream, _ in waiting}
        change = None if BATCHES in streams else self._watch_for_stage(waiting, rows)
        # Steps in which the agent misread its observations say nothing about how it will fare.
        was_blind = change is not None and change.of_observations
        has_new_rewards = change is not None and change.of_rewards
        if self.observations and not was_blind:
            self.observations.add(rows, self.memory)
        if self.rewards and (has_new_rewards or not was_blind):
            self.rewards.add(_stretches(waiting, rows), self.memory)
        return True

    def discard_waiting(self) -> None:
        self._waiting: list[_Waiting] = []
        self._waiting_steps = 0
        self._waiting_bytes = 0

    def end_episodes(self) -> None:
        if self.rewards:
            self.rewards.end_episodes()

    def restart(self) -> None:
        """Forgets all the steps so far."""
        for part in (self.observations, self.rewards):
            if part is not None:
                part.restart()

    def get_state(self) -> dict[str, Any]:
        return {
            "counts": [self.seen, self.stage_start, self._window_episodes, *self._last_windows],
            "window": self._window.get_state(),
            "stages": self._stages.get_state(),
            "observations": self.observations and self.observations.get_state(),
            "rewards": self.rewards and self.rewards.get_state(),
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        """With `None`, it starts again from nothing."""
        self.discard_waiting()
        self.restart()
        self._start_window()
        self._stages = Stages()
        self._has_new_stage = False
        self.seen = 0
        self.stage_start = 0
        self._last_windows = [0, 0]
        if state is None:
            return
        self.seen, self.stage_start, self._window_episodes, *self._last_windows = state["counts"]
        self._window.set_state(state["window"])
        self._stages.set_state(state["stages"])
        for name, part in {"observations": self.observations, "rewards": self.rewards}.items():
            if part is not None and state[name] is not None:
                part.set_state(state[name])

    def _start_window(self) -> None:
        self._window = Sample(_WINDOW_SIZE)
        self._window_episodes = 0

    def _watch_for_stage(self, waiting: list[_Waiting], rows: np.ndarray) -> Change | None:
        """Begins a stage with the waiting steps, if they complete a window in other units."""
        count = len(rows)
        if rows.shape[1] > _WIDEST_TO_COMPARE:
            rows = rows[:, :0]
        rewards = _joined(waiting, "reward") * (self.rewards is not None)
        self._window.add({"rows": rows, "reward": rewards}, math.inf)
        ends = _joined(waiting, "terminated") | _joined(waiting, "truncated")
        self._window_episodes += int(ends.sum())
        envs = sum({stream: steps["valid"].shape[1] for stream, steps in waiting}.values())
        is_logged = any(stream == LOGGED for stream, _ in waiting)
        if not self._stages.is_full(self._window.count, self._window_episodes, envs):
            return None
        window = self._window
        mixed_steps = sum(self._last_windows) + window.count - count
        self._last_windows = [self._last_windows[-1], window.count]
        self._start_window()
        if is_logged:
            self._stages.start_from(window.columns["rows"], window.columns["reward"])
            return None
        change = self._stages.change_in(window.columns["rows"], window.columns["reward"])
        if change is None:
            return None
        self.stage_start = self.seen - int(count)
        self._has_new_stage = True
        if change.of_rewards and self.rewards:
            self.rewards.restart()
        if change.of_observations and self.observations:
            self.observations.convert(change.factor, change.shift, mixed_steps)
        return change


def _joined(waiting: list[_Waiting], name: str) -> np.ndarray:
    return np.concatenate([steps[name][steps["valid"]] for _, steps in waiting])


def _stretches(waiting: list[_Waiting], rows: np.ndarray) -> list[Stretch]:
    """Returns the steps of each environment, in order. `rows` are their observations."""
    groups: dict[tuple[Hashable, int], list[Arrays]] = {}
    start = 0
    for stream, steps in waiting:
        marks = np.full(steps["valid"].shape, np.nan)
        end = start + np.count_nonzero(steps["valid"])
        if stream == BATCHES:
            weights = np.sqrt(np.arange(2, 2 + rows.shape[1]))
            marks[steps["valid"]] = (rows[start:end] * weights).sum(1)
        start = int(end)
        steps = steps | {"mark": marks}
        groups.setdefault((stream, steps["valid"].shape[1]), []).append(steps)
    stretches = []
    for (stream, envs), group in groups.items():
        names = (*_ENDS, "mark", "valid")
        joined = {name: np.concatenate([steps[name] for steps in group]) for name in names}
        for env in range(envs):
            own = {name: column[joined["valid"][:, env], env] for name, column in joined.items()}
            stretch = Stretch(
                source=(stream, env),
                rewards=own["reward"].astype(float),
                terminated=own["terminated"],
                truncated=own["truncated"],
                marks=own["mark"],
            )
            stretches.append(stretch)
    return stretches
