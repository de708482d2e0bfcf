"""Workers in other processes, for `fit(..., workers=...)`. They need the `ray` extra."""

from keras_noisy.distributed._ray import Ray, require_ray
from keras_noisy.distributed._shipping import pack, portable
from keras_noisy.distributed._sources import Feeding, Job, Pushing, Together
from keras_noisy.distributed._worker import Replica

__all__ = ["Ray"]


def __dir__() -> list[str]:
    return __all__
