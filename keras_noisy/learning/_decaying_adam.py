"""The default optimizer."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_noisy._common.parts import register


@register
class DecayingAdam(keras.optimizers.Adam):
    """Adam whose step shrinks in a straight line to `floor` times `learning_rate`, and stays.

    A `LearningRateSchedule` would do the same, but `LearningRateScheduler` and `ReduceLROnPlateau`
    refuse an optimizer that has one. Here `learning_rate` stays a variable.

    Args:
        learning_rate: The rate at the start.
        decay_updates: The number of updates that the decay takes.
        floor: The share of the rate that remains.
        shrinkage: As AdamW's `weight_decay`, except that it falls with the rate, and leaves each
            sigma alone. So a change of sigma is still one that the loss asked for.
    """

    def __init__(
        self,
        learning_rate: float,
        decay_updates: int,
        floor: float,
        shrinkage: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.decay_updates = decay_updates
        self.floor = floor
        self.shrinkage = shrinkage

    def update_step(
        self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        rate = ops.cast(learning_rate, "float32") * self.rate_share()
        if self.shrinkage and "sigma" not in variable.name.rpartition("/")[2]:
            self.assign_sub(variable, variable * ops.cast(rate * self.shrinkage, variable.dtype))
        super().update_step(gradient, variable, rate)

    def rate_share(self) -> tf.Tensor:
        """Returns how much of `learning_rate` is in effect."""
        left = ops.relu(1 - ops.cast(self.iterations, "float32") / self.decay_updates)
        return self.floor + (1 - self.floor) * left

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {"decay_updates": self.decay_updates, "floor": self.floor}
        if self.shrinkage:
            config["shrinkage"] = self.shrinkage
        return config
