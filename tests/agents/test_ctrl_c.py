"""Ctrl-C while an agent is built or compiled."""

import signal

import keras
import pytest

from keras_noisy.agents import DQN
from keras_noisy.runtime import compiling
from tests.helpers import Counter, assert_same, network, quick


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [press, lambda: [press(), press()], throw])
@pytest.mark.parametrize("default_network", [False, True])
def test_an_interrupted_optimizer_is_whole_afterwards(interrupt, default_network, monkeypatch):
    def add_variable(optimizer, *args, real=keras.Optimizer.add_variable, **kwargs):
        if len(optimizer.variables) == 4:
            monkeypatch.undo()
            interrupt()
        return real(optimizer, *args, **kwargs)

    def make():
        keras.utils.set_random_seed(0)
        return quick(hidden_units=4) if default_network else quick(DQN, network(1))

    agent, other = make(), make()
    monkeypatch.setattr(keras.Optimizer, "add_variable", add_variable)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(Counter(), 12, verbose=0)
    for each in (agent, other):
        each.fit(Counter(), 12, verbose=0)
    assert_same(*([x.get_weights(), x.get_state()["optimizer"]] for x in (agent, other)))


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

    agent = quick(Swallows, network(1))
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
