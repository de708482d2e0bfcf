"""Finds slots in proportion to their mass, many at a time."""

import numpy as np

# A level of the tree costs a few NumPy calls, and so does a running sum over this many nodes.
_MOST_ROOTS = 8192


class SumTree:
    """A row of binary trees of sums. Each sum is recomputed from its parts, so none drifts."""

    def __init__(self, capacity: int) -> None:
        depth = ((capacity - 1) // _MOST_ROOTS).bit_length()
        roots = -(-capacity >> depth)
        self._levels = [np.zeros(roots << level) for level in range(depth + 1)]
        self.masses = self._levels[-1]

    def set(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        """Sets the mass of each slot. Of a repeated slot, the last wins."""
        self.masses[slots] = masses
        for parents, children in zip(self._levels[-2::-1], self._levels[:0:-1], strict=True):
            slots = slots >> 1
            pairs = children.reshape(-1, 2).take(slots, 0)
            parents[slots] = pairs[:, 0] + pairs[:, 1]

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the slot in which each share, in [0, 1), of the total mass falls."""
        roots = self._levels[0]
        ends = roots.cumsum()
        mass = shares * ends[-1]
        nodes = np.minimum(ends.searchsorted(mass, "right"), len(roots) - 1)
        mass -= ends.take(nodes) - roots.take(nodes)
        for level in self._levels[1:]:
            nodes <<= 1
            left = level.take(nodes)
            go_right = mass >= left
            mass -= left * go_right
            nodes += go_right
        return nodes
