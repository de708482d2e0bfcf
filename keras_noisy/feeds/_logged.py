"""Feeds updates from a data set that a replay holds, with no steps in between."""

import dataclasses
from collections.abc import Callable, Iterator

from keras_noisy.feeds._feed import Feed
from keras_noisy.feeds._replay import ReplayFeed
from keras_noisy.feeds._value_limits import ValueLimits
from keras_noisy.learning import LARGEST_BONUS, Burst
from keras_noisy.runtime import Arrays


@dataclasses.dataclass
class LoggedFeed(Feed):
    """Makes a burst each time that it is asked, of at most `updates_left()` updates."""

    source: ReplayFeed
    updates_left: Callable[[], int]
    limits: ValueLimits

    def steps_until_due(self) -> int:
        return 0

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        if not flush:
            yield self.source.logged_burst(min(self.source.burst_length, self.updates_left()))

    def feedback(self, burst: Burst, results: Arrays) -> None:
        if LARGEST_BONUS in results:
            self.limits.allow_bonus(float(results[LARGEST_BONUS].max()))
        if "policy_q_value" in results:
            self.limits.watch(results["policy_q_value"], updates=len(results["loss"]))
