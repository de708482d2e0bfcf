"""When statistics may move, and which moves keep a network's outputs."""

import enum

import numpy as np

# Statistics that are off by less than this factor, or this many deviations, stay as they are.
_SLACK = 1.25
_CENTRE_SLACK = 0.25
# Past this factor, or this many deviations, the data is no longer what the weights learned on.
_JUMP = 8.0


class Phase(enum.Enum):
    """How a network's weights answer new statistics.

    Attributes:
        NEW: It has learned nothing, so its weights are read in the new units.
        KEEPING: It has learned on data that the statistics know too little of. Its outputs stay.
        LEARNING: An update follows. Its outputs stay, unless the units have jumped. Weights that
            kept its outputs then would be so large that no run could unlearn them, so the update
            starts from the weights as they are, read in the new units.
    """

    NEW = enum.auto()
    KEEPING = enum.auto()
    LEARNING = enum.auto()


def is_off(old: np.ndarray | float, new: np.ndarray | float) -> np.ndarray:
    """Whether two sizes differ by enough to be worth a move."""
    return np.maximum(old, new) > _SLACK * np.minimum(old, new)


def is_off_centre(shift: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    return np.abs(shift) > _CENTRE_SLACK * deviation


def has_jumped(shift: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Takes the move of a centre, and the deviation before and after."""
    return (new > _JUMP * old) | (np.abs(shift) > _JUMP * np.maximum(old, new))


def eased(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns a size on the way from `old` to `new`, where no weights can make up for a move."""
    return np.clip(new, old / _SLACK, old * _SLACK)


def eased_shift(shift: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    return np.clip(shift, -_CENTRE_SLACK * deviation, _CENTRE_SLACK * deviation)


def nearest_power_of_two(size: np.ndarray | float) -> np.ndarray:
    """Multiplying by it and dividing again leaves every bit as it was."""
    mantissa, exponent = np.frexp(size)
    return np.ldexp(1.0, exponent - (mantissa < 0.5**0.5))
