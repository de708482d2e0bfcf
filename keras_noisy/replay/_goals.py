"""What an environment's goal convention says about a step that had another goal."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

#: Takes achieved goals, desired goals and `info`s, as `compute_reward` does.
GoalFunction = Callable[[Any, Any, Any], Any]

# A few rewards may be glitches, or lie on the other side of a threshold after rounding.
_FEWEST_MISMATCHES = 20
_MOST_SHARE_OF_MISMATCHES = 0.1


def call_on_rows(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Calls a function that takes one goal at a time."""
    results = [function(own, wanted, {}) for own, wanted in zip(achieved, desired, strict=True)]
    return np.array(results, np.float64).reshape(len(achieved))


def call_on_batch(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    infos = np.full(len(achieved), {}, object)
    return np.array(function(achieved, desired, infos), np.float64).reshape(len(achieved))


class GoalRule:
    """Calls a goal function on many goals: at once, if that gives what single calls do."""

    def __init__(self, function: GoalFunction) -> None:
        self.function = function
        self._call: Callable[..., np.ndarray] | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            if self._call is None:
                self._call = (
                    call_on_batch if self._takes_batches(achieved, desired) else call_on_rows
                )
            return self._call(self.function, achieved, desired)
        except Exception as error:
            error.add_note(
                "`Hindsight` called this with other goals and an empty `info`. Pass it a "
                "`compute_reward` of the two goals alone, or pass `replay=kn.replay.Uniform(...)`."
            )
            raise

    def _takes_batches(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        # These rows have goals that were reached, and others.
        own = achieved[[0, -1, 0, -1, 0, -1, 0]]
        wanted = np.concatenate([desired[[0, -1]], own[2:5], own[[0, 1]]])
        singly = call_on_rows(self.function, own, wanted)
        try:
            return np.allclose(call_on_batch(self.function, own, wanted), singly)
        except Exception:  # A function for one goal may fail in any way on several.
            return False


@dataclasses.dataclass
class RewardRecord:
    """Compares an environment's own steps with what `compute_reward` says of them.

    Attributes:
        steps: Those that can tell. A sparse reward agrees on most steps that miss their goal.
        best_reward: The highest reward so far.
        best_ends: Whether every step with that reward has terminated, as a reached goal may.
        worst_reward: The lowest so far.
    """

    steps: int = 0
    mismatches: int = 0
    best_reward: float | None = None
    best_ends: bool = False
    worst_reward: float | None = None

    def add(self, rewards: np.ndarray, computed: np.ndarray, terminated: np.ndarray) -> None:
        differs = ~np.isclose(rewards, computed, rtol=1e-3, atol=1e-4 * np.abs(computed).max())
        worst = float(
            computed.min(initial=np.inf if self.worst_reward is None else self.worst_reward)
        )
        steps = self.steps + int(np.sum(differs | (computed > worst)))
        mismatches = self.mismatches + int(differs.sum())
        if (
            mismatches >= max(_FEWEST_MISMATCHES, _MOST_SHARE_OF_MISMATCHES * steps)
            and differs.any()
        ):
            raise ValueError(
                f"A step paid {rewards[differs][0]:g} where `compute_reward` gives "
                f"{computed[differs][0]:g}, so `Hindsight` cannot know what another goal would "
                "have paid. A wrapper may change the rewards or the goals. Pass "
                "`replay=kn.replay.Hindsight(capacity, compute_reward=...)` with a function that "
                "gives the rewards which the agent gets, or `replay=kn.replay.Uniform(capacity)`."
            )
        self.steps = steps
        self.mismatches = mismatches
        best = float(computed.max())
        self.worst_reward = worst
        if self.best_reward is None or best > self.best_reward:
            self.best_reward = best
            self.best_ends = True
        self.best_ends &= bool(terminated[computed == self.best_reward].all())

    def terminates(self, rewards: np.ndarray) -> np.ndarray:
        """Returns which rewards would have ended their episode, by what the real ones did."""
        if self.best_reward is not None and self.best_reward == self.worst_reward:
            # No real goal has been reached, and arriving is all that can be learned so far.
            return rewards > self.best_reward + 1e-6 * abs(self.best_reward)
        if not self.best_ends:
            return np.zeros(len(rewards), bool)
        return rewards == self.best_reward
