"""The few actions among which a guide chooses."""

import itertools

import numpy as np

from keras_noisy.actions import Actions

# A `Box` of up to three entries has all its corners, and a larger one as many, drawn at random.
_MOST_CORNERS = 8


class DiscreteOptions:
    """Each action is an option."""

    def __init__(self, count: int) -> None:
        self.count = count

    def nearest(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.int64)

    def action(self, option: int) -> int:
        return option


class Corners:
    """The options are corners of a `Box`, which push each entry as far as it goes."""

    def __init__(self, size: int) -> None:
        if 2**size <= _MOST_CORNERS:
            self._corners = np.array(list(itertools.product((-1.0, 1.0), repeat=size)))
        else:
            half = np.random.default_rng(0).choice((-1.0, 1.0), (_MOST_CORNERS // 2, size))
            self._corners = np.concatenate([half, -half])
        self.count = len(self._corners)

    def nearest(self, actions: np.ndarray) -> np.ndarray:
        return (actions @ self._corners.T).argmax(axis=1)

    def action(self, option: int) -> np.ndarray:
        return self._corners[option]


def options_for(actions: Actions) -> DiscreteOptions | Corners:
    return Corners(actions.size) if actions.continuous else DiscreteOptions(actions.size)
