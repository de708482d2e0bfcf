"""A pool of Ray actors. Each holds one object, and never outlives its caller."""

import contextlib
import copy
import pickle
import time
import traceback
import warnings
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.runtime import uninterrupted

# Ray is optional, so its types cannot be imported.
ActorHandle = Any
ObjectRef = Any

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
        value: What `run` returned.
        lost: Whether the worker died instead. A new worker has replaced it at that index.
    """

    worker: int
    value: Any
    lost: bool = False


class Runner(Protocol):
    """The object that a worker holds."""

    def run(self, *arguments: Any, **options: Any) -> object: ...

    def close(self) -> None: ...


class Pool:
    """Calls `run` of an object in each of `size` other processes, one call each at a time.

    Args:
        ray: The `ray` module, connected.
        size: The number of workers.
        recipe: A pickled function that makes a worker's `Runner`. It stays bytes until the worker
            is ready, since Ray would unpickle it before the GPU is hidden, with read-only arrays.
    """

    def __init__(self, ray: ModuleType, size: int, recipe: bytes) -> None:
        self._ray = ray
        self._size = size
        self._recipe = ray.put(recipe)
        self._host_class = ray.remote(num_cpus=1)(Host)
        self._actors: dict[int, ActorHandle] = {}
        # The worker that each pending call runs on.
        self._calls: dict[ObjectRef, int] = {}
        # For each worker that has yet to start, a call that ends once it has, and a deadline.
        self._starting: dict[int, tuple[ObjectRef, float]] = {}
        self._deaths = [0] * size

    @property
    def idle(self) -> list[int]:
        """The workers that have no pending call."""
        busy = set(self._calls.values())
        return [index for index in range(self._size) if index not in busy]

    def submit(self, worker: int, *arguments: object) -> None:
        """Starts a call on an idle worker, and returns at once."""
        with uninterrupted():
            if worker not in self._actors:
                self._start(worker)
            call = self._actors[worker].run.remote(*arguments)
            self._calls[call] = worker

    def share(self, value: object) -> ObjectRef:
        """Returns an object reference to pass to several calls, so `value` is copied once."""
        return self._ray.put(value)

    def wait(self) -> Reply:
        """Waits for whichever call ends first. Ctrl-C may interrupt it.

        Raises:
            Exception: What the worker raised, with the worker's traceback in its message.
            RuntimeError: If a worker keeps dying, or Ray finds no room for one.
        """
        ray = self._ray
        ready: list[ObjectRef] = []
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
        return Reply(worker, copy.deepcopy(value))  # Ray's own arrays are read-only.

    def poll(self, seconds: float) -> Reply | None:
        """As `wait`, but returns `None` if no call ends within `seconds`."""
        ready, _ = self._ray.wait(list(self._calls), timeout=seconds)
        if not ready:
            return None
        return self.wait()

    def close(self) -> None:
        """Ends every worker, and first lets the idle ones close. It may be called twice."""
        with uninterrupted():
            ray = self._ray
            idle = self.idle
            actors = self._actors
            self._actors = {}
            self._calls.clear()
            try:
                self._wait_for([actors[i].close.remote() for i in idle if i in actors])
            finally:
                for actor in actors.values():
                    ray.kill(actor)
            # `ray.kill` is asynchronous. `linger` blocks, so its call ends when the worker dies.
            self._wait_for([actor.linger.remote() for actor in actors.values()])

    def _wait_for(self, calls: list[ObjectRef]) -> None:
        if calls:
            self._ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)

    def _start(self, worker: int) -> None:
        actor = self._host_class.remote(self._recipe)
        self._actors[worker] = actor
        self._starting[worker] = (actor.ping.remote(), time.monotonic() + _START_SECONDS)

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

    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._runner: Runner | None = None
        # A worker has one CPU. TensorFlow rejects these settings if user code already ran an op.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)

    def run(self, *arguments: object) -> object:
        try:
            if self._runner is None:
                # These bytes come from the caller's own live objects, never from a file.
                make_runner = pickle.loads(self._recipe)
                self._runner = make_runner()
            return self._runner.run(*arguments)
        except Exception as error:
            if _survives_pickling(error):
                raise
            raise RuntimeError("".join(traceback.format_exception(error))) from None

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()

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
