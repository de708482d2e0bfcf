"""A made-up minibatch, from which a loss is traced before any step is stored."""

import dataclasses

import numpy as np

from keras_noisy.replay._replay import Replay
from keras_noisy.replay._sequences import read_sequences
from keras_noisy.replay._storage import LINKS, Storage
from keras_noisy.replay._transition import Columns


def example_batches(replay: Replay, batch_size: int) -> Columns:
    """Returns one minibatch of zeros. It draws nothing from the agent's generator."""
    setup = replay.setup
    zeros = {
        name: np.zeros((1, batch_size, *spec.shape), spec.dtype)
        for name, spec in setup.columns.items()
    }
    if setup.sequence_length:
        storage = Storage(1, setup.spaces, LINKS)
        storage.allocate()
        storage.add({name: column[0, :1] for name, column in zeros.items()})
        own_setup = dataclasses.replace(setup, rng=np.random.default_rng(0))
        return read_sequences(storage, own_setup, np.zeros((1, batch_size), int))
    if replay.prioritized:
        zeros["weight"] = np.ones((1, batch_size), np.float32)
    return zeros
