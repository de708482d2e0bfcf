"""What turns one part of an observation into features, in a default network."""

from collections.abc import Iterator

from gymnasium.spaces import Box
from keras import layers

from keras_noisy.envs import Leaf
from keras_noisy.layers import Standardize
from keras_noisy.networks._inputs import encoded_shape

# Every subclass of `Encoder`, in the order of definition.
_KINDS: list[type["Encoder"]] = []


class Encoder:
    """Makes the layers that read one part. This base suits any part: it only flattens.

    A subclass says which parts it `takes`, and defines `feature_layers`. Its layers get a batch of
    floats with no time axis, in which a discrete part is one-hot.

    Args:
        leaf: The part of the observation.
        seeds: Yields a seed for each initializer.
        suffix: Ends the name of each layer, so that the names of several parts differ.
        is_standardized: Whether a `Box` of quantities is standardised before these layers get it.
    """

    #: The layer that comes before the others, if the part `needs_standardizing`.
    standardizer_class: type[Standardize] = Standardize
    #: The usual widths of the hidden layers, if the part `is_screen`.
    screen_widths: tuple[int, ...] = (256,)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS.append(cls)

    def __init__(
        self, leaf: Leaf, *, seeds: Iterator[int | None], suffix: str, is_standardized: bool
    ) -> None:
        self.leaf = leaf
        self.seeds = seeds
        self.suffix = suffix
        self.is_standardized = is_standardized

    @classmethod
    def takes(cls, leaf: Leaf) -> bool:
        """Whether this class is the encoder for `leaf`."""
        return False

    @property
    def is_screen(self) -> bool:
        """Whether the part is so rich that it needs wider hidden layers."""
        return False

    @property
    def needs_standardizing(self) -> bool:
        """Whether the part is a quantity, which running statistics scale before the layers."""
        return has_units(self.leaf)

    @property
    def may_be_one_hot(self) -> bool:
        """Whether the features may be one-hot, so that the next layer should look rows up."""
        return True

    def feature_layers(self) -> list[layers.Layer]:
        """Returns new layers that, applied in order, give one vector for each row."""
        if len(encoded_shape(self.leaf)) > 1:
            return [layers.Flatten(name=f"flatten{self.suffix}")]
        return []


def encoder_class_for(leaf: Leaf) -> type[Encoder]:
    """Returns the last defined encoder that takes `leaf`."""
    for kind in reversed(_KINDS):
        if kind.takes(leaf):
            return kind
    return Encoder


def has_units(leaf: Leaf) -> bool:
    """Whether a part of an observation is a quantity: a `Box`, but not one of integer flags."""
    space = leaf.space
    if not isinstance(space, Box):
        return False
    is_flags = space.low.min(initial=0) >= 0 and space.high.max(initial=0) <= 1
    return space.dtype.kind == "f" or not is_flags
