"""A pool of Ray actors. Each holds one object, and never outlives its caller."""

import contextlib
import pickle
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.runtime import uninterrupted

# After this many deaths in a row with no reply, assume that the work itself crashes the worker.
_MOST_DEATHS = 3
_DEATHS = "RayActorError", "WorkerCrashedError", "OutOfMemoryError", "ObjectLostError"
# Timeout for starting a worker: Ray would wait forever for a CPU that another job holds.
_START_SECONDS = 300
# Timeout for a worker to close its environments, and again for its process to exit.
_CLOSE_SECONDS = 5


class Reply(NamedTuple):
    """The result of a call to a worker.

    Attributes:
        worker: The worker's index.
        value: What the method returned. Arrays in it are read-only.
        lost: Whether the worker died instead. A new worker has replaced it at that index.
    """

    worker: int
    value: Any
    lost: bool = False


class Pool:
    """Calls methods of `make_worker(index)` objects in other processes, one call each at a time.

    `make_worker` is sent by cloudpickle, and runs in the worker before its first call. If the
    object has a `close` method, it is called when the pool closes, unless the worker is busy.
    """

    def __init__(self, ray: Any, size: int, make_worker: Callable[[int], Any]) -> None:
        self._ray, self.size = ray, size
        try:
            # Send bytes: otherwise Ray makes the arrays read-only, and unpickles the function
            # before the GPU is hidden.
            self._make_worker = ray.put(ray.cloudpickle.dumps(make_worker))
        except Exception as error:
            raise TypeError(
                "What the workers need cannot be pickled. Make environments, files and locks "
                f"inside the function that you pass as `env`, not outside it: {error}"
            ) from error
        self._host = ray.remote(num_cpus=1)(Host)
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._starting: dict[int, tuple[Any, float]] = {}
        self._deaths = [0] * size

    @property
    def idle(self) -> list[int]:
        """The workers that have no pending call."""
        busy = set(self._calls.values())
        return [index for index in range(self.size) if index not in busy]

    def submit(self, worker: int, method: str, *arguments: Any) -> None:
        """Starts a call on an idle worker, and returns at once."""
        with uninterrupted():
            if worker not in self._actors:
                self._start(worker)
            self._calls[self._actors[worker].call.remote(method, *arguments)] = worker

    def share(self, value: Any) -> Any:
        """Returns an object reference to pass to several calls, so `value` is copied once."""
        return self._ray.put(value)

    def wait(self) -> Reply:
        """Waits for whichever call ends first. Ctrl-C may interrupt it.

        Raises:
            Exception: What the worker raised, with the worker's traceback in its message.
            RuntimeError: If a worker keeps dying, or Ray finds no room for one.
        """
        ray = self._ray
        ready: list[Any] = []
        assert self._calls, "No call was submitted."
        while not ready:
            # `ray.wait` returns the oldest finished call, so no worker is starved.
            ready, _ = ray.wait(list(self._calls), timeout=1)
            self._check_starts()
        worker = self._calls.pop(ready[0])
        try:
            value = ray.get(ready[0])
        except ray.exceptions.RayTaskError:  # May wrap the death of a user's actor, not ours.
            raise
        except tuple(getattr(ray.exceptions, name) for name in _DEATHS) as error:
            self._replace(worker, error)
            return Reply(worker, None, lost=True)
        self._deaths[worker] = 0
        return Reply(worker, value)

    def poll(self, seconds: float) -> Reply | None:
        """As `wait`, but returns `None` if no call ends within `seconds`."""
        ready, _ = self._ray.wait(list(self._calls), timeout=seconds)
        return self.wait() if ready else None

    def close(self) -> None:
        """Ends every worker. It may be called twice."""
        with uninterrupted():
            ray, idle, actors, self._actors = self._ray, self.idle, self._actors, {}
            self._calls.clear()
            try:
                self._wait_for([actors[i].close.remote() for i in idle if i in actors])
            finally:
                for actor in actors.values():
                    ray.kill(actor)
            # `ray.kill` is asynchronous. `linger` blocks, so its call ends when the worker dies.
            self._wait_for([actor.linger.remote() for actor in actors.values()])

    def _wait_for(self, calls: list[Any]) -> None:
        if calls:
            self._ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)

    def _start(self, worker: int) -> None:
        actor = self._actors[worker] = self._host.remote(self._make_worker, worker)
        self._starting[worker] = actor.ping.remote(), time.monotonic() + _START_SECONDS

    def _check_starts(self) -> None:
        for worker, (ping, deadline) in list(self._starting.items()):
            if self._ray.wait([ping], timeout=0)[0]:
                del self._starting[worker]
            elif time.monotonic() > deadline:
                raise RuntimeError(
                    f"Ray has not started worker {worker} in {_START_SECONDS} s. Other jobs may "
                    "hold its CPUs: free some, or use fewer workers."
                )

    def _replace(self, worker: int, error: Exception) -> None:
        self._deaths[worker] += 1
        if self._deaths[worker] >= _MOST_DEATHS:
            raise RuntimeError(
                f"Worker {worker} died {_MOST_DEATHS} times in a row. Its environment may crash "
                "the process, or the machine may be out of memory. Try without `workers`."
            ) from error
        message = f"Worker {worker} died, and is replaced: {' '.join(str(error).split())}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        with uninterrupted():
            self._ray.kill(self._actors[worker])
            self._start(worker)


class Host:
    """The Ray actor. Builds its object in the first call, so errors do not look like crashes."""

    def __init__(self, make_worker: bytes, index: int) -> None:
        self._make_worker, self._index = make_worker, index
        self._worker: Any = None
        # A worker has one CPU. TensorFlow rejects these settings if user code already ran an op.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            if self._worker is None:
                # These bytes come from the caller's own live objects, never from a file.
                self._worker = pickle.loads(self._make_worker)(self._index)
            return getattr(self._worker, method)(*arguments)
        except Exception as error:
            if _survives_pickling(error):
                raise
            raise RuntimeError("".join(traceback.format_exception(error))) from None

    def close(self) -> None:
        if hasattr(self._worker, "close"):
            self._worker.close()

    def ping(self) -> None:
        pass

    def linger(self) -> None:
        time.sleep(_CLOSE_SECONDS)


def _survives_pickling(error: Exception) -> bool:
    cloudpickle = checks.import_extra("ray.cloudpickle", "ray")
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return False
    return True
