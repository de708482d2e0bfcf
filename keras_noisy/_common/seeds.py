"""Derives independent seeds from one seed."""

import itertools
import random
from collections.abc import Iterator

import numpy as np


def fresh_seed() -> int:
    """Draws from Python's generator, which `keras.utils.set_random_seed` seeds."""
    return random.getrandbits(31)


def derive_seed(seed: int, *key: int) -> int:
    """Returns a child seed. Unlike `seed + 1`, it does not collide with those of nearby seeds."""
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 2)


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """Yields seeds derived from `seed` without end, or `None` if there is no seed."""
    for index in itertools.count():
        yield None if seed is None else derive_seed(seed, index)
