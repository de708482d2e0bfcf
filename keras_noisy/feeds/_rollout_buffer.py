"""Gathers collected steps into a rollout."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from keras_noisy.acting import Experience
from keras_noisy.feeds._rollout import episode_steps
from keras_noisy.replay import Columns


class RolloutBuffer:
    """Holds the steps since the last update.

    Attributes:
        steps: How many transitions it holds.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._pieces: dict[Hashable, list[Columns]] = defaultdict(list)
        # For each stream, how far each of its environments is into its episode.
        self._ages: dict[Hashable, np.ndarray] = {}
        self._slack: dict[Hashable, int] = {}

    @property
    def overshoot(self) -> int:
        """By how many steps a rollout can pass its length, since environments step together."""
        return sum(len(ages) - 1 for ages in self._ages.values()) + sum(self._slack.values())

    def add(self, experience: Experience) -> None:
        self._pieces[experience.stream].append(experience.data)
        self._ages.setdefault(experience.stream, np.zeros(experience.data["valid"].shape[1]))
        self._slack[experience.stream] = experience.slack
        self.steps += experience.steps

    def cut(self) -> None:
        """Counts the open episodes as truncated."""
        for stream, ages in self._ages.items():
            if stream in self._pieces:
                self._pieces[stream][-1]["truncated"][-1] = True
            else:
                ages[:] = 0

    def take(self) -> Columns:
        """Returns flat rows, one environment's after another's. The last of each is truncated."""
        streams = [self._flatten(stream, pieces) for stream, pieces in self._pieces.items()]
        self.steps = 0
        self._pieces = defaultdict(list)
        return _joined(streams)

    def _flatten(self, stream: Hashable, pieces: list[Columns]) -> Columns:
        columns = _joined(pieces)
        valid = columns.pop("valid")
        envs, times = valid.T.nonzero()
        order = times * valid.shape[1] + envs
        rows = {
            name: column.reshape(-1, *column.shape[2:]).take(order, 0)
            for name, column in columns.items()
        }
        has_ended = rows["terminated"] | rows["truncated"]
        is_last = np.diff(envs, append=-1) != 0
        is_first = np.roll(is_last, 1)
        ages = self._ages[stream]
        places = episode_steps(has_ended | is_last, ages[envs] * is_first)
        ages[envs[is_last]] = (places[is_last] + 1) * ~has_ended[is_last]
        rows["truncated"] |= is_last
        return rows | {"reward": rows["reward"].astype(np.float32), "episode_step": places}


def _joined(pieces: list[Columns]) -> Columns:
    if len(pieces) == 1:
        return dict(pieces[0])
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
