"""Moves experience into the feed, bursts through the learner, and new weights to the actor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_noisy.acting import Experience, Policy
from keras_noisy.exploration import Probe, Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import Burst, Gradients, Learner
from keras_noisy.networks import Statistics
from keras_noisy.runtime import Arrays
from keras_noisy.training._progress import Progress


@dataclasses.dataclass
class Trainer:
    """The learning side of the loop. It alone publishes weights to the policy's snapshot.

    Attributes:
        strategies: May try the policy after updates, with draws from `rng`.
        after_updates: The algorithm's.
    """

    feed: Feed
    learner: Learner
    policy: Policy
    strategies: Sequence[Strategy]
    progress: Progress
    rng: Any
    statistics: Statistics
    after_updates: Callable[[Arrays], None]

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
        self.feed.close()
        self.statistics.end_episodes()

    def learn(self, flush: bool) -> Iterator[Arrays]:
        """Runs the bursts that are due, and yields the results of each."""
        for burst in self.feed.bursts(self.progress.env_steps, flush):
            yield self.update(burst)
        for states in self.feed.probes():
            for strategy in self.strategies:
                strategy._after_updates(self._probe(states))

    def update(self, burst: Burst) -> Arrays:
        results, weights = self.learner.run(burst, self.progress.updates)
        self.progress.updates += len(results["loss"])
        self.policy.snapshot.set(weights)
        self.feed.feedback(burst, results)
        self._observed(burst.observed)
        self.after_updates(results)
        return results

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        weights = self.learner.apply_gradients(gradients, self.progress.updates)
        self.progress.updates += 1
        self.policy.snapshot.set(weights)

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

        return Probe(self.progress.env_steps, self.rng, policy.perturbation_size, states)
