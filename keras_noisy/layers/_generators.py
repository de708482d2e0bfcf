"""Seeds a layer's noise, so that a copy of a seeded layer does not repeat the original's.

A config holds the seed, so `clone_model` would give a target network the online network's noise.
Copies are therefore numbered, and each number has its own stream. A layer that is made by its
constructor starts the count again, so a program that runs twice in one process repeats itself.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import keras

from keras_noisy._common.seeds import derive_seed

_IS_COPY: contextvars.ContextVar[bool | None] = contextvars.ContextVar(
    "keras_noisy_is_copy", default=None
)
# For each seed, the number of copies since the last original.
_COPIES: dict[int, int] = {}


@contextlib.contextmanager
def making_layers(*, as_copies: bool) -> Iterator[None]:
    """Says whether the layers made within the block are copies. The outermost block decides."""
    outer = _IS_COPY.get()
    token = _IS_COPY.set(as_copies if outer is None else outer)
    try:
        yield
    finally:
        _IS_COPY.reset(token)


def is_making_copies() -> bool:
    return bool(_IS_COPY.get())


def noise_generator(seed: int | None) -> keras.random.SeedGenerator:
    """Returns the generator for a layer that is being made."""
    if seed is None:
        return keras.random.SeedGenerator()
    if not is_making_copies():
        _COPIES.pop(seed, None)
        return keras.random.SeedGenerator(seed)
    _COPIES[seed] = _COPIES.get(seed, 0) + 1
    return keras.random.SeedGenerator(derive_seed(seed, *b"copy", _COPIES[seed]))
