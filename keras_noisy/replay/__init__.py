"""Replay buffers. They live on the host, in NumPy, in the observation's own dtype."""

from keras_noisy.replay._coverage import uncertainty
from keras_noisy.replay._dataset import Dataset
from keras_noisy.replay._n_step import NStepWriter
from keras_noisy.replay._prioritized import Prioritized
from keras_noisy.replay._sequences import LINKS, SequenceReader, SequenceWriter
from keras_noisy.replay._storage import Storage
from keras_noisy.replay._transition import (
    Columns,
    Transition,
    from_columns,
    to_columns,
    to_target_columns,
)
from keras_noisy.replay._uniform import Unbuilt, Uniform

__all__ = ["Prioritized", "Uniform"]


def __dir__() -> list[str]:
    return __all__
