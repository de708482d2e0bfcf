"""The batches that a user passes to `train_on_batch` or `compute_gradients`."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_noisy.exploration import Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import Burst
from keras_noisy.networks import Statistics
from keras_noisy.runtime import Arrays

# No schedule has a point as late as this step.
_LAST_STEP = 2**53


class StuckStrategies(NamedTuple):
    """The strategies in use that a loop of the user's own may keep from changing.

    Attributes:
        scheduled: Those with a schedule, while nothing has advanced `env_steps`.
        adaptive: Those that adapt on states from the replay.
    """

    scheduled: list[Strategy]
    adaptive: list[Strategy]


def stuck_strategies(strategies: Sequence[Strategy], env_steps: int) -> StuckStrategies:
    scheduled = [] if env_steps else [each for each in strategies if _has_schedule(each)]
    return StuckStrategies(scheduled, adaptive=[each for each in strategies if each.adapts])


class GivenBatches:
    """Turns them into bursts, and shows the statistics any steps that no replay has seen.

    Args:
        take_in: Updates the statistics of the scaling layers with such steps.
    """

    def __init__(self, take_in: Callable[[Arrays | None], None]) -> None:
        self._take_in = take_in
        self._has_warned = False
        self._steps: Arrays | None = None

    def to_burst(
        self, batch: object, whole: bool, feed: Feed, statistics: Statistics, stuck: StuckStrategies
    ) -> Burst:
        """Checks a batch, and refuses a loop in which the agent would not explore as it should."""
        burst = feed.from_batch(batch, whole)
        steps = feed.new_steps(burst)
        _require_moving(stuck, has_replay=steps is None)
        if not self._has_warned and (unused := feed.unused_settings(burst)):
            self._has_warned = True
            warnings.warn(
                f"The batch holds single steps, and is learned as it is, without {unused[0]}. "
                "Rewards then spread more slowly than in `fit` or `interact`. `n_step=1` says "
                "that this is meant.",
                stacklevel=4,
            )
        self._steps = steps
        if steps is not None and burst.observed is None:
            statistics.normalize(steps)
        if statistics.is_unready():  # Otherwise the first batch would be learned in raw units.
            self.finish()
        return burst

    def finish(self) -> None:
        """Call it after the update. The statistics then take in the last batch."""
        steps = self._steps
        self._steps = None
        self._take_in(steps)


def _require_moving(stuck: StuckStrategies, has_replay: bool) -> None:
    if stuck.scheduled:
        raise ValueError(
            f"The agent has explored, but `agent.env_steps` is still 0, so the schedule of "
            f"`{type(stuck.scheduled[0]).__name__}` would stay at its start. Add 1 to "
            "`agent.env_steps` after each step, or use `agent.interact`."
        )
    if stuck.adaptive and not has_replay:
        raise ValueError(
            f"`{type(stuck.adaptive[0]).__name__}` adapts on the states in the agent's replay, "
            "which has none. Store each step with `agent.replay.add`, or use `agent.interact`."
        )


def _has_schedule(strategy: Strategy) -> bool:
    # As text, NaN equals itself.
    return repr(strategy.logs(0)) != repr(strategy.logs(_LAST_STEP))
