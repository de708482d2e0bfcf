"""The collecting and learning of one epoch."""

import contextlib
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

from keras_noisy.acting import Experience, Source
from keras_noisy.learning import LoopLearner
from keras_noisy.runtime import Arrays, NonFiniteUpdateError, uninterrupted
from keras_noisy.training._budget import Budget
from keras_noisy.training._metrics import OWN_LOGS, EpochMetrics, Logs
from keras_noisy.training._progress import Progress
from keras_noisy.training._watcher import Watcher


class Epoch:
    """Moves experience from a source to a learner, and counts what happens.

    Ctrl-C may interrupt the collecting. It is held back from all else, so that no update and no
    write to a replay is left half done.
    """

    def __init__(
        self,
        source: Source,
        learner: LoopLearner,
        progress: Progress,
        budget: Budget,
        watchers: Sequence[Watcher],
    ) -> None:
        taken = (OWN_LOGS | learner.exploration_logs().keys()) & set(learner.log_keys)
        if taken:
            raise ValueError(
                f"A loss or an add-on returns {sorted(taken)}, which the agent logs itself. "
                "Give it another name."
            )
        for watcher in watchers:
            watcher.check_names({*learner.exploration_logs(), *learner.log_keys})
        self.metrics = EpochMetrics(progress.measured)
        self._source = source
        self._learner = learner
        self._progress = progress
        self._budget = budget
        self._watchers = watchers
        self._batch_logs: Logs = {}
        self._episodes: list[tuple[int, Logs]] = []

    def advance(self) -> Generator[None, None, Logs]:
        """Collects until a burst is due, learns, and returns the logs of that batch.

        With overlap, it learns what the last call made due while it collects. Either way no burst
        is running when it returns, so callbacks and the replay never meet one.
        """
        learner = self._learner
        source = self._source
        self._batch_logs = {}
        try:
            with self._learning():
                if source.disturbed:
                    learner.cut_episodes()
                self._record(learner.start(source.actor))
            wanted = min(learner.steps_until_due(), self._budget.steps_left())
            started = time.perf_counter()
            if wanted:
                source.collect(wanted, self._progress.env_steps)
                yield
            self.metrics.collect_seconds += time.perf_counter() - started
        finally:
            with self._learning():
                self._receive()
        with self._learning():
            self._record(learner.learn(source.actor))
        return {"step": self._budget.log_step(), **self._batch_logs}

    def take_episodes(self) -> list[tuple[int, Logs]]:
        """Returns the number and the logs of each episode that has ended since the last call."""
        episodes = self._episodes
        self._episodes = []
        return episodes

    def flush(self) -> None:
        """Makes the updates that are due, although they are fewer than a burst."""
        with self._learning():
            self._record(self._learner.flush())

    def end_episodes(self) -> None:
        """Counts the open episodes as truncated, and makes the last updates of a run."""
        with self._learning():
            self._learner.end_episodes()
        self.flush()

    def logs(self) -> Logs:
        metrics = self.metrics
        logs: Logs = {"step": self._budget.log_step()}
        if not self._source.plays:
            return logs | metrics.means(self._learner.log_keys)
        logs["episodes"] = self._progress.episodes
        logs |= metrics.means(["episode_return", "episode_length", *self._learner.log_keys])
        logs["steps_per_second"] = metrics.steps / metrics.seconds
        logs |= self._learner.exploration_logs()
        return logs | metrics.means(["action_disagreement"])

    def _receive(self) -> None:
        actor = self._source.actor
        if actor is None or not actor.runs_in_numpy:
            self._learner.wait()  # `take` runs the policy, which may read the variables.
        try:
            received = self._source.take()
        finally:
            results = self._learner.join()
        self._record([results])
        for experience in received:
            self._observe(experience)

    def _observe(self, experience: Experience) -> None:
        progress = self._progress
        self._record([self._learner.observe(experience)])
        self.metrics.add_experience(experience)
        for watcher in self._watchers:
            watcher.observe(experience)
        for episode in experience.episodes:
            logs = {
                "episode_return": episode.episode_return,
                "episode_length": episode.length,
                "step": self._budget.log_step(episode.step),
                **(episode.info or {}),
            }
            self._episodes.append((progress.episodes, logs))
            progress.episodes += 1
        progress.env_steps += experience.steps
        if experience.fault:
            raise experience.fault.within(
                f"Training stopped at step {progress.env_steps + 1}",
                "That step was not stored or learned from.",
            )

    def _record(self, bursts: Iterable[Arrays | None]) -> None:
        for results in bursts:
            if results is not None:
                self._batch_logs |= self.metrics.add_results(results, self._learner.log_keys)

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        try:
            with uninterrupted():
                yield
        except NonFiniteUpdateError as error:
            raise FloatingPointError(
                f"Training stopped at {self._budget.where()}: {error}. That burst of updates was "
                "undone. Try a lower learning rate, `global_clipnorm` on the optimizer, or "
                "observations and rewards nearer to 1."
            ) from None
