"""Replays and feeds with no agent round them."""

import numpy as np
from gymnasium import spaces

import keras_noisy as kn
from keras_noisy.envs import Spaces
from keras_noisy.feeds import ReplayFeed
from keras_noisy.scaling._history import History

SEEN = spaces.Box(0, 999, (1,))
ACTIONS = spaces.Discrete(3)
GAMMA = 0.5


def setup_for(observation_space=SEEN, action_space=ACTIONS, mask_key=None, seed=0, **settings):
    known = Spaces(observation_space, action_space, mask_key)
    return kn.replay.Setup(known, np.random.default_rng(seed), **{"gamma": GAMMA} | settings)


def opened(replay, *arguments, **settings):
    replay.open(setup_for(*arguments, **settings))
    return replay


class NoStatistics:
    """Stands for `Scaling`, and counts the steps that it is shown."""

    count = 0

    def __init__(self):
        self.history = History(None, None)

    def add(self, steps, stream):
        self.count += int(steps["valid"].sum())

    def end_episodes(self):
        pass


def feed_of(replay, observation_space=SEEN, **changes):
    settings = {
        "spaces": Spaces(observation_space, ACTIONS, None),
        "rng": np.random.default_rng(0),
        "scaling": NoStatistics(),
        "strategies": [],
        "dtype": "float32",
        "may_grow": False,
        "gamma": GAMMA,
        "n_step": 3,
        "batch_size": 32,
        "learning_starts": 0,
        "updates_per_step": 1,
        "sequence_length": None,
        "burn_in": 0,
    }
    return ReplayFeed(replay=replay, **settings | changes)
