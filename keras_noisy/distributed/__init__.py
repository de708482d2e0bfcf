"""Workers in other processes, for `fit(..., workers=...)`. They need the `ray` extra."""

from keras_noisy.distributed._ray import Ray

__all__ = ["Ray"]
