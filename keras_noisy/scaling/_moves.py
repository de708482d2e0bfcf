"""When statistics may move, and which moves keep a network's outputs."""

import enum

import numpy as np

# Statistics that are off by less than this factor, or this many deviations, stay as they are.
_SLACK = 1.25
_CENTRE_SLACK = 0.25
# Past this factor, or this many deviations, the data is no longer what the weights learned on.
_JUMP = 8.0
# Short of a jump, weights are stretched by this factor at most, and shifted by so many deviations.
_MOST_STRETCH = 2.0
_MOST_SHIFT = 1.0


class Phase(enum.Enum):
    """How a network's weights answer new statistics.

    Attributes:
        NEW: It has learned nothing, so its weights are read in the new units.
        KEEPING: It has learned on data that the statistics know too little of. Its outputs stay.
        LEARNING: An update follows. Its outputs stay, and that update then starts by unlearning
            what has grown too large by that. See `Strain`.
    """

    NEW = enum.auto()
    KEEPING = enum.auto()
    LEARNING = enum.auto()


def is_off(old: np.ndarray | float, new: np.ndarray | float) -> np.ndarray:
    """Whether two sizes differ by enough to be worth a move."""
    return np.maximum(old, new) > _SLACK * np.minimum(old, new)


def is_off_centre(shift: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    return np.abs(shift) > _CENTRE_SLACK * deviation


class Strain:
    """How far keeping a network's outputs has stretched and shifted the weights of each feature.

    An entry that keeps growing, such as a clock, would stretch its weights without end, and what
    they once added by chance would swamp the network. A jump to other units stretches or
    flattens them at once. No run could unlearn that by its gradients, so an update gives up the
    excess.
    """

    def __init__(self) -> None:
        self.values = np.array([[1.0], [0.0]])

    def bear(
        self, ratio: np.ndarray, offset: np.ndarray, drifts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes the move that would keep all outputs, and returns the part that weights make.

        The old scaled inputs are the new ones times `ratio`, plus `offset`. A ratio of 0 stands
        for a feature that the network has not seen vary. One that `drifts` never comes back to
        where the outputs would be kept, so its weights go along with its statistics.
        """
        stretch, shift = self.values
        is_jump = (ratio > _JUMP) | (ratio < 1 / _JUMP) | drifts
        is_jump |= np.abs(offset) > _JUMP * np.maximum(ratio, 1)
        ratio = np.where(is_jump, 1, np.minimum(ratio, _MOST_STRETCH / stretch))
        offset = np.clip(offset, (-_MOST_SHIFT - shift) / stretch, (_MOST_SHIFT - shift) / stretch)
        offset = np.where(is_jump, 0, offset)
        new_stretch = np.maximum(stretch * ratio, 1 / _MOST_STRETCH)
        self.values = np.stack([new_stretch, shift + stretch * offset])
        return ratio, offset


def eased(old: np.ndarray | float, new: np.ndarray | float) -> np.ndarray:
    """Returns a size on the way from `old` to `new`, where no weights can make up for a move."""
    return np.clip(new, old / _SLACK, old * _SLACK)


def eased_shift(shift: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    return np.clip(shift, -_CENTRE_SLACK * deviation, _CENTRE_SLACK * deviation)


def nearest_power_of_two(size: np.ndarray | float) -> np.ndarray:
    """Multiplying by it and dividing again leaves every bit as it was."""
    mantissa, exponent = np.frexp(size)
    return np.ldexp(1.0, exponent - (mantissa < 0.5**0.5))
