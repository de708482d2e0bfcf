"""Replay buffers. They live on the host, in NumPy, in the observation's own dtype."""

from keras_noisy.replay._prioritized import Prioritized
from keras_noisy.replay._transition import Transition as Transition
from keras_noisy.replay._uniform import Uniform

__all__ = ["Prioritized", "Uniform"]
