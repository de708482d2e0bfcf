"""An environment that returns what a test tells it to, and agents that only collect."""

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from keras.callbacks import LambdaCallback

import keras_noisy as kn
from tests.helpers import quick

FORMS = ["single", "list", *AutoresetMode]


class Scripted(gym.Env):
    """Episodes of four steps. At its step `at`, or at all for `None`, it returns `changes`."""

    def __init__(self, space=None, actions=None, legal=None, at=25, **changes):
        self.observation_space = spaces.Box(-1, 1, (2,)) if space is None else space
        self.action_space = actions or spaces.Discrete(3)
        self.legal, self.at, self.changes, self.total = legal, at, changes, 0
        self.observation_space.seed(0)
        self.good = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.good, self.info(self.legal)

    def step(self, action):
        self.count, self.total = self.count + 1, self.total + 1
        values = {"observation": self.good, "reward": 1.0, "terminated": self.count == 4}
        values |= {"truncated": False, "mask": self.legal}
        values |= self.changes if self.at in (None, self.total) else {}
        *result, mask = values.values()
        return *result, self.info(mask)

    def info(self, mask):
        return {} if mask is None else {"action_mask": mask}


def in_form(form, make):
    """Returns the arguments of `fit` for one environment, or for two."""
    if form == "single":
        return {"env": make()}
    if form == "list":
        return {"env": make, "num_envs": 2}
    return {"env": SyncVectorEnv([make] * 2, autoreset_mode=form)}


def collector(**settings):
    defaults = {"hidden_units": 2, "n_step": 1, "exploration": kn.exploration.EpsilonGreedy(1.0)}
    return quick(learning_starts=9999, **defaults | settings)


def episodes_of(agent, steps, callbacks=(), **arguments):
    """Trains, and returns the return and the length of each episode."""
    seen = []
    listener = LambdaCallback(on_episode_end=lambda _, logs: seen.append(logs))
    agent.fit(steps=steps, callbacks=[listener, *callbacks], verbose=0, **arguments)
    return [(logs["episode_return"], logs["episode_length"]) for logs in seen]
