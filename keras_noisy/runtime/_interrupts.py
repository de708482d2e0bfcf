"""Holds Ctrl-C back while an agent's state is half changed."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Gate:
    """A SIGINT handler that passes a signal on at once, or holds one while `depth` is above 0."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.depth = handler, 0
        self.held: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self.depth and self.held is None:
            self.held = arguments
        else:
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
