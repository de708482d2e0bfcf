"""An agent's counters and random streams, and the tally of an epoch."""

import copy
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting import Experience
from keras_noisy.runtime import Arrays
from keras_noisy.training._backups import ExpectedBackup

Logs = dict[str, float]

# A state has these entries only where they differ from the values here.
_IF_SET = {"fit_monitors": None, "fit_description": None, "head_start": 0}


@dataclasses.dataclass
class Progress:
    """How far an agent has been trained, over all its `fit` calls.

    Attributes:
        measured: The last value of each log that an epoch may have no data for.
        fit_end: Where the running `fit` will end, so that a backup can finish it.
        fit_began: Its starting time, so that loggers can tell its rows from an earlier run's.
        fit_bests: The best value that each of its monitoring callbacks has seen.
        fit_monitors: What else each of those remembers, such as the best weights.
        fit_description: What tells its backup from that of another `fit`.
        head_start: The steps that exploration's schedules skip, for what logged data has taught.
        stopping: Whether a callback has asked it to stop.
        resumed: Whether it began from a backup, so that some steps may be logged already.
        last_began: The `fit_began` of the last `fit` in this process.
        is_at_edge: Whether its callbacks are beginning or ending, so that no episode is open.
        expected_backup: Set while a backup is restored.
    """

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    epochs: int = 0
    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    fit_end: int | None = None
    fit_began: float | None = None
    fit_bests: list[float | None] | None = None
    fit_monitors: list[dict[str, Any]] | None = None
    fit_description: dict[str, Any] | None = None
    head_start: int = 0

    def __post_init__(self) -> None:
        # These are no fields, so they are not saved.
        self.stopping = False
        self.resumed = False
        self.last_began: float | None = None
        self.is_at_edge = False
        self.expected_backup: ExpectedBackup | None = None

    @property
    def schedule_step(self) -> int:
        """The step that exploration's schedules see."""
        return self.env_steps + self.head_start

    def forget_fit(self) -> None:
        """Clears what belongs to one `fit`."""
        self.last_began = self.fit_began or self.last_began
        self.fit_end = None
        self.fit_began = None
        self.fit_bests = None
        self.fit_monitors = None
        self.fit_description = None

    def get_state(self) -> dict[str, Any]:
        state = dataclasses.asdict(self)
        return {key: value for key, value in state.items() if value or key not in _IF_SET}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(_IF_SET | copy.deepcopy(state))


class Streams:
    """Separate generators from one seed, so that no use of one shifts another."""

    _PURPOSES = ("explore", "learn", "act", "networks", "envs", "evaluation", "validation")

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.explore, self.learn, self.act = (
            np.random.default_rng(self.seed_for(purpose)) for purpose in self._PURPOSES[:3]
        )

    def seed_for(self, purpose: str, step: int = 0) -> int:
        return derive_seed(self.seed, self._PURPOSES.index(purpose), step)

    def get_state(self) -> dict[str, Any]:
        states = {name: getattr(self, name).bit_generator.state for name in self._PURPOSES[:3]}
        return {"seed": self.seed, **states}

    def set_state(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        for name in self._PURPOSES[:3]:
            getattr(self, name).bit_generator.state = state[name]


class Tally:
    """The values of one epoch.

    Args:
        measured: The last mean of each key, which it keeps up to date.

    Attributes:
        collect_seconds: The time spent on collecting.
    """

    def __init__(self, measured: dict[str, float]) -> None:
        self._measured, self._started, self.collect_seconds = measured, time.perf_counter(), 0.0
        self._values: dict[str, list[float]] = defaultdict(list)
        self._steps: list[int] = []

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def steps(self) -> int:
        return sum(self._steps)

    @property
    def updates(self) -> int:
        return len(self._values["loss"])

    def add_experience(self, experience: Experience) -> None:
        for episode in experience.episodes:
            self._values["episode_return"].append(episode.episode_return)
            self._values["episode_length"].append(episode.length)
        for key, value in experience.measures:
            self._values[key].append(value)
        if experience.steps:
            self._values["action_disagreement"].append(experience.disagreement)
            self._steps.append(experience.steps)

    def add_results(self, results: Arrays, keys: Iterable[str]) -> Logs:
        """Takes the results of a burst, and returns their means."""
        own = {key: results[key].tolist() for key in keys if len(results[key])}
        for key, values in own.items():
            self._values[key] += values
        return {key: sum(values) / len(values) for key, values in own.items()}

    def means(self, keys: Iterable[str]) -> Logs:
        """Returns the mean of each key. A key with no value in this epoch gets NaN."""
        logs = {}
        for key in keys:
            logs[key] = math.nan
            if self._values[key]:
                weights = self._steps if key == "action_disagreement" else None
                logs[key] = float(np.average(self._values[key], weights=weights))
                self._measured[key] = logs[key]
        return logs
