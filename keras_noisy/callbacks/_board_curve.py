"""One run's place in a TensorBoard folder."""

import contextlib

from keras_noisy.callbacks._event_files import EventLog
from keras_noisy.callbacks._run_folder import RunFolder
from keras_noisy.callbacks._runs import Fit
from keras_noisy.callbacks._tags import LogTags


class BoardCurve:
    """Claims a folder under `root` for a `fit` that starts at `step`, and holds its log.

    Attributes:
        log: Where the summaries go.
        tags: Names the logs.
        sigma_step: The last step whose sigma is written.
        points: How many points it has been given.
        is_described: Whether the folder has the graph and the settings.
    """

    def __init__(self, root: str, fit: Fit, step: int, fingerprint: str) -> None:
        self._folder = RunFolder(root, fit)
        self._folder.claim(step, fingerprint)
        self.log = EventLog(self._folder.path)
        self.sigma_step = self.log.last_step
        self.tags = LogTags()
        self.points = 0
        self.is_described = False

    def advance(self, step: int, fingerprint: str) -> None:
        """Records that the curve reaches `step`. If a fork has taken the folder, the log moves."""
        # If the folder cannot be written, the log says so when it is flushed.
        with contextlib.suppress(OSError):
            self._folder.advance(step, fingerprint)
        if self.log.folder != self._folder.path:
            self.log.close()
            self.log = EventLog(self._folder.path)
            self.is_described = False
