"""A new source of steps is one class, and nothing else has to know of it."""

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from keras_noisy.envs import _opening, open_stepper
from tests.distributed.in_process import InProcess
from tests.helpers import linear, quick


class Quiz:
    """No Gymnasium environment: it asks each of three players a question at once."""

    def __init__(self):
        self.closed = False

    def ask(self, rng):
        self.questions = rng.integers(2, size=3)

    def mark(self, answers):
        return self.questions == answers

    def close(self):
        self.closed = True


class QuizStepper(kn.envs.RowStepper):
    """Gives each player a row. The third answer is never legal."""

    @classmethod
    def accepts(cls, env):
        return isinstance(env, Quiz)

    def __init__(self, envs):
        super().__init__(
            envs,
            num_envs=3,
            observation_space=gym.spaces.Box(-1, 1, (1,)),
            action_space=gym.spaces.Discrete(3),
        )
        [self.quiz] = envs

    def reset_rows(self, rows, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.quiz.ask(self.rng)
        info = {"action_mask": [1, 1, 0]}
        return [([2.0 * self.quiz.questions[row] - 1], info) for row in rows]

    def step_rows(self, actions):
        assert 2 not in actions
        return [([0.0], float(mark), True, False, {}) for mark in self.quiz.mark(actions)]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(_opening, "_REGISTERED", list(_opening._REGISTERED))
    kn.envs.register_stepper(QuizStepper)


def test_an_agent_trains_and_is_evaluated_on_a_new_source():
    agent = quick(
        kn.agents.DQN,
        linear([0, 0, 9]),
        optimizer=keras.optimizers.Adam(0.05),
        exploration=kn.exploration.EpsilonGreedy(1.0),
    )
    quiz = Quiz()
    assert agent.evaluate(quiz, 30, verbose=0)["episode_return"] < 0.8
    logs = agent.fit(quiz, 150, validation_env=Quiz, verbose=0).history
    assert (agent.env_steps, logs["episodes"], logs["val_episode_return"]) == (150, [150], [1])
    assert agent.evaluate(quiz, 30, verbose=0)["episode_return"] == 1

    # A worker has not registered the class.
    forget = keras.callbacks.LambdaCallback(on_train_begin=lambda _: _opening._REGISTERED.pop(0))
    agent.fit(Quiz, 30, workers=InProcess(1), callbacks=[forget], verbose=0)
    assert len(agent.replay) == 180


def test_only_an_environment_that_was_made_is_closed():
    given = Quiz()
    made = Quiz()
    open_stepper(given).close()
    open_stepper(lambda: made).close()
    assert made.closed and not given.closed


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([([0.0], np.nan, True, False, {})] * 3, "reward is nan.*`step` of Quiz"),
        ([([0.0], 0.0, True, False, {})] * 2, "for each of 3 rows. Received: 2"),
        ([([0.0], 0.0, False, False, {})] * 3, "action_mask.* is missing"),
    ],
)
def test_its_values_are_checked(results, message):
    stepper = open_stepper(Quiz())
    stepper.reset(0)
    stepper.use(stepper.detect_spaces("auto"))
    stepper.step_rows = lambda actions: results
    with pytest.raises((ValueError, FloatingPointError), match=message):
        stepper.step(np.zeros(3, int))


def test_an_unfinished_class_is_not_registered():
    class Unfinished(kn.envs.RowStepper):
        pass

    with pytest.raises(NotImplementedError, match="accepts"):
        kn.envs.register_stepper(Unfinished)
    with pytest.raises(TypeError, match="RowStepper"):
        kn.envs.register_stepper(Quiz)
    assert _opening._REGISTERED[0] is QuizStepper
