"""Puts a function round the calls of chosen layers, wherever a model makes them."""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

#: Gets the layer's own `call`, and then that call's arguments.
Interceptor = Callable[..., Any]

_ACTIVE: contextvars.ContextVar[dict[int, Interceptor]] = contextvars.ContextVar(
    "keras_noisy_interceptors"
)
_LOCK = threading.Lock()
# How many open blocks, of any thread, each layer is in.
_BLOCKS: collections.Counter[int] = collections.Counter()
_OWN_CALLS: dict[int, Callable[..., Any]] = {}


@contextlib.contextmanager
def intercepting(pairs: Sequence[tuple[keras.layers.Layer, Interceptor]]) -> Iterator[None]:
    """Within the block, this thread's calls of each layer go through its interceptor.

    Layers that share an interceptor, as an RNN and its cell do, use it only in the outermost call.
    """
    interceptors = _ACTIVE.get({}) | {id(layer): interceptor for layer, interceptor in pairs}
    with contextlib.ExitStack() as stack:
        for layer in {id(layer): layer for layer, _ in pairs}.values():
            stack.enter_context(_watching(layer))
        stack.enter_context(_active(interceptors))
        yield


@contextlib.contextmanager
def _active(interceptors: dict[int, Interceptor]) -> Iterator[None]:
    token = _ACTIVE.set(interceptors)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


@contextlib.contextmanager
def _watching(layer: keras.layers.Layer) -> Iterator[None]:
    key = id(layer)
    with _LOCK:
        if not _BLOCKS[key]:
            if "call" in vars(layer):
                _OWN_CALLS[key] = layer.call
            vars(layer)["call"] = _dispatcher(key, layer.call)
        _BLOCKS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _BLOCKS[key] -= 1
            if not _BLOCKS[key]:
                del _BLOCKS[key]
                del vars(layer)["call"]
                if key in _OWN_CALLS:
                    vars(layer)["call"] = _OWN_CALLS.pop(key)


def _dispatcher(key: int, call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        interceptors = _ACTIVE.get({})
        own = interceptors.get(key)
        if own is None or not args:
            return call(*args, **kwargs)
        with _active({other: x for other, x in interceptors.items() if x is not own}):
            return own(call, *args, **kwargs)

    return dispatch
