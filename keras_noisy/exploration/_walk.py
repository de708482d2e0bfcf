"""One guided episode."""

import numpy as np

from keras_noisy.exploration._map import Ways

# An option is held until the cell changes, but for no more steps than these.
_MOST_HELD_STEPS = 4
# Scores that differ by less than this share are a tie, which chance decides.
_TIE = 0.001
# On the way to a reward, novelty counts this much. It takes over where the known ways fail.
_CURIOSITY = 0.02


class Walk:
    """Follows the ways of a map to its least tried options, or with `seeks_gain` to its rewards.

    The map lags behind the walk, and may be wrong. So an option counts half as much each time that
    the walk has taken it in the same cell, which breaks every loop.
    """

    def __init__(self, seeks_gain: bool, options: int) -> None:
        self._seeks_gain = seeks_gain
        self._untried = np.ones(options)
        self._shares: dict[int, np.ndarray] = {}
        self._cell: int | None = None
        self._place = b""
        self._option = 0
        self._held_steps = 0

    def choose(
        self,
        ways: Ways,
        cell: int,
        place: bytes,
        legal: np.ndarray | None,
        rng: np.random.Generator,
    ) -> int:
        """Returns an option. `place` changes whenever anything moves within the cell."""
        is_crossing = cell == self._cell and place != self._place
        is_legal = legal is None or legal[self._option]
        self._cell = cell
        self._place = place
        if is_crossing and is_legal and self._held_steps < _MOST_HELD_STEPS:
            self._held_steps += 1
            return self._option
        shares = self._shares.get(cell)
        if shares is None:
            shares = self._untried.copy()
            self._shares[cell] = shares
        scores = self._scores(ways, cell) * shares * (1 + _TIE * rng.random(len(shares)))
        if legal is not None:
            scores[~legal] = -1
        self._option = int(scores.argmax())
        self._held_steps = 1
        shares[self._option] /= 2
        return self._option

    def _scores(self, ways: Ways, cell: int) -> np.ndarray:
        row = ways.cells.searchsorted(cell)
        if row == len(ways.cells) or ways.cells[row] != cell:
            return self._untried
        best_gain = ways.to_gain[row].max() if self._seeks_gain else 0
        if best_gain:
            return ways.to_gain[row] / best_gain + _CURIOSITY * ways.to_novelty[row]
        return ways.to_novelty[row]
