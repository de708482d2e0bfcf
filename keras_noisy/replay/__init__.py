"""Replays. They live on the host, in NumPy, in the observation's own dtype."""

from keras_noisy.replay._coverage import uncertainty
from keras_noisy.replay._dataset import Dataset
from keras_noisy.replay._example import example_batches
from keras_noisy.replay._hindsight import Hindsight
from keras_noisy.replay._n_step import DEPARTS, PROBABILITY
from keras_noisy.replay._own_loop import OWN_LOOP, as_steps, drawn_slots
from keras_noisy.replay._prioritized import Prioritized
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._saved import SavedReplay, restore, saved_form, with_own_gamma
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._storage import row_bytes
from keras_noisy.replay._transition import (
    Columns,
    Transition,
    from_columns,
    to_columns,
    to_target_columns,
)
from keras_noisy.replay._uniform import Uniform

__all__ = ["Hindsight", "Prioritized", "Replay", "Setup", "Uniform"]


def __dir__() -> list[str]:
    return __all__
