"""Holds Ctrl-C back while an agent's state is half changed."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# While a graph is built, a second Ctrl-C is held too, unless the first has waited this long.
_PATIENCE_SECONDS = 30
_NOTICE = "\nInterrupted. Finishing a compilation first, so that the agent stays usable."


class _Gate:
    """A SIGINT handler that passes a signal on at once, or holds one while `depth` is above 0."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.depth, self.is_compiling, self.held_at = handler, 0, False, 0.0
        self.held: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self.depth and self.held is None:
            self.held, self.held_at = arguments, time.monotonic()
        elif not self.is_compiling or time.monotonic() > self.held_at + _PATIENCE_SECONDS:
            self.held = None
            self.handler(*arguments)


_LOCAL = threading.local()


@contextlib.contextmanager
def watching() -> Iterator[_Gate | None]:
    """Sets the handler once for a block with many `uninterrupted` ones, as that takes 80 µs."""
    gate = getattr(_LOCAL, "gate", None)
    if gate is not None or threading.current_thread() is not threading.main_thread():
        yield gate
        return
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield None
        return
    gate = _LOCAL.gate = _Gate(handler)
    try:
        signal.signal(signal.SIGINT, gate)
        yield gate
    finally:
        _LOCAL.gate = None
        if signal.getsignal(signal.SIGINT) is gate:
            signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a SIGINT that arrives within the block after it. A second one is not held."""
    with watching() as gate:
        if gate is None:
            yield
            return
        gate.depth += 1
        try:
            yield
        finally:
            gate.depth -= 1
            if gate.held is not None and not gate.depth:
                gate(*gate.held)


@contextlib.contextmanager
def announcing(note: Callable[[str], Any]) -> Iterator[None]:
    """Within the block, `note("compiling")` stands around each `compiling` block."""
    before, _LOCAL.note = getattr(_LOCAL, "note", None), note
    try:
        yield
    finally:
        _LOCAL.note = before


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """As `uninterrupted`, for a block that takes seconds, and in which an exception may be lost.

    Python runs no handler while TensorFlow compiles, so a thread acknowledges the signal.
    """
    with uninterrupted():
        gate = getattr(_LOCAL, "gate", None)
        if gate is None or gate.is_compiling:
            yield
            return
        gate.is_compiling, (reader, writer) = True, socket.socketpair()
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        listener = threading.Thread(target=_acknowledge, args=(reader, before), daemon=True)
        listener.start()
        try:
            with (getattr(_LOCAL, "note", None) or contextlib.nullcontext)("compiling"):
                yield
        finally:
            signal.set_wakeup_fd(before)
            writer.send(b"\0")  # A forked process may hold it open, so closing is not enough.
            listener.join()
            writer.close()
            gate.is_compiling = False


def _acknowledge(reader: socket.socket, forward_to: int) -> None:
    with reader:
        while (number := reader.recv(1)) != b"\0":
            with contextlib.suppress(OSError):
                if number[0] == signal.SIGINT:
                    print(_NOTICE, file=sys.stderr, flush=True)
                if forward_to >= 0:  # An event loop may be waiting for signals too.
                    os.write(forward_to, number)
