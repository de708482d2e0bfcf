"""Gathers experience into rollouts of one shape."""

from collections import defaultdict

import numpy as np

from keras_noisy.agents._collector import Experience
from keras_noisy.agents._rollout import episode_steps
from keras_noisy.envs._spaces import MASK
from keras_noisy.replay._transition import Columns


class RolloutBuffer:
    """Holds the steps since the last update.

    Args:
        timed: Whether rows get their `episode_step`.

    Attributes:
        steps: How many transitions it holds.
    """

    def __init__(self, timed: bool) -> None:
        self.steps, self._timed = 0, timed
        self._pieces: dict[int, list[Columns]] = defaultdict(list)
        self._widths: dict[int, int] = {}
        self._ages: dict[tuple[int, int], int] = defaultdict(int)

    @property
    def slack(self) -> int:
        """By how many steps a rollout can pass its length, since environments step together."""
        return sum(self._widths.values()) - len(self._widths)

    def add(self, experience: Experience) -> None:
        self._pieces[experience.stream].append(experience.columns)
        self._widths[experience.stream] = experience.columns["valid"].shape[1]
        self.steps += experience.steps

    def take(self) -> Columns:
        """Returns flat rows, one environment's after another's. The last of each is truncated."""
        streams = [self._flatten(*item) for item in self._pieces.items()]
        self.steps, self._pieces = 0, defaultdict(list)
        return _joined(streams)

    def _flatten(self, stream: int, pieces: list[Columns]) -> Columns:
        columns = _joined(pieces)
        columns.pop(f"next_{MASK}", None)
        valid = columns.pop("valid")
        envs, times = valid.T.nonzero()
        order = times * valid.shape[1] + envs
        rows = {name: x.reshape(-1, *x.shape[2:]).take(order, 0) for name, x in columns.items()}
        rows["reward"] = rows["reward"].astype(np.float32)
        if self._timed:
            rows["episode_step"] = self._times(stream, envs, rows["terminated"] | rows["truncated"])
        rows["truncated"] |= np.diff(envs, append=-1) != 0
        return rows

    def _times(self, stream: int, envs: np.ndarray, ended: np.ndarray) -> np.ndarray:
        times = np.zeros(len(envs), np.float32)
        for env in np.unique(envs).tolist():
            own = (envs == env).nonzero()[0]
            times[own] = episode_steps(ended[own], self._ages[stream, env])
            self._ages[stream, env] = 0 if ended[own[-1]] else int(times[own[-1]]) + 1
        return times


def padded(rows: Columns, capacity: int) -> Columns:
    """Fills up to `capacity` rows with copies of the last, which `valid` tells apart."""
    size, index = len(rows["action"]), np.arange(capacity)
    if size < capacity:
        rows = {name: column.take(index, 0, mode="clip") for name, column in rows.items()}
    # Sorted, since the order of the names is part of what a compiled update is kept under.
    return dict(sorted(rows.items())) | {"valid": index < size}


def _joined(pieces: list[Columns]) -> Columns:
    if len(pieces) == 1:
        return dict(pieces[0])
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
