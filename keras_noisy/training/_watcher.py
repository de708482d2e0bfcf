"""The base of what watches a run's experience."""

from keras_noisy.acting import Experience
from keras_noisy.training._metrics import Logs


class Watcher:
    """Sees each experience of one run, and changes none. It may add logs, or speak at the end."""

    def begin(self) -> None:
        """Called before the first epoch, when any backup has been restored."""

    def check_names(self, taken: set[str]) -> None:
        """Refuses a log of its own whose name the learner's logs have `taken`."""

    def observe(self, experience: Experience) -> None:
        raise NotImplementedError

    def end_epoch(self) -> Logs:
        """Returns its logs of the epoch. A key that it has once given stays, as NaN if need be."""
        return {}

    def end(self) -> None:
        """Called after the callbacks have ended, unless the run has failed."""
