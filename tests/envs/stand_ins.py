"""Cheap ways to step an environment: an actor of NumPy alone, and agents that tests share."""

import functools
from types import SimpleNamespace

import numpy as np

import keras_noisy as kn
from keras_noisy.acting import Collector, play
from keras_noisy.envs import open_stepper
from tests.helpers import Counter, linear, quick


class RandomActor:
    """Takes a random legal action in each row, or always `action`."""

    knows_chances = False

    def __init__(self, spaces, rng=None, num_envs=1, action=None):
        self.policy = SimpleNamespace(
            spaces=spaces, recurrent=False, noise_layout=SimpleNamespace(size=0)
        )
        self.context = SimpleNamespace(
            num_envs=num_envs, noise=None, outputs={}, has_guide=False, step=0
        )
        self.seen_state = np.zeros((num_envs, 0))
        self.rng = rng or np.random.default_rng(0)
        self.action = action

    def act(self, view, started, step):
        spaces = self.policy.spaces
        scores = self.rng.random((self.context.num_envs, spaces.actions.size))
        if spaces.mask_key is not None:
            scores *= view[-1]
        if self.action is not None:
            scores[:, self.action] = 2
        self.results = [scores.argmax(axis=1)]
        return self.results[0]

    def decide(self, arguments):
        return {"action": np.zeros(len(arguments[0]), int)}


def random_actor(stepper):
    return RandomActor(stepper.detect_spaces("auto"), num_envs=stepper.num_envs)


def collected(steps, env, num_envs=None):
    """Returns the experience of so many random steps."""
    stepper = open_stepper(env, num_envs)
    stepper.reset(0)
    actor = random_actor(stepper)
    stepper.use(actor.policy.spaces)
    source = Collector(stepper, actor)
    source.collect(steps, first_step=0)
    [experience] = source.take()
    if experience.fault:
        raise experience.fault
    return experience


def evaluated(env, episodes, limit=None):
    """Returns the return of each of so many random episodes."""
    stepper = open_stepper(env)
    results = play(
        stepper, lambda: random_actor(stepper), seed=0, step=0, episodes=episodes, limit=limit
    )
    return results["returns"]


@functools.cache
def _built_collector(masked, **settings):
    explore = kn.exploration.EpsilonGreedy(1.0)
    agent = quick(
        kn.agents.DQN, linear([0, 0]), learning_starts=999, exploration=explore, **settings
    )
    agent.build_for(Counter(masked=masked))
    return agent, agent.get_state()


def shared_collector(masked=False, n_step=3, gamma=1.0):
    """Returns an untrained DQN for a `Counter` that only stores its steps. It keeps its traces."""
    agent, state = _built_collector(masked, n_step=n_step, gamma=gamma)
    agent.set_state(state)
    return agent
