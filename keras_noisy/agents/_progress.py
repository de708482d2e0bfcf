"""An agent's counters and random streams."""

import dataclasses
from typing import Any

import numpy as np

from keras_noisy._common.seeds import derive_seed


@dataclasses.dataclass
class Progress:
    """How far an agent has been trained, over all its `fit` calls.

    Attributes:
        measured: The last value of each log that an epoch may have no data for.
        fit_end: Where the running `fit` will end, so that a backup can finish it.
        fit_began: Its starting time, so that loggers can tell its rows from an earlier run's.
        fit_bests: The best value that each of its monitoring callbacks has seen.
    """

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    epochs: int = 0
    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    fit_end: int | None = None
    fit_began: float | None = None
    fit_bests: list[float | None] | None = None

    def mean_or_last(self, key: str, values: Any, weights: Any = None) -> float:
        """Returns the mean of `values`. With none, it is the last mean, or NaN before the first."""
        if len(values):
            self.measured[key] = float(np.average(values, weights=weights))
        return self.measured.get(key, float("nan"))


class Streams:
    """Separate generators from one seed, so that no use of one shifts another."""

    _PURPOSES = ("explore", "learn", "act", "networks", "envs", "evaluation")

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.explore, self.learn, self.act = (
            np.random.default_rng(self.seed_for(purpose)) for purpose in self._PURPOSES[:3]
        )

    def seed_for(self, purpose: str, step: int = 0) -> int:
        return derive_seed(self._seed, self._PURPOSES.index(purpose), step)

    def get_state(self) -> dict[str, Any]:
        states = {name: getattr(self, name).bit_generator.state for name in self._PURPOSES[:3]}
        return {"seed": self._seed, **states}

    def set_state(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        for name in self._PURPOSES[:3]:
            getattr(self, name).bit_generator.state = state[name]
