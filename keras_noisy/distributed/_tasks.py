"""What a worker does for an agent that learns from rewards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting import Actor, Experience, Source, collector_for
from keras_noisy.distributed._replica import Replica
from keras_noisy.envs import Stepper
from keras_noisy.feeds import RolloutFeed
from keras_noisy.learning import Gradients, Learner
from keras_noisy.scaling import Scaling


class StepRequest(NamedTuple):
    """Asks for `steps` steps of a stream. The strategies' schedules count from `first_step`."""

    stream: int
    steps: int
    first_step: int


class CollectingTask:
    """Steps a worker's own environments.

    Args:
        replica: Acts in them.
        open_stepper: Opens them.
        seed: A stream derives the seeds of its environments and of its exploration from this.
        on_policy: As in `Collector`.
    """

    def __init__(
        self, replica: Replica, open_stepper: Callable[[], Stepper], seed: int, on_policy: bool
    ) -> None:
        self._replica = replica
        self._seed = seed
        self._on_policy = on_policy
        self._stepper = open_stepper()
        self.collector: Source | None = None

    def run(self, request: StepRequest) -> list[Experience]:
        if self.collector is None:
            self.collector = self._begin(request.stream)
        experiences = []
        done = 0
        while done < request.steps:
            self.collector.collect(request.steps - done, request.first_step + done)
            for experience in self.collector.take():
                experiences.append(experience._replace(stream=(request.stream, experience.stream)))
                done += experience.steps
            if experiences[-1].fault:
                break
        return experiences

    def close(self) -> None:
        self._stepper.close()

    def _begin(self, stream: int) -> Source:
        replica = self._replica
        stepper = self._stepper
        stepper.reset(derive_seed(self._seed, stream, 0))
        stepper.use(replica.policy.spaces)
        rng = np.random.default_rng(derive_seed(self._seed, stream, 1))
        actor = Actor(replica.policy, stepper.num_envs, replica.strategies, rng, replica.head_start)
        return collector_for(stepper, actor, self._on_policy, replica.league)


class RolloutLearner(NamedTuple):
    """What a worker needs, beside its replica, to compute the gradients of a rollout."""

    learner: Learner
    feed: RolloutFeed
    scaling: Scaling


class GradientTask(CollectingTask):
    """Collects a rollout, and returns its gradients in place of its steps."""

    def __init__(
        self,
        replica: Replica,
        open_stepper: Callable[[], Stepper],
        seed: int,
        learning: RolloutLearner,
    ) -> None:
        super().__init__(replica, open_stepper, seed, on_policy=True)
        self._learning = learning

    def run(self, request: StepRequest) -> list[Experience]:
        rollout = super().run(request)
        results = [experience._replace(data=None) for experience in rollout]
        if not rollout[-1].fault:
            with_steps = [experience for experience in rollout if experience.steps]
            results[-1] = results[-1]._replace(data=self._gradients(with_steps, request.stream))
        return results

    def _gradients(self, rollout: list[Experience], stream: int) -> Gradients:
        learner, feed, scaling = self._learning
        # The caller's statistics need these columns, though it gets no steps to learn from.
        observed = {
            name: np.concatenate([experience.data[name] for experience in rollout])
            for name in scaling.history.wanted(rollout[0].data)
        }
        scaling.returns.read_variables()
        if scaling.is_unmeasured:  # The first gradients must not be in the environment's units.
            scaling.add(observed, stream)
            scaling.flush()
        for experience in rollout:
            feed.add(experience)
        gradients = learner.compute_gradients(feed.take_whole())
        arrays = [np.asarray(value) for value in gradients.values]
        return gradients._replace(values=arrays, observed=observed)
