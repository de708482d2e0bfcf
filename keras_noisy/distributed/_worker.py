"""The one kind of worker, and the base of the sources that ask workers for experience.

A worker holds a replica and a task. Each request brings the latest parameters, and the worker
answers it with the experience that its task gathers.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from keras_noisy.acting import Experience, Source
from keras_noisy.distributed._ray import Ray
from keras_noisy.distributed._replica import Parameters, ParameterSync, Replica


class Task(Protocol):
    """What a worker does with its replica, such as stepping environments."""

    def run(self, request: Any, /) -> list[Experience]: ...

    def close(self) -> None: ...


class Worker:
    """Runs in a worker's process."""

    def __init__(self, replica: Replica, open_task: Callable[[], Task]) -> None:
        self.replica = replica
        self.task = open_task()
        self._sync = ParameterSync(replica)

    def run(self, parameters: Parameters, request: object) -> list[Experience]:
        self._sync.write(parameters)
        return self.task.run(request)

    def close(self) -> None:
        self.task.close()


class WorkerSource(Source):
    """Starts workers for the length of a run. A subclass decides what to ask of which, and when.

    Args:
        workers: The user's choice of workers.
        replica: What they act with.
        open_task: Runs in each worker. It is copied there together with `replica`, so whatever the
            two share here they share there.

    Attributes:
        pool: The workers. Each request to one is a `submit(worker, parameters, request)`.
    """

    def __init__(self, workers: Ray, replica: Replica, open_task: Callable[[], Task]) -> None:
        super().__init__()
        self._sync = ParameterSync(replica)
        make_worker = functools.partial(Worker, replica, open_task)
        self.pool = self.opened.enter_context(workers.open_pool(make_worker))

    def share_parameters(self, sharing: int = 1) -> object:
        """Returns the latest parameters, to submit. `sharing` is as in `ParameterSync.read`."""
        parameters = self._sync.read(sharing)
        if len(self.pool.idle) > 1:
            return self.pool.share(parameters)
        return parameters
