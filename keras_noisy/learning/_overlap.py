"""Runs a burst on a second thread while the actor collects."""

import threading
from collections.abc import Callable
from concurrent import futures

import numpy as np

from keras_noisy.learning._inputs import Burst
from keras_noisy.learning._traces import LoadedBurst
from keras_noisy.runtime import Arrays, Snapshot

#: The results of a burst, and the new weights for the snapshot.
Outcome = tuple[Arrays, np.ndarray]


class Overlap:
    """Follows one burst at a time through `start`, `complete` and `release`.

    The snapshot is held from the first to the last, so results never depend on timing.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._thread: futures.ThreadPoolExecutor | None = None
        self._running: tuple[Burst, futures.Future[Outcome]] | None = None
        self._outcome: Outcome | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process has no thread and no burst."""
        return vars(self) | {"_thread": None, "_running": None, "_outcome": None}

    def start(self, burst: Burst, loaded: LoadedBurst) -> None:
        # A first burst runs here, since only the main thread can answer Ctrl-C while it compiles.
        submit = self._submit if loaded.is_compiled else _run_now
        self._running = burst, submit(loaded.run)

    def wait(self) -> None:
        """Returns when no burst is running. Any thread may call it."""
        running = self._running
        if running is not None:
            futures.wait([running[1]])

    def complete(self) -> tuple[Burst, Outcome] | None:
        """Returns the started burst and its outcome, once, or raises what the burst raised."""
        if self._running is None:
            return None
        burst, future = self._running
        self._running = None
        self._outcome = future.result()
        return burst, self._outcome

    def release(self) -> Arrays | None:
        """Gives the snapshot the weights of the completed burst, and returns its results."""
        results, weights = self._outcome or (None, None)
        self._outcome = None
        if self._snapshot.is_held:
            self._snapshot.release(weights)
        return results

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None

    def _submit(self, run: Callable[[Callable[[], None]], Outcome]) -> futures.Future[Outcome]:
        """Returns once the burst has begun, or has failed.

        While this thread runs Python, the other would wait milliseconds for the interpreter's lock.
        """
        if self._thread is None:
            self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="keras_noisy")
        has_begun = threading.Event()
        future = self._thread.submit(run, has_begun.set)
        future.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()
        return future


def _run_now(run: Callable[[], Outcome]) -> futures.Future[Outcome]:
    future: futures.Future[Outcome] = futures.Future()
    try:
        future.set_result(run())
    except Exception as error:
        future.set_exception(error)
    return future
