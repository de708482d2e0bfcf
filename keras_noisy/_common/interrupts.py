"""Holds Ctrl-C back while an agent's state is half changed."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# While a graph is built, a second Ctrl-C is held too, unless the first has waited this long.
_PATIENCE_SECONDS = 30
_NOTICE = "\nInterrupted. Finishing a compilation first, so that the agent stays usable."


class _Gate:
    """A SIGINT handler that passes a signal on to `handler`, either at once or later.

    Attributes:
        depth: The number of open `uninterrupted` blocks. A signal is held while there is one.
        held_since: When the signal that is held arrived, or `None`.
    """

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self.depth = 0
        self.is_compiling = False
        self.held_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.held_since is None and self.depth > 0:
            self.held_since = now
            if self.is_compiling:
                # The signal may have arrived in the middle of another write to the same stream.
                with contextlib.suppress(OSError, RuntimeError):
                    print(_NOTICE, file=sys.stderr, flush=True)
            return
        is_recent = self.held_since is not None and now < self.held_since + _PATIENCE_SECONDS
        if not (self.is_compiling and is_recent):
            self.pass_on(frame)

    def pass_on(self, frame: FrameType | None) -> None:
        self.held_since = None
        self._handler(signal.SIGINT, frame)


class _Installed(threading.local):
    """The gate that is the SIGINT handler now. Only the main thread ever has one."""

    gate: _Gate | None = None


_installed = _Installed()


@contextlib.contextmanager
def watching() -> Iterator[_Gate | None]:
    """Installs the gate. That takes 80 µs, so put this around many `uninterrupted` blocks."""
    if _installed.gate is not None or threading.current_thread() is not threading.main_thread():
        yield _installed.gate
        return
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield None
        return
    gate = _Gate(handler)
    try:
        _installed.gate = gate
        signal.signal(signal.SIGINT, gate)
        yield gate
    finally:
        _installed.gate = None
        if signal.getsignal(signal.SIGINT) is gate:
            signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a SIGINT that arrives within the block after the block. A second one is not held."""
    with watching() as gate:
        if gate is None:
            yield
            return
        gate.depth += 1
        try:
            yield
        finally:
            gate.depth -= 1
            if gate.held_since is not None and gate.depth == 0:
                gate.pass_on(None)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """As `uninterrupted`, but holds a second SIGINT too, since a trace may swallow an exception."""
    with uninterrupted():
        gate = _installed.gate
        if gate is None or gate.is_compiling:
            yield
            return
        gate.is_compiling = True
        try:
            yield
        finally:
            gate.is_compiling = False
