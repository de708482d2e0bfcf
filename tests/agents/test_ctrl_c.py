"""Ctrl-C while an agent is built or compiled."""

import functools
import signal

import keras
import pytest

from keras_noisy.agents import DQN
from keras_noisy.runtime import compiling
from tests.helpers import Counter, assert_same, linear, quick, seed_keras


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


def press_twice():
    press()
    press()


def new_agent(default_network):
    seed_keras()
    settings = {"learning_starts": 8, "batch_size": 8, "seed": 0}
    if default_network:
        agent = DQN(hidden_units=2, noisy=False, dueling=False, **settings)
    else:
        agent = DQN(linear([0, 1]), **settings)
    agent.compile(run_eagerly=True)
    return agent


def after_training(agent):
    agent.fit(Counter(), 10, verbose=0)
    assert agent.updates == 1
    return [agent.get_weights(), agent.get_state()["optimizer"]]


@functools.cache
def undisturbed(default_network):
    return after_training(new_agent(default_network))


@pytest.mark.parametrize("interrupt", [press, press_twice, throw])
@pytest.mark.parametrize("default_network", [False, True])
def test_an_interrupted_optimizer_is_whole_afterwards(interrupt, default_network, monkeypatch):
    def add_variable(optimizer, *args, real=keras.Optimizer.add_variable, **kwargs):
        if len(optimizer.variables) == 4:
            monkeypatch.undo()
            interrupt()
        return real(optimizer, *args, **kwargs)

    expected = undisturbed(default_network)
    agent = new_agent(default_network)
    monkeypatch.setattr(keras.Optimizer, "add_variable", add_variable)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(Counter(), 10, verbose=0)
    assert_same(after_training(agent), expected)


def test_a_signal_in_a_trace_is_not_lost_to_code_that_swallows_exceptions(tmp_path):
    class Swallows(DQN):
        presses = [2]

        def compute_td_loss(self, *args):
            for _ in range(self.presses.pop() if self.presses else 0):
                try:
                    press()
                except KeyboardInterrupt:
                    continue
            return super().compute_td_loss(*args)

    agent = quick(Swallows, linear([0, 1]))
    with pytest.raises(KeyboardInterrupt):
        agent.fit(Counter(), 12, verbose=0)
    agent.save_weights(tmp_path / "a.weights.h5")
    agent.fit(Counter(), 12, verbose=0)
    assert agent.updates == 2


def test_a_signal_during_a_compilation_is_acknowledged_and_then_raised(capsys):
    said = ""
    with pytest.raises(KeyboardInterrupt), compiling():
        press()
        press()
        said = capsys.readouterr().err
    assert said.count("Interrupted") == 1
