"""Updates the running statistics with steps that the training loop did not collect."""

from keras_noisy.networks import Statistics
from keras_noisy.runtime import Arrays

_STREAM = "given"


class GivenSteps:
    """Passes a user's or a data set's steps, as `(time, env, ...)` columns, to the statistics."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._waiting: Arrays | None = None

    def normalize(self, steps: Arrays) -> None:
        """Updates the `Normalizer`, if there is one."""
        self._statistics.normalize(steps)

    def scale(self, steps: Arrays) -> None:
        """Updates the layers that scale observations and returns."""
        self._statistics.add(steps, _STREAM)
        self._statistics.flush()

    def scale_after_update(self, steps: Arrays | None) -> None:
        """As `scale`, for the steps of a batch that is about to be learned, if it has new ones."""
        self._waiting = steps
        if self._statistics.is_unready():  # The first batch must not be learned in raw units.
            self.after_update()

    def after_update(self) -> None:
        steps = self._waiting
        self._waiting = None
        if steps is not None:
            self.scale(steps)
