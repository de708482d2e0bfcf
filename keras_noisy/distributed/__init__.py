"""Workers in other processes, for `fit(..., workers=...)`. They need the `ray` extra."""

from keras_noisy.distributed._ray import Ray, require_ray
from keras_noisy.distributed._replica import Replica
from keras_noisy.distributed._rounds import Rounds
from keras_noisy.distributed._shipping import attributes_for_worker
from keras_noisy.distributed._sources import (
    AsynchronousGradients,
    AsynchronousSteps,
    Job,
    SynchronousRollouts,
)
from keras_noisy.distributed._tasks import RolloutLearner

__all__ = ["Ray"]


def __dir__() -> list[str]:
    return __all__
