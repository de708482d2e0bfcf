"""Independent seeds from one."""

import itertools
import random
from collections.abc import Iterator

import numpy as np


def fresh_seed() -> int:
    """Draws from Python's generator, which `keras.utils.set_random_seed` seeds."""
    return random.getrandbits(31)


def derive_seed(seed: int, *key: int) -> int:
    """Unlike `seed + 1`, the result does not collide with a neighbour's seed."""
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 2)


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """Yields seeds derived from `seed` without end, or `None` if there is no seed."""
    for index in itertools.count():
        yield None if seed is None else derive_seed(seed, index)
