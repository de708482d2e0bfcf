"""Feeds updates from a data set that a replay holds, with no steps in between."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from keras_noisy.feeds._feed import Feed
from keras_noisy.feeds._replay import ReplayFeed
from keras_noisy.learning import Burst
from keras_noisy.replay import Dataset

# Values count as diverging once they pass the possible range by this fraction of it.
_TOLERANCE = 0.25


@dataclasses.dataclass
class LoggedFeed(Feed):
    """Makes a burst each time that it is asked, of at most `updates_left()` updates."""

    source: ReplayFeed
    updates_left: Callable[[], int]

    def steps_until_due(self) -> int:
        return 0

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        if not flush:
            yield self.source.draw_logged(min(self.source.burst_length, self.updates_left()))


class ValueLimits:
    """The values that a data set's rewards could add up to, to hold an agent's against."""

    def __init__(self, data: Dataset, gamma: float) -> None:
        discounts = gamma if data._discounts is None else data._discounts
        with np.errstate(all="ignore"):
            for_ever = data.rewards / np.asarray(1 - discounts, np.float32)
        for_ever[data.rewards == 0] = 0  # With gamma = 1, that was 0 / 0.
        self._low, self._high = float(for_ever.min(initial=0)), float(for_ever.max(initial=0))
        self._has_warned = False

    def logs(self, means: Mapping[str, float]) -> dict[str, float]:
        """Takes an epoch's means, and warns once if the policy's value is impossible."""
        value, room = means.get("policy_q_value", 0), _TOLERANCE * (self._high - self._low)
        if room and not (self._has_warned or self._low - room <= value <= self._high + room):
            self._has_warned = True
            warnings.warn(
                f"The values are running away: the policy's is {value:.4g}, and the logged rewards "
                f"can add up to {self._low:.4g} to {self._high:.4g}. Raise `conservatism`, or "
                "lower the learning rate.",
                stacklevel=2,
            )
        return {"q_value_limit": self._high}
