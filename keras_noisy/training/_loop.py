"""The one training loop."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable, Generator, Iterable

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting import Source
from keras_noisy.learning import LoopLearner
from keras_noisy.runtime import Arrays, NonFiniteUpdateError, uninterrupted, watching
from keras_noisy.training._budget import Budget
from keras_noisy.training._callbacks import Callbacks
from keras_noisy.training._progress import Logs, Progress, Tally


@watching()
def run_through(loop: Iterable[None]) -> None:
    for _ in loop:
        pass


def training(
    open_source: Callable[[], Source],
    get_learner: Callable[[], LoopLearner],
    progress: Progress,
    callbacks: Callbacks,
    budget: Budget,
    bar: ProgressBar,
    more_logs: Callable[[Tally], Logs],
) -> Generator[None, None, None]:
    """Alternates between collecting experience and the updates that it makes due.

    It pauses once it has asked the source for steps, and between epochs, so that a user's own loop
    can take those steps. `run_through` runs it without a pause.

    Args:
        open_source: Called at the first epoch, when any backup has been restored.
        get_learner: Called at each epoch, since a callback may have changed a setting.
        progress: The agent's counters.
        callbacks: Run between the bursts, and at the ends of episodes and epochs.
        budget: Says when an epoch and the `fit` end.
        bar: Shows the progress.
        more_logs: Returns further logs at the end of each epoch.
    """
    logs: Logs = {}
    source = None
    learner = get_learner()
    try:
        end = callbacks.begin(budget)
        if budget.position() >= end:
            message = "The backup holds this `fit` as it finished, so no step is left to take."
            warnings.warn(message, stacklevel=5)
        while not budget.is_over(end):
            callbacks("on_epoch_begin", progress.epochs, {})
            learner = get_learner()
            source = source or open_source()
            budget.begin_epoch(end)
            epoch = _Epoch(source, learner, progress, budget)
            for batch in itertools.count():
                callbacks("on_train_batch_begin", batch, {})
                batch_logs = yield from epoch.advance()
                while epoch.episodes:
                    callbacks("on_episode_end", *epoch.episodes.pop(0))
                callbacks("on_train_batch_end", batch, batch_logs)
                bar.advance(budget.length - (end - budget.position()))
                if budget.steps_left() <= 0 or budget.is_over(end):
                    break
            logs = epoch.end(is_last := budget.is_over(end))
            logs |= more_logs(epoch.tally)
            progress.epochs += 1
            callbacks("on_epoch_end", progress.epochs - 1, logs)
            bar.report(logs)
            yield
            if budget.is_over(end) and not (is_last or progress.stopping):
                epoch.end(is_last=True)  # The loop was closed exactly at the end of an epoch.
        # After a stop at an epoch's end, the policy stays the one that was validated and saved.
        learner.discard_waiting()
    except BaseException as error:
        if not (isinstance(error, FloatingPointError) and callbacks.stop_quietly):
            callbacks.abort()
            raise
        warnings.warn(str(error), RuntimeWarning, stacklevel=5)
        progress.stopping = True
    finally:
        progress.forget_fit()
        with uninterrupted():
            learner.close()
        if source is not None:
            source.opened.close()
        bar.close()
    if progress.updates:
        learner.assign_averages()
    callbacks.end(logs)


@dataclasses.dataclass
class _Epoch:
    """One epoch. Ctrl-C may interrupt its collecting, and is held back from all else.

    Attributes:
        episodes: The number and the logs of each episode that callbacks have not yet seen.
    """

    source: Source
    learner: LoopLearner
    progress: Progress
    budget: Budget

    def __post_init__(self) -> None:
        self.keys = self.learner.log_keys
        self.tally = Tally(self.progress.measured)
        self.episodes: list[tuple[int, Logs]] = []

    def advance(self) -> Generator[None, None, Logs]:
        """Collects until a burst is due, learns, and returns the logs of that batch.

        With overlap, it learns what the last call made due while it collects. Either way no burst
        is running when it returns, so callbacks and the replay never meet one.
        """
        learner, source = self.learner, self.source
        self._logs: Logs = {}
        if source.disturbed:
            self._work(learner.cut_episodes)
        try:
            self._work(lambda: self._tally(learner.start(source.actor)))
            wanted = min(learner.steps_until_due(), self.budget.steps_left())
            started = time.perf_counter()
            if wanted:
                source.collect(wanted, self.progress.env_steps)
                yield
            self.tally.collect_seconds += time.perf_counter() - started
        finally:
            self._work(self._absorb)
        self._work(lambda: self._tally(learner.learn(source.actor)))
        return {"step": self.budget.log_step(), **self._logs}

    def end(self, is_last: bool) -> Logs:
        learner, tally = self.learner, self.tally
        self._work(lambda: self._tally(learner.flush()))
        if is_last:
            self._work(learner.end_episodes)
            self._work(lambda: self._tally(learner.flush()))
        logs: Logs = {"step": self.budget.log_step(), "episodes": self.progress.episodes}
        logs |= tally.means(["episode_return", "episode_length", *self.keys])
        logs["steps_per_second"] = tally.steps / tally.seconds
        logs |= learner.exploration_logs()
        logs |= tally.means(["action_disagreement"])
        if not self.source.plays:
            logs = {key: logs[key] for key in ("step", *self.keys)}
        return logs

    def _absorb(self) -> None:
        self.learner.wait()  # The next call runs the policy, which may read the variables.
        try:
            received = self.source.take()
        finally:
            results = self.learner.join()
        self._tally([] if results is None else [results])
        progress = self.progress
        for experience in received:
            if (results := self.learner.observe(experience)) is not None:
                self._logs |= self.tally.add_results(results, self.keys)
            self.tally.add_experience(experience)
            for total, length, step in experience.episodes:
                logs = {"episode_return": total, "episode_length": length}
                logs["step"] = self.budget.log_step(step)
                self.episodes.append((progress.episodes, logs))
                progress.episodes += 1
            progress.env_steps += experience.steps
            if experience.fault:
                raise experience.fault.within(
                    f"Training stopped at step {progress.env_steps + 1}",
                    "That step was not stored or learned from.",
                )

    def _tally(self, bursts: Iterable[Arrays]) -> None:
        for results in bursts:
            self._logs |= self.tally.add_results(results, self.keys)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            with uninterrupted():
                work()
        except NonFiniteUpdateError as error:
            raise FloatingPointError(
                f"Training stopped at {self.budget.where()}: {error}. That burst of updates was "
                "undone. Try a lower learning rate, `global_clipnorm` on the optimizer, or "
                "observations and rewards nearer to 1."
            ) from None
