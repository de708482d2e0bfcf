"""Three ways in which workers step environments for an agent."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

from keras_noisy.distributed._ray import Ray
from keras_noisy.distributed._replica import Replica
from keras_noisy.distributed._tasks import CollectingTask, GradientTask, RolloutLearner, StepRequest
from keras_noisy.distributed._worker import Task, WorkerSource
from keras_noisy.envs import Stepper

# The steps in one message to a replay: enough to amortise the overhead, and few enough to keep the
# workers' weights fresh.
_FEWEST_STEPS = 64
_MOST_STEPS = 256


class Job(NamedTuple):
    """One `fit` on workers.

    Attributes:
        workers: As in `fit`.
        replica: What they act with.
        stepper: The caller's environments, which each worker opens anew.
        seed: The seed from which each worker's stream of steps derives its seeds.
        last_step: The step at which `fit` ends.
    """

    workers: Ray
    replica: Replica
    stepper: Stepper
    seed: int
    last_step: int


class _StepSource(WorkerSource):
    """Asks workers for steps. Each has one request at most, so nothing queues up.

    A worker's steps are one stream. A replacement worker starts a new stream, with new seeds.
    `sharing` is the number of workers that divide a stretch of steps between them.
    """

    def __init__(self, job: Job, open_task: Callable[[], Task], sharing: int) -> None:
        super().__init__(job.workers, job.replica, open_task)
        self._sharing = sharing
        self._last_step = job.last_step
        self._num_envs = job.stepper.num_envs
        self._stream_numbers = itertools.count()
        self._streams = [next(self._stream_numbers) for _ in range(job.workers.num_workers)]
        # The steps that each busy worker was asked for.
        self._asked: dict[int, int] = {}

    def _ask(self, steps: int, most_each: int, first_step: int) -> None:
        """Splits up to `steps` among the idle workers, in multiples of their `num_envs`."""
        idle = self.pool.idle
        if steps <= 0 or not idle:
            return
        parameters = self.share_parameters(self._sharing)
        for place, worker in enumerate(idle):
            even_share = min(most_each, math.ceil(steps / (len(idle) - place)))
            share = min(steps, math.ceil(even_share / self._num_envs) * self._num_envs)
            if share <= 0:
                return
            request = StepRequest(self._streams[worker], share, first_step)
            self.pool.submit(worker, parameters, request)
            self._asked[worker] = share
            steps -= share

    def _ask_ahead(self, most_each: int, first_step: int) -> None:
        """Keeps every worker busy, without requesting steps past the end of `fit`."""
        first_step += sum(experience.steps for experience in self.received)
        left = self._last_step - first_step - sum(self._asked.values())
        self._ask(left, most_each, first_step)

    def _receive(self) -> None:
        """Waits for one worker. If it died, its steps are still missing and get requested again."""
        reply = self.pool.wait()
        del self._asked[reply.worker]
        if reply.lost:
            self._streams[reply.worker] = next(self._stream_numbers)
        else:
            self.received += reply.value


class SynchronousRollouts(_StepSource):
    """All workers collect a share of each rollout, with the same weights."""

    def __init__(self, job: Job) -> None:
        open_task = functools.partial(
            CollectingTask, job.replica, job.stepper.reopen, job.seed, on_policy=True
        )
        super().__init__(job, open_task, sharing=job.workers.num_workers)

    def collect(self, steps: int, first_step: int) -> None:
        self._ask(steps, most_each=steps, first_step=first_step)
        while self._asked:
            self._receive()
        self.received.sort(key=lambda experience: cast(tuple[int, int], experience.stream))


class AsynchronousSteps(_StepSource):
    """Workers go on filling a replay while the caller learns, and wait if it falls behind.

    `burst_steps` is the number of environment steps between two bursts of updates.
    """

    def __init__(self, job: Job, burst_steps: int) -> None:
        open_task = functools.partial(
            CollectingTask, job.replica, job.stepper.reopen, job.seed, on_policy=False
        )
        super().__init__(job, open_task, sharing=job.workers.num_workers)
        self._message_steps = min(max(burst_steps, _FEWEST_STEPS), _MOST_STEPS)
        self._largest_request = 0

    def collect(self, steps: int, first_step: int) -> None:
        # The agent never requests more than an epoch of steps, so no message skips an epoch.
        self._largest_request = max(self._largest_request, steps)
        most_each = min(self._message_steps, self._largest_request)
        self._ask_ahead(most_each, first_step)
        self._receive()
        self._ask_ahead(most_each, first_step)


class AsynchronousGradients(_StepSource):
    """Each worker takes the weights, rolls out, and returns gradients, waiting for no other."""

    def __init__(self, job: Job, learning: RolloutLearner) -> None:
        open_task = functools.partial(
            GradientTask, job.replica, job.stepper.reopen, job.seed, learning
        )
        super().__init__(job, open_task, sharing=1)
        self._rollout_steps = learning.feed.steps

    def collect(self, steps: int, first_step: int) -> None:
        # A worker is asked again only here, once its last gradients have been applied.
        self._ask_ahead(self._rollout_steps, first_step)
        self._receive()
