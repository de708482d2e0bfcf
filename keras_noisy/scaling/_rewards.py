"""What the rewards so far say about the size and the level of the returns."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.scaling._outliers import Extremes, Limits
from keras_noisy.scaling._sample import Sample

_SAMPLE_SIZE = 2048
# The scale as a share of the returns' spread. A network then resolves small differences between
# actions, and still reaches the extremes within some hundreds of updates.
_SHARE_OF_SPREAD = 0.1
# The spread is at least the largest return divided by this (Lee et al., 2025).
_MOST_SPREADS = 5.0
# A reward is common if this share of the steps brings it.
_COMMON = 0.25
# A first reward counts in full for this many steps. If it is real, the agent comes back for it,
# and once a few more have come, they say what a reward is like.
_TRUSTED_STEPS = 5000
_FEWEST_GAINS = 3
# Where so few episodes have terminated, the reward for doing so is a first reward too.
_FIRST_TERMINALS = 8
# The steps that decide whether `min_return_scale="auto"` expects an unseen reward, and its size.
_FIRST_STEPS = 1000
_EXPECTED_REWARD = 1.0
_FEW_VALUES = 8
# Fewer steps than these say nothing about how rewards are spread.
_SOME_STEPS = 100
# With fewer steps of float32 than this between the rewards, their differences are lost.
_FEWEST_FLOAT32_STEPS = 2


class Stretch(NamedTuple):
    """Consecutive steps of the environment `source`. `marks` are as in `Extremes`."""

    source: Hashable
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    marks: np.ndarray


class Returns(NamedTuple):
    """The statistics of the discounted returns.

    Attributes:
        scale: What a loss's rewards are divided by.
        level: The mean reward times the mean horizon, which is where values start.
        peak: The size of the largest return, which is 0 while every reward has been 0.
        is_level_free: Whether every policy's values have this level, since either no step
            terminates or each one does.
    """

    scale: float = 1.0
    level: float = 0.0
    peak: float = 0.0
    is_level_free: bool = False


@dataclasses.dataclass
class _Events:
    """What has happened, and at which step. A step of -1 is never."""

    terminals: int = 0
    last_terminal: int = -1
    last_other: int = -1
    first_reward: float = 0.0
    first_reward_step: int = -1
    expects_reward: bool = True


class RewardHistory:
    """Follows the rewards that an agent learns from, and their discounted sums in each episode.

    Args:
        gamma: The discount.
        least_scale: A floor for the scale, or `"auto"` for one while a reward may be unseen.
    """

    def __init__(self, gamma: float, least_scale: float | str) -> None:
        self._gamma = gamma
        self._least_scale = least_scale
        self._events = _Events()
        self.restart()

    def restart(self) -> None:
        self.limits = Limits()
        self._sample = Sample(_SAMPLE_SIZE)
        self._extremes = Extremes()
        self._events = _Events(expects_reward=self._events.expects_reward)
        self._open_sums: dict[Hashable, tuple[float, float]] = {}

    def end_episodes(self) -> None:
        self._open_sums = {}

    def is_surprised_by(self, rewards: np.ndarray, terminated: np.ndarray) -> bool:
        """Whether these steps may change the statistics by much, and so cannot wait."""
        if not self._events.terminals and terminated.any():
            return True
        return bool(np.abs(rewards - self.limits.usual).max() > 2 * self.limits.reach)

    def add(self, stretches: list[Stretch], memory: float) -> None:
        rewards = np.concatenate([stretch.rewards for stretch in stretches])
        terminated = np.concatenate([stretch.terminated for stretch in stretches])
        steps = self._sample.count + np.arange(len(rewards))
        known = np.concatenate([self._sample.columns.get("reward", rewards[:0]), rewards])
        self._note_events(rewards, terminated, steps, known)
        marks = np.concatenate([stretch.marks for stretch in stretches])
        self._extremes.add(rewards, steps, marks, oldest=steps[-1] + 1 - memory)
        self.limits = self._extremes.limits(_lower_median(known), self._trusted(steps[-1]))
        _require_digits(known)
        sums, horizons = np.concatenate([self._running_sums(x) for x in stretches], axis=1)
        rows = {"reward": rewards, "terminated": terminated, "sum": sums, "horizon": horizons}
        self._sample.add(rows, memory)

    def measure(self, memory: float) -> Returns:
        columns = self._sample.columns
        rewards = self.limits.apply(columns["reward"])
        extremes = self.limits.apply(self._extremes.values)
        oldest = max(0, self._sample.count - memory)
        is_level_free = min(self._events.last_terminal, self._events.last_other) < oldest
        end = 1 - self._gamma * (1 - columns["terminated"].mean())
        # If all rewards are equal, only the ends of episodes tell states apart. Values then start
        # at 0, which under a cost for each step is optimistic about the states not yet visited.
        has_level = bool(end) and np.ptp(rewards) > 0
        mean = rewards.mean() if has_level else 0.0
        centre = mean if is_level_free else 0.0
        sums = columns["sum"] - centre * columns["horizon"]
        # A sum that holds a reward which has since proved wild is as large as a usual one at most.
        largest = np.abs(extremes - centre).max()
        sums = np.clip(sums, -largest * columns["horizon"], largest * columns["horizon"])
        peak = max(np.abs(sums).max(), largest)
        scale = _SHARE_OF_SPREAD * max(sums.std(), peak / _MOST_SPREADS)
        return Returns(
            scale=float(max(scale, self._floor()) or 1.0),
            level=float(mean / end) if has_level else 0.0,
            peak=float(peak),
            is_level_free=is_level_free and has_level,
        )

    def get_state(self) -> dict[str, Any]:
        return {
            "sample": self._sample.get_state(),
            "extremes": self._extremes.get_state(),
            "events": dataclasses.asdict(self._events),
            "limits": np.array(self.limits, np.float64),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._sample.set_state(state["sample"])
        self._extremes.set_state(state["extremes"])
        self._events = _Events(**state["events"])
        self.limits = Limits(*state["limits"].tolist())
        self._open_sums = {}

    def _note_events(
        self, rewards: np.ndarray, terminated: np.ndarray, steps: np.ndarray, known: np.ndarray
    ) -> None:
        events = self._events
        is_gain = rewards > 0
        if events.first_reward_step < 0 and is_gain.any():
            first = is_gain.argmax()
            earlier_terminals = events.terminals + terminated[:first].sum()
            is_goal = terminated[first] and earlier_terminals < _FIRST_TERMINALS
            if is_goal or np.mean(known == 0) >= _COMMON:
                events.first_reward = float(rewards[first])
            events.first_reward_step = int(steps[first])
        early = rewards[steps < _FIRST_STEPS]
        if len(early) and events.expects_reward:
            is_best_common = len(known) < _SOME_STEPS or np.mean(known == known.max()) >= _COMMON
            # A cost of moving has a few values. Costs that follow the state are the task itself.
            has_few_values = len(np.unique(known)) <= _FEW_VALUES
            is_small = early.max() <= 0 and early.min() > -_EXPECTED_REWARD / 2
            events.expects_reward = bool(is_small and is_best_common and has_few_values)
        events.terminals += int(terminated.sum())
        events.last_terminal = int(steps[terminated].max(initial=events.last_terminal))
        events.last_other = int(steps[~terminated].max(initial=events.last_other))

    def _trusted(self, step: int) -> float:
        """Returns the highest reward that is not wild, though it may not have recurred."""
        events = self._events
        is_recent = step - events.first_reward_step <= _TRUSTED_STEPS
        is_alone = np.count_nonzero(self._extremes.values > 0) < _FEWEST_GAINS
        if events.first_reward and is_recent and is_alone:
            return _twice(events.first_reward)
        return _twice(self._floor()) or -math.inf

    def _floor(self) -> float:
        if not isinstance(self._least_scale, str):
            return self._least_scale
        if not self._events.expects_reward:
            return 0.0
        gain = min(self._events.first_reward, self._extremes.values.max(initial=0))
        return gain or _EXPECTED_REWARD

    def _running_sums(self, stretch: Stretch) -> np.ndarray:
        """Returns the discounted sums, in each episode so far, of the rewards and of 1."""
        total, horizon = self._open_sums.get(stretch.source, (0.0, 0.0))
        kept = self._gamma * ~(stretch.terminated | stretch.truncated)
        totals = []
        horizons = []
        rewards = self.limits.apply(stretch.rewards)
        for reward, factor in zip(rewards.tolist(), kept.tolist(), strict=True):
            totals.append(total + reward)
            horizons.append(horizon + 1)
            total = factor * totals[-1]
            horizon = factor * horizons[-1]
        self._open_sums[stretch.source] = total, horizon
        return np.array([totals, horizons])


def _twice(reward: float) -> float:
    """A reward that the agent comes back for may be a little larger the next time."""
    return 2 * reward


def _lower_median(values: np.ndarray) -> float:
    """Returns a value that did come: of the two in the middle, that which is nearer to 0."""
    ordered = np.sort(values)
    return float(min(ordered[(len(values) - 1) // 2], ordered[len(values) // 2], key=abs))


def _require_digits(rewards: np.ndarray) -> None:
    size = np.abs(rewards).max()
    span = np.ptp(rewards)
    step = np.spacing(np.float32(size))
    is_lost = 2.0**-40 * size < span < _FEWEST_FLOAT32_STEPS * step
    if len(rewards) >= _SOME_STEPS and is_lost and (rewards != rewards.astype(np.float32)).any():
        raise ValueError(
            f"The rewards lie near {rewards[0]:.6g} and differ by {span:.3g} at most, which is "
            "lost in the float32 that they are stored in. Subtract the offset in the environment."
        )
