"""Gathers the values that become an epoch's logs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from keras_noisy.acting import Experience
from keras_noisy.runtime import Arrays

Logs = dict[str, float]

#: The logs of the loop itself. A loss's result of the same name would be mixed with one of them.
OWN_LOGS = {
    "step",
    "episodes",
    "episode_return",
    "episode_length",
    "steps_per_second",
    "action_disagreement",
    "noise_disagreement",
    "action_gap",
    "noise_spread",
    "learning_rate",
    "return_scale",
}
#: These begin when the environment first reports a success or a failure, which may be in any epoch.
LATE_LOGS = {"success_rate", "val_success_rate"}


class EpochMetrics:
    """The values of one epoch.

    Args:
        measured: The last mean of each key, which `means` keeps up to date.

    Attributes:
        collect_seconds: The time spent on collecting.
    """

    def __init__(self, measured: Logs) -> None:
        self.collect_seconds = 0.0
        self._measured = measured
        self._started = time.perf_counter()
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
        means = {}
        for key in keys:
            values = results[key].tolist()
            if values:
                self._values[key] += values
                means[key] = sum(values) / len(values)
        return means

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
