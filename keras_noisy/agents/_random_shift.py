"""The add-on that an agent's argument `augment` stands for."""

import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import SubtractBackground
from keras_noisy.learning import AddOn, AddOnNetworks, Step
from keras_noisy.networks import Builder, background_layer, has_screen, image_axes, is_screen


@register
class RandomShift(AddOn):
    """Moves each screen of a batch by a few pixels, and repeats its edge (Kostrikov et al., 2020).

    All the frames of a stack move together. Where the network takes a background off, that
    background stays in place, and only what differs from it moves.

    Args:
        pixels: The farthest move along each of the two sides.

    Examples:
        >>> agent = kn.agents.DQN(add_ons=[kn.agents.RandomShift(2)])
    """

    def __init__(self, pixels: int = 4) -> None:
        self.pixels = checks.integer("pixels", pixels)

    def build_networks(self, spaces: Spaces, builder: Builder, networks: AddOnNetworks) -> None:
        if not has_screen(spaces):
            raise ValueError(
                "`augment` and `RandomShift` move screens, which are images with sides of at least "
                f"36, and the observation has none. Received: {spaces.observation_space!s:.200}"
            )
        self._spaces = spaces
        network = networks.get("network")
        self._backgrounds = [background_layer(network, leaf) for leaf in spaces.leaves]

    def augment(self, observation: object, step: Step) -> object:
        parts = []
        for leaf, background in zip(self._spaces.leaves, self._backgrounds, strict=True):
            part = leaf.pick(observation)
            if is_screen(leaf):
                part = self._shift_foreground(part, leaf, background, step)
            parts.append(part)
        return self._spaces.nest(parts)

    def _shift_foreground(
        self, images: tf.Tensor, leaf: Leaf, layer: SubtractBackground | None, step: Step
    ) -> tf.Tensor:
        if layer is None:
            return self._shift(images, leaf, step)
        dtype = tf.float64 if images.dtype.size > 4 else tf.float32
        background = tf.cast(layer.statistics[0], dtype)
        return self._shift(tf.cast(images, dtype) - background, leaf, step) + background

    def _shift(self, images: tf.Tensor, leaf: Leaf, step: Step) -> tf.Tensor:
        for axis in image_axes(leaf.space.shape).order[:2]:
            side = leaf.space.shape[axis]
            draws = step.uniform((images.shape[0], 1)) * (2 * self.pixels + 1)
            moves = tf.cast(draws, tf.int32) - self.pixels
            places = tf.clip_by_value(tf.range(side) + moves, 0, side - 1)
            images = tf.gather(images, places, axis=axis + 1, batch_dims=1)
        return images
