"""Moves experience into the feed, bursts through the learner, and new weights to the actor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_noisy.acting import Experience, Policy
from keras_noisy.exploration import Probe, Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import Burst, Gradients, Learner
from keras_noisy.runtime import Arrays
from keras_noisy.training._progress import Progress


@dataclasses.dataclass
class Trainer:
    """The learning side of the loop. It alone publishes weights to the policy's snapshot.

    Attributes:
        strategies: May try the policy after updates, with draws from `rng`.
        take_in: Gives steps to the statistics, and says whether that changed a weight.
        after_updates: The algorithm's.
    """

    feed: Feed
    learner: Learner
    policy: Policy
    strategies: Sequence[Strategy]
    progress: Progress
    rng: Any
    take_in: Callable[[Arrays], bool]
    after_updates: Callable[[Arrays], None]

    def observe(self, experience: Experience) -> Arrays | None:
        """Takes experience. A worker's gradients are applied at once, and give their results."""
        if isinstance(experience.data, Gradients):
            self.apply_gradients(experience.data.values)
            self._observed(experience.data.observed)
            return experience.data.results
        if experience.data is not None:
            self._observed(self.feed.add(experience))
        return None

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
        if steps is not None and self.take_in(steps):
            self.policy.snapshot.expire()

    def _probe(self, draw: Callable[[], Any]) -> Probe:
        policy = self.policy

        def states() -> tuple[Any, Callable[[Any], Arrays]]:
            view = draw()
            mask = None if policy.spaces.mask_key is None else view[-1]
            return mask, functools.partial(policy.try_on, view)

        return Probe(self.progress.env_steps, self.rng, policy.perturbation_size, states)
