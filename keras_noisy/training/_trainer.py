"""Moves experience into the feed, bursts through the learner, and new weights to the actor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from keras_noisy.acting import Actor, Experience, Policy
from keras_noisy.exploration import Probe, Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import Burst, Gradients, Learner
from keras_noisy.networks import Statistics
from keras_noisy.runtime import Arrays
from keras_noisy.training._progress import Progress

# A shorter burst takes no longer than handing it to another thread.
_FEWEST_TO_OVERLAP = 8


@dataclasses.dataclass
class Trainer:
    """The learning side of the loop. It alone publishes weights to the policy's snapshot.

    Attributes:
        strategies: May try the policy after updates, with draws from `rng`.
        after_updates: The algorithm's.
        overlap: As in `compile`.
    """

    feed: Feed
    learner: Learner
    policy: Policy
    strategies: Sequence[Strategy]
    progress: Progress
    rng: Any
    statistics: Statistics
    after_updates: Callable[[Arrays], None]
    overlap: bool | str

    def __post_init__(self) -> None:
        self._thread: futures.ThreadPoolExecutor | None = None
        self._running: tuple[Burst, futures.Future[Any]] | None = None
        self._finished: tuple[Arrays, np.ndarray] | None = None

    def overlaps(self, actor: Actor | None) -> bool:
        """Whether bursts run while `actor` collects. It never depends on a clock."""
        if actor is None or not (self.overlap and self.feed.may_lag) or self.feed.burst_length == 1:
            return False
        # A compiled policy would compete with the burst for the same cores.
        is_worth_it = (
            self.feed.burst_length >= _FEWEST_TO_OVERLAP and actor.exploring.reads_snapshot
        )
        return self.overlap is True or is_worth_it

    def observe(self, experience: Experience) -> Arrays | None:
        """Takes experience. A worker's gradients are applied at once, and give their results."""
        data, results = experience.data, None
        if isinstance(data, Gradients):
            self.apply_gradients(data.values)
            results, data = data.results, data.observed
            self._observed(data)
        elif data is not None:
            self._observed(self.feed.add(experience))
        if isinstance(data, dict) and self.statistics.add(data, experience.stream):
            self.policy.snapshot.expire()
        return results

    def end_episodes(self) -> None:
        """Counts the open episodes as truncated, before the last updates of a `fit`."""
        self.feed.end_episodes()
        self.statistics.end_episodes()
        self.policy.snapshot.expire()

    def cut_episodes(self) -> None:
        """Counts the open episodes as truncated, within a `fit` that goes on with new ones."""
        self.feed.cut_episodes()
        self.statistics.end_episodes()
        self.policy.snapshot.expire()

    def close(self) -> None:
        """Ends a `fit`, also one that failed."""
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None
        self.feed.close()
        self.statistics.end_episodes()

    def learn(self, flush: bool) -> Iterator[Arrays]:
        """Runs the bursts that are due, and yields the results of each."""
        for burst in self.feed.bursts(self.progress.env_steps, flush):
            yield self.update(burst)
        self.probe()

    def start(self, actor: Actor) -> Iterator[Arrays]:
        """As `learn`, but leaves the last burst running. Only `actor` may run until `join`."""
        for burst in self.feed.bursts(self.progress.env_steps, False):
            if self.feed.has_another():
                yield self.update(burst)
                continue
            run, is_compiled = self.learner.load(burst, self.progress.updates)
            actor.hold()
            # The first runs here, since only the main thread can answer Ctrl-C while it compiles.
            self._running = burst, self._submit(run) if is_compiled else _completed(run)

    def wait(self) -> None:
        """Returns when no burst is running. Any thread may call it."""
        if (running := self._running) is not None:
            futures.wait([running[1]])

    def settle(self) -> None:
        """Completes the agent's state with a burst that was left running. The policy still lags."""
        if self._running is not None:
            (burst, future), self._running = self._running, None
            self._finished = future.result()
            self._record(burst, self._finished[0])

    def join(self) -> Arrays | None:
        """Gives the policy the weights of the burst left running, and returns its results."""
        try:
            self.settle()
        finally:
            (results, weights), self._finished = self._finished or (None, None), None
            if self.policy.snapshot.is_held:
                self.policy.snapshot.release(weights)
        return results

    def probe(self) -> None:
        for states in self.feed.probes():
            for strategy in self.strategies:
                strategy.adapt(self._probe(states))

    def update(self, burst: Burst) -> Arrays:
        results, weights = self.learner.load(burst, self.progress.updates)[0]()
        self.policy.snapshot.set(weights)
        self._record(burst, results)
        return results

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        weights = self.learner.apply_gradients(gradients, self.progress.updates)
        self.progress.updates += 1
        self.policy.snapshot.set(weights)

    def _submit(self, run: Callable[[], Any]) -> futures.Future[Any]:
        if self._thread is None:
            self._thread = futures.ThreadPoolExecutor(1, "keras_noisy")
            self._device = tf.add(0.0, 0.0).device  # A `tf.device` scope is thread-local.
        return self._thread.submit(_on_device, self._device, run)

    def _record(self, burst: Burst, results: Arrays) -> None:
        self.progress.updates += len(results["loss"])
        self.feed.feedback(burst, results)
        self._observed(burst.observed)
        self.after_updates(results)

    def _observed(self, steps: Arrays | None) -> None:
        if steps is not None and self.statistics.normalize(steps):
            self.policy.snapshot.expire()

    def _probe(self, draw: Callable[[], Any]) -> Probe:
        policy = self.policy

        def run(view: Any, perturbation: Any) -> Arrays:
            outputs = policy.try_on(view, perturbation)
            if "values" in outputs:  # A softmax of them must not depend on the rewards' units.
                outputs["values"] = outputs["values"] / np.asarray(
                    self.statistics.return_scale(), outputs["values"].dtype
                )
            return outputs

        def states() -> tuple[Any, Callable[[Any], Arrays]]:
            view = draw()
            return None if policy.spaces.mask_key is None else view[-1], functools.partial(
                run, view
            )

        return Probe(self.progress.schedule_step, self.rng, policy.perturbation_size, states)


def _completed(run: Callable[[], Any]) -> futures.Future[Any]:
    future: futures.Future[Any] = futures.Future()
    try:
        future.set_result(run())
    except Exception as error:
        future.set_exception(error)
    return future


def _on_device(device: str, run: Callable[[], Any]) -> Any:
    with tf.device(device):
        return run()
