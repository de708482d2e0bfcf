"""Who acts in an episode: the policy, or a guide."""

import collections

import numpy as np

from keras_noisy.exploration._walk import Walk

# In an episode that goes on for longer, it is decided again after so many steps who acts.
_LONGEST_TURN = 1000
# The share of the guided episodes that go back to a reward, once one is known.
_RETURNING = 0.5
# A policy that has met one observation this often in its turn is going round in a circle.
_VISITS_IN_A_CIRCLE = 5
# A guide then leads it away for so many steps.
_RESCUE_STEPS = 12


class Turns:
    """Gives a guide the whole of some episodes, and a few steps of others where the policy circles.

    Args:
        options: How many actions a guide chooses among.
    """

    def __init__(self, options: int) -> None:
        self._options = options
        self._walk: Walk | None = None
        self._steps_left = 0
        self._is_rescue = False
        self._visits: collections.Counter[int] = collections.Counter()

    def next_walk(self, observation: int, chance: float, rng: np.random.Generator) -> Walk | None:
        """Returns the walk that takes this step, or `None` if the policy does.

        Args:
            observation: A checksum of what the environment shows.
            chance: That with which a guide takes over where it may.
        """
        if not self._steps_left:
            is_guided = not self._is_rescue and rng.random() < chance
            walk = Walk(rng.random() < _RETURNING, self._options) if is_guided else None
            self._begin(walk, is_rescue=False)
        if self._walk is None:
            self._visits[observation] += 1
            if self._visits[observation] >= _VISITS_IN_A_CIRCLE and rng.random() < chance:
                self._begin(Walk(seeks_gain=True, options=self._options), is_rescue=True)
        self._steps_left -= 1
        return self._walk

    def _begin(self, walk: Walk | None, is_rescue: bool) -> None:
        self._walk = walk
        self._is_rescue = is_rescue
        self._steps_left = _RESCUE_STEPS if is_rescue else _LONGEST_TURN
        self._visits.clear()
