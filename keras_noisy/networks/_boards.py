"""Recognises the board of a game, and reads it."""

from keras_noisy.envs import Spaces
from keras_noisy.networks._image_encoders import Convolution, NamedEncoder
from keras_noisy.networks._images import has_screen, is_image


def has_board(spaces: Spaces) -> bool:
    """Whether several seats choose among legal moves on a grid."""
    has_grid = any(is_image(leaf) for leaf in spaces.leaves)
    has_legal_moves = spaces.mask_key is not None
    return spaces.has_seats and has_legal_moves and has_grid and not has_screen(spaces)


class BoardEncoder(NamedEncoder):
    """A game is decided by patterns of several pieces, and there are many of those."""

    convolutions = (Convolution(filters=64, size=4, stride=1),)
