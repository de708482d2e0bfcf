"""Lets an agent train in one run at a time."""

import threading
import weakref
from types import TracebackType
from typing import Self

_OPENING = threading.Lock()


class OpenRun:
    """One call of `fit` or `fit_offline`, or one `Interaction`. A `with` block closes it."""

    def __init__(self, method: str) -> None:
        self.method = method
        self.thread = threading.get_ident()
        self.is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.is_open = False


class RunLock:
    """Knows an agent's open run, by a weak reference, so that a dropped one blocks nothing."""

    def __init__(self) -> None:
        self._last: weakref.ref[OpenRun] | None = None

    @property
    def current(self) -> OpenRun | None:
        run = None if self._last is None else self._last()
        return run if run is not None and run.is_open else None

    def open(self, method: str) -> OpenRun:
        """Starts a run, or raises if one is open."""
        with _OPENING:
            self.require_idle(method)
            run = OpenRun(method)
            self._last = weakref.ref(run)
        return run

    def require_idle(self, method: str) -> None:
        """Refuses a call of `method` while a run is open."""
        run = self.current
        if run is None:
            return
        if run.method == "interact":
            way_on = "Call `close()` on that run first."
        elif run.thread != threading.get_ident():
            way_on = "Wait for that thread, or give each thread an agent of its own."
        else:
            way_on = "Call it afterwards. A callback may call `set_weights`."
        raise ValueError(
            f"This agent is learning in `{run.method}`, and `{method}` would mix two runs. {way_on}"
        )

    def require_own_thread(self, method: str) -> None:
        """As `require_idle`, but lets the callbacks of a `fit` call `method`."""
        run = self.current
        if run is not None and (run.method == "interact" or run.thread != threading.get_ident()):
            self.require_idle(method)
