"""A run that cannot have learned says so once. A healthy one says nothing."""

import warnings

import keras
import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import Counter, linear


class Blind(Counter):
    def observe(self):
        return np.zeros(1, np.float32)


class Sieve(kn.replay.Uniform):
    def store(self, rows):
        return None


def small_agent(**settings):
    settings = {"learning_starts": 10, "batch_size": 2, "updates_per_step": 0.1} | settings
    agent = kn.agents.DQN(linear([0, 0]), seed=0, **settings)
    agent.compile("sgd", run_eagerly=True)
    return agent


def messages_of(agent, env, steps=20):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        agent.fit(env, steps, steps_per_epoch=5, verbose=0)
    caught = [each for each in caught if each.category is UserWarning]
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Counter(), {"learning_starts": 1000}, "`learning_starts`, which is 1,000 steps"),
        (Counter(), {"updates_per_step": 0.01}, "raise `updates_per_step`"),
        (Counter(), {"replay": Sieve(100)}, "Sieve, is empty"),
        (Counter(reward=lambda step: 0), {}, "Every reward in 20 steps was 0,"),
        (Counter(truncates=True), {}, "was 1 and no episode terminated"),
        (Blind(), {}, "The observation was the same in all 20 steps"),
        (Counter(99, reward=float), {}, "No episode ended in 20 steps"),
    ],
)
def test_one_message_names_the_cause(env, settings, cause):
    [message] = messages_of(small_agent(**settings), env)
    assert cause in message


@pytest.mark.parametrize(
    "env",
    [
        Counter(),  # Each step pays 1, as in CartPole.
        Counter(truncates=True, reward=lambda step: step == 17),
        Blind(1, reward=float),  # A bandit.
    ],
)
def test_a_healthy_run_says_nothing(env):
    assert messages_of(small_agent(), env) == []


def test_a_later_run_is_judged_with_the_earlier_ones(tmp_path):
    unpaid = Counter(reward=lambda step: 0)
    agent = small_agent()
    messages_of(agent, unpaid)
    assert "Every reward in 30 steps" in messages_of(agent, unpaid, 10)[0]
    assert messages_of(agent, Counter(), 10) == []
    assert messages_of(agent, unpaid, 10) == []
    assert messages_of(agent, Counter(), 1) == []  # Too short for an update.
    agent.save(tmp_path / "agent.keras")
    assert messages_of(keras.saving.load_model(tmp_path / "agent.keras"), unpaid, 10) == []


def test_an_interaction_says_it_when_it_closes():
    run = small_agent().interact(Counter.observation_space, Counter.action_space, verbose=0)
    run.act([0])
    run.observe(1, [1], False, False)
    with pytest.warns(UserWarning, match="made no update"):
        run.close()
