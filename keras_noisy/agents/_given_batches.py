"""The batches that a user passes to `train_on_batch` or `compute_gradients`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from keras_noisy.exploration import Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import Burst
from keras_noisy.networks import Statistics
from keras_noisy.runtime import Arrays


class GivenBatches:
    """Turns them into bursts, and warns once of the settings that such a loop does not use.

    Args:
        take_in: Updates the statistics with steps that no replay has seen.
    """

    def __init__(self, take_in: Callable[[Arrays | None], None]) -> None:
        self._take_in, self._has_warned = take_in, False
        self._steps: Arrays | None = None

    def to_burst(
        self, batch: Any, whole: bool, feed: Feed, statistics: Statistics, stuck: Sequence[Strategy]
    ) -> Burst:
        """`stuck` are the strategies in use that cannot change as they would in `fit`."""
        burst = feed.from_batch(batch, whole)
        self._steps = feed.new_steps(burst)
        if not self._has_warned and (unused := _unused_settings(burst, feed, statistics, stuck)):
            self._has_warned = True
            warnings.warn(
                f"A loop of `replay.add` and `train_on_batch` skips {' and '.join(unused)}. "
                "`agent.interact` is a loop of your own that uses every setting.",
                stacklevel=4,
            )
        if statistics.is_unready():  # Otherwise the first batch would be learned in raw units.
            self.finish()
        return burst

    def finish(self) -> None:
        """Call it after the update. The statistics then take in the last batch."""
        steps, self._steps = self._steps, None
        self._take_in(steps)


def stuck_strategies(strategies: Sequence[Strategy], env_steps: int) -> list[Strategy]:
    """Returns those that adapt during `fit`, and those with a schedule that nothing advances."""
    return [
        strategy
        for strategy in strategies
        if type(strategy)._after_updates is not Strategy._after_updates
        or (not env_steps and repr(strategy.logs(0)) != repr(strategy.logs(2**53)))
    ]


def _unused_settings(
    burst: Burst, feed: Feed, statistics: Statistics, stuck: Sequence[Strategy]
) -> list[str]:
    unused, normalizer = feed.unused_settings(burst), statistics.normalizer
    if normalizer is not None and burst.observed is None and not normalizer.count.numpy():
        unused.append("`normalize_observations=True`")
    return unused + [f"what changes over time in `{type(x).__name__}`" for x in stuck]
