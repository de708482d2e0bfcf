"""Where each action has led from each cell, and the best ways through those moves."""

from typing import NamedTuple

import numpy as np

# A place a hundred steps away counts a third as much as one that is here.
_DISCOUNT = 0.99
_MOST_SWEEPS = 300
# The search for ways ends when no value grows by more than this share in one sweep.
_SETTLED = 0.002
#: Stands for the next cell of a move that terminated its episode. No checksum is negative.
END = -1


class Moves(NamedTuple):
    """Kinds of step. Each field has a row for each kind.

    Attributes:
        cell, option, next_cell: Where the step began, what was done, and where it led.
        visits: How often it was taken.
        gain: The sum over those steps of what they brought beyond the usual reward.
        legal, next_legal: The options that the two cells allowed, `(N, options)`.
    """

    cell: np.ndarray
    option: np.ndarray
    next_cell: np.ndarray
    visits: np.ndarray
    gain: np.ndarray
    legal: np.ndarray
    next_legal: np.ndarray

    def merged(self) -> "Moves":
        """Returns one row for each kind."""
        order = np.lexsort((self.next_cell, self.option, self.cell))
        moves = Moves(*(column[order] for column in self))
        is_first = np.zeros(len(order), bool)
        is_first[0] = True
        for column in (moves.cell, moves.option, moves.next_cell):
            is_first[1:] |= column[1:] != column[:-1]
        firsts = is_first.nonzero()[0]
        return Moves(
            cell=moves.cell[firsts],
            option=moves.option[firsts],
            next_cell=moves.next_cell[firsts],
            visits=np.add.reduceat(moves.visits, firsts),
            gain=np.add.reduceat(moves.gain, firsts),
            legal=np.logical_or.reduceat(moves.legal, firsts),
            next_legal=np.logical_or.reduceat(moves.next_legal, firsts),
        )


class Ways(NamedTuple):
    """How good each option is in each known cell, for two goals.

    Attributes:
        cells: The known cells, in order.
        to_novelty: The discounted novelty of the best place in reach, `(cells, options)`. An option
            that was taken `n` times has a novelty of `1 / (1 + n)`.
        to_gain: The discounted sum of the gains on the best known way, likewise.
    """

    cells: np.ndarray
    to_novelty: np.ndarray
    to_gain: np.ndarray


def find_ways(moves: Moves, seeks_gain: bool) -> Ways:
    """Runs value iteration on merged moves. Without `seeks_gain`, `to_gain` is all 0."""
    cells = np.unique(np.concatenate([moves.cell, moves.next_cell]))
    sources = cells.searchsorted(moves.cell)
    targets = cells.searchsorted(moves.next_cell)
    # The options lie along the first axis, over which NumPy takes a maximum many times faster.
    shape = (moves.legal.shape[1], len(cells))
    pairs = moves.option * len(cells) + sources

    def total(weights: np.ndarray) -> np.ndarray:
        return np.bincount(pairs, weights, minlength=shape[0] * shape[1]).reshape(shape)

    counts = total(moves.visits)
    tries = counts.ravel()[pairs]
    chances = _DISCOUNT * moves.visits / tries * (moves.next_cell != END)
    # An option that has only ever stayed in its cell, for nothing, is no way to anywhere.
    is_idle = (moves.visits == tries) & (sources == targets) & (moves.gain <= 0)
    chances[is_idle] = 0
    legal = np.zeros(shape, bool)
    for places, allowed in ((sources, moves.legal), (targets, moves.next_legal)):
        rows, options = allowed.nonzero()
        legal[options, places[rows]] = True

    def iterate(gains: np.ndarray | float, floor: np.ndarray | float) -> np.ndarray:
        values = np.zeros(len(cells))
        for _ in range(_MOST_SWEEPS):
            scores = np.maximum(gains + total(chances * values[targets]), floor)
            earlier = values
            values = scores.max(axis=0)
            if np.all(values <= (1 + _SETTLED) * earlier):
                break
        return scores.T

    to_novelty = iterate(gains=0.0, floor=legal / (1 + counts))
    to_gain = np.zeros_like(to_novelty)
    if seeks_gain:
        to_gain = iterate(gains=total(moves.gain / tries), floor=0.0)
    return Ways(cells, to_novelty, to_gain)
