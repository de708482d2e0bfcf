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


def fixed_rng(number: int = 0) -> np.random.Generator:
    """Returns draws that repeat, and that have nothing in common with those of a usual seed.

    A log is often made with the seed 0. Rows that are drawn with it too would follow its actions.
    """
    return np.random.default_rng([number, 0x9E3779B9])


def seed_stream(seed: int | None) -> Iterator[int | None]:
    """Yields seeds derived from `seed` without end, or `None` if there is no seed."""
    for index in itertools.count():
        yield None if seed is None else derive_seed(seed, index)
