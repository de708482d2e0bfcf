"""The one training loop."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

import keras

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting import Source
from keras_noisy.learning import LoopLearner
from keras_noisy.runtime import uninterrupted, watching
from keras_noisy.training._backups import restore_or_start
from keras_noisy.training._budget import Budget
from keras_noisy.training._callbacks import Callbacks
from keras_noisy.training._epoch import Epoch
from keras_noisy.training._metrics import EpochMetrics, Logs
from keras_noisy.training._progress import Progress
from keras_noisy.training._run_lock import OpenRun
from keras_noisy.training._watcher import Watcher


@dataclasses.dataclass
class Run:
    """One call of `fit`, `interact` or `fit_offline`.

    It alternates between collecting experience and the updates that this makes due.

    Attributes:
        lock: Says that the agent is in this run.
        get_learner: Called at each epoch, since a callback may have changed a setting.
        budget: Says when an epoch and the run end.
        progress: The agent's counters.
        callbacks: Run between the bursts, and at the ends of episodes and epochs.
        verbose: As in `fit`.
        describe: Returns JSON values that tell this run's backup from another's.
        more_logs: Returns further logs at the end of each epoch.
        watchers: See each experience, for logs and messages of their own.
        source: Where the experience comes from, once the first epoch has begun.
    """

    lock: OpenRun
    get_learner: Callable[[], LoopLearner]
    budget: Budget
    progress: Progress
    callbacks: Callbacks
    verbose: int | str = 0
    describe: Callable[[], dict[str, Any]] = dict
    more_logs: Callable[[EpochMetrics], Logs] = lambda metrics: {}
    watchers: Sequence[Watcher] = ()

    def __post_init__(self) -> None:
        self.source: Source | None = None
        self._logs: Logs = {}

    @watching()
    def complete(self, open_source: Callable[[], Source]) -> keras.callbacks.History:
        """Runs the loop to its end."""
        for _ in self.loop(open_source):
            pass
        return self.callbacks.history

    def loop(self, open_source: Callable[[], Source]) -> Generator[None, None, None]:
        """Pauses whenever it has asked the source for steps, and between epochs.

        A user's own loop takes those steps during the pause. `open_source` is called in the first
        epoch, when any backup has been restored.
        """
        self._learner = self.get_learner()
        self._bar = ProgressBar(self.verbose, self.budget.total, self.budget.unit)
        self.progress.logs_updates = self.budget.logs_updates
        has_failed = False
        try:
            end = self._begin()
            while not self.budget.is_over(end):
                yield from self._epoch(open_source, end)
            # After a stop at an epoch's end, the policy stays the one that was validated and saved.
            self._learner.discard_waiting()
        except BaseException as error:
            if not (isinstance(error, FloatingPointError) and self.callbacks.stop_quietly):
                self.callbacks.abort()
                raise
            warnings.warn(str(error), RuntimeWarning, stacklevel=6)
            self.progress.stopping = True
            has_failed = True
        finally:
            self._close()
        if self.progress.updates:
            self._learner.assign_averages()
        with self.lock.between_episodes():
            self.callbacks.end(self._logs)
        if not has_failed:
            for watcher in self.watchers:
                watcher.end()

    def _begin(self) -> int:
        """Starts the callbacks, and returns where the run ends. A backup brings its own end."""
        self.progress.forget_fit()
        self.progress.stopping = False
        with self.lock.between_episodes():
            restore_or_start(
                backups=self.callbacks.backups,
                budget=self.budget,
                progress=self.progress,
                lock=self.lock,
                describe=self.describe,
            )
            self.callbacks.begin()
        for watcher in self.watchers:
            watcher.begin()
        end = self.progress.fit_end
        assert end is not None
        if self.budget.position() >= end:
            message = "The backup holds this `fit` as it finished, so no step is left to take."
            warnings.warn(message, stacklevel=7)
        return end

    def _epoch(self, open_source: Callable[[], Source], end: int) -> Generator[None, None, None]:
        budget = self.budget
        callbacks = self.callbacks
        number = self.progress.epochs

        callbacks("on_epoch_begin", number, {})
        self._learner = self.get_learner()
        with uninterrupted():
            self._learner.begin_epoch()
        if self.source is None:
            self.source = open_source()
        budget.begin_epoch(end)
        epoch = Epoch(self.source, self._learner, self.progress, budget, self.watchers)

        for batch in itertools.count():
            callbacks("on_train_batch_begin", batch, {})
            batch_logs = yield from epoch.advance()
            for episode, episode_logs in epoch.take_episodes():
                callbacks("on_episode_end", episode, episode_logs)
            callbacks("on_train_batch_end", batch, batch_logs)
            self._bar.advance(budget.length - (end - budget.position()))
            if budget.steps_left() <= 0 or budget.is_over(end):
                break

        is_last = budget.is_over(end)
        epoch.flush()
        if is_last:
            epoch.end_episodes()
        with uninterrupted():
            self._learner.end_epoch()
        self._logs = epoch.logs()
        for watcher in self.watchers:
            self._logs |= watcher.end_epoch()
        self._logs |= self.more_logs(epoch.metrics)
        self.progress.epochs += 1
        callbacks("on_epoch_end", number, self._logs)
        self._bar.report(self._logs)

        yield
        was_closed_in_pause = budget.is_over(end) and not (is_last or self.progress.stopping)
        if was_closed_in_pause:
            with uninterrupted():
                self._learner.begin_epoch()
                epoch.end_episodes()
                self._learner.end_epoch()
            epoch.logs()  # The last measured values then count these updates, as after a `fit`.

    def _close(self) -> None:
        self.progress.forget_fit()
        with contextlib.ExitStack() as closing:  # Each closes, even if one before it fails.
            closing.callback(self._bar.close)
            if self.source is not None:
                closing.callback(self.source.opened.close)
            with uninterrupted():
                self._learner.close()
