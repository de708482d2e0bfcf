"""A run goes on as it was, or is refused: from files, from backups, and beside other runs."""

import csv
import threading

import gymnasium as gym
import keras
import numpy as np
import pytest
from keras import callbacks
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.helpers import Counter, assert_same, linear, quick, run_python, stored


def collector(optimizer=None, activation=None, **settings):
    """An agent that never learns, so that nothing is compiled."""
    model = linear([0, 0])
    model.layers[0].activation = keras.activations.get(activation)
    return quick(DQN, model, optimizer=optimizer, learning_starts=999, **settings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.weights.h5"


class Scores(callbacks.Callback):
    """Logs each epoch's score and writes it into the weights. At `crash_at`, it raises."""

    def __init__(self, scores, crash_at=None):
        self.scores = scores
        self.crash_at = crash_at

    def on_epoch_end(self, epoch, logs):
        if epoch == self.crash_at:
            raise KeyboardInterrupt
        logs["val_episode_return"] = self.scores[epoch]
        self.model.network.layers[0].bias.assign([self.scores[epoch]] * 2)


def registered(**arguments):
    spec = gym.envs.registration.EnvSpec("Counter-v0", entry_point=Counter)
    return gym.make(spec, disable_env_checker=True, **arguments)


def script(folder, *watchers, agent=None, epochs=6, env=None):
    agent = agent or collector()
    backup = callbacks.BackupAndRestore(str(folder / "backup"))
    agent.fit(
        env or registered(), 3 * epochs, steps_per_epoch=3, callbacks=[*watchers, backup], verbose=0
    )
    return agent


@pytest.mark.parametrize(("patience", "epochs"), [(9, 6), (3, 5)])
def test_early_stopping_remembers_its_best_weights_and_its_patience(tmp_path, patience, epochs):
    def run(crash_at):
        stopper = callbacks.EarlyStopping(
            "val_episode_return", patience=patience, restore_best_weights=True
        )
        log = callbacks.CSVLogger(tmp_path / "log.csv")
        return script(tmp_path, Scores([5, 9, 6, 1, 8, 7], crash_at), stopper, log)

    with pytest.raises(KeyboardInterrupt):
        run(crash_at=3)
    agent = run(crash_at=None)
    assert agent.predict([[0]]).tolist() == [[9, 9]]
    with open(tmp_path / "log.csv") as file:
        assert [int(row["epoch"]) for row in csv.DictReader(file)] == list(range(epochs))


@pytest.mark.parametrize(
    ("other", "word"),
    [
        ({"agent": lambda: collector(seed=1)}, "seed"),
        ({"agent": lambda: collector(gamma=0.5)}, "gamma"),
        ({"agent": lambda: collector(keras.optimizers.SGD(0.1))}, "optimizer"),
        ({"agent": lambda: collector(replay=kn.replay.Uniform(9))}, "replay"),
        ({"agent": collector, "epochs": 9}, "steps=27"),
        ({"agent": collector, "env": registered(length=5)}, "environment=.*'length': 5"),
        ({"agent": lambda: collector(activation="tanh")}, "layers=.*tanh"),
    ],
)
def test_the_backup_of_another_run_is_refused(tmp_path, other, word):
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, Scores([1] * 9, 2), **other | {"agent": other["agent"]()})
    before = (tmp_path / "backup/latest.weights.h5").read_bytes()
    agent = collector()
    with pytest.raises(ValueError, match=f"is of another run, which had .*{word}"):
        script(tmp_path, agent=agent)
    assert agent.env_steps == 0
    assert (tmp_path / "backup/latest.weights.h5").read_bytes() == before


def test_the_backup_of_other_logged_data_is_refused(tmp_path):
    def fit(reward, *watchers):
        steps = {"observations": [0], "actions": [0], "next_observations": [0], "terminations": [1]}
        data = kn.Dataset(
            Counter.observation_space, Counter.action_space, rewards=[reward], **steps
        )
        backup = callbacks.BackupAndRestore(str(tmp_path))
        collector().fit_offline(data, 1, callbacks=[*watchers, backup], verbose=0)

    def crash(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(1, callbacks.LambdaCallback(on_epoch_begin=crash))
    with pytest.raises(ValueError, match="is of another run, which had data_checksum"):
        fit(-1)


def test_an_agent_finishes_its_own_fit_and_then_makes_a_further_one(tmp_path):
    agent = collector()
    backup = callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(Counter(), 9, steps_per_epoch=3, callbacks=[Scores([1], 1), backup], verbose=0)
    for total in (9, 18):
        agent.fit(Counter(), 9, steps_per_epoch=3, callbacks=[backup], verbose=0)
        assert agent.env_steps == total


@pytest.mark.parametrize("built", [False, True])
def test_an_argument_that_was_left_out_takes_the_files_value(path, built):
    strategy = kn.exploration.EpsilonGreedy(0.5)
    saved = collector(gamma=0.9, replay=kn.replay.Prioritized(50), exploration=strategy)
    saved.fit(Counter(), 12, verbose=0)
    saved.save_weights(path)
    agent = DQN(linear([0, 0]), batch_size=64)
    if built:
        agent.build_for(Counter())
        agent.compile()
    agent.load_weights(path)
    assert (agent.gamma, agent.learning_starts, agent.batch_size) == (0.9, 999, 64)
    assert (repr(agent.exploration), agent.steps_per_execution) == (repr([strategy]), 4)
    assert_same(agent.get_state(), saved.get_state())


def test_what_a_constructor_derives_follows_the_file(path):
    class Horizon(DQN):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.horizon = 1 / (1 - self.gamma)

    saved = Horizon(gamma=0.5, hidden_units=2, distribution=kn.agents.CategoricalValues(3, 0, 1))
    saved.build_for(Counter())
    saved.save_weights(path)
    agent = Horizon()
    agent.load_weights(path)
    assert (agent.horizon, repr(agent.distribution)) == (2, repr(saved.distribution))
    assert_allclose(agent.predict([[1]]), saved.predict([[1]]))


def test_the_saved_rate_holds_unless_another_was_chosen(path):
    saved = collector(keras.optimizers.SGD(0.5))
    saved.build_for(Counter())
    saved.optimizer.learning_rate = 0.25  # As `ReduceLROnPlateau` would.
    saved.save_weights(path)
    for chosen, expected in ((None, 0.25), (0.5, 0.25), (0.125, 0.125)):
        agent = collector(chosen and keras.optimizers.SGD(chosen))
        agent.load_weights(path)
        assert (type(agent.optimizer).__name__, agent.optimizer.learning_rate) == ("SGD", expected)


def test_compile_keeps_what_it_is_not_given():
    optimizer = keras.optimizers.Adam(1e-5)
    agent = collector(optimizer)
    agent.compile(overlap=False)
    agent.compile(steps_per_execution=8)
    assert agent.optimizer is optimizer
    assert (agent.steps_per_execution, agent.jit_compile, agent.overlap) == (8, False, False)


@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="An older Keras.")
def test_weights_that_were_set_outlast_a_schedule_free_update():
    agent = collector(keras.optimizers.ScheduleFreeAdamW(1e-4), n_step=1, exploration=[])
    agent.build_for(Counter())
    batch = kn.Transition([[0]], [0], [1], [0], [[0]])
    for owner, value in ((agent.network, 3), (agent, 7)):
        owner.set_weights([np.full_like(weight, value) for weight in owner.get_weights()])
        agent.train_on_batch(batch)
        assert_allclose(agent.predict([[0]]), [[value, value]], atol=1e-2)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="An older Keras.")
def test_several_optimizers_in_one_are_refused():
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.SGD())
    )
    with pytest.raises(ValueError, match="one learning rate.*MultiOptimizer"):
        DQN().compile(optimizer)


def test_the_weights_file_that_keras_writes_has_the_whole_state(path):
    saved = collector()
    saved.fit(Counter(), 12, verbose=0)
    keras.saving.save_weights(saved, path)
    for load in (keras.saving.load_weights, DQN.load_weights):
        agent = collector()
        agent.build_for(Counter())
        load(agent, path)
        assert_same(agent.get_state(), saved.get_state())


def test_a_state_is_not_replaced_within_a_run(path):
    agent = collector(n_step=1)
    agent.build_for(Counter())
    agent.save_weights(path)
    state = agent.get_state()
    with agent.interact(Counter.observation_space, Counter.action_space, verbose=0) as run:
        run.act([0])
        for call in (lambda: agent.load_weights(path), lambda: agent.set_state(state)):
            with pytest.raises(ValueError, match=r"Call `close\(\)`"):
                call()
        run.observe(5, [1], False, False)
    assert stored(agent)["reward"].tolist() == [5]

    def loading(hook):
        return [callbacks.LambdaCallback(**{hook: lambda *_: agent.load_weights(path)})]

    with pytest.raises(ValueError, match="learning in `fit`.*`set_weights`"):
        agent.fit(Counter(), 3, callbacks=loading("on_epoch_end"), verbose=0)
    agent.fit(Counter(), 3, callbacks=loading("on_train_end"), verbose=0)
    assert agent.env_steps == 0


def test_a_second_thread_cannot_fit():
    agent = collector()
    errors = []

    def second_fit():
        try:
            agent.fit(Counter(), 3, verbose=0)
        except ValueError as error:
            errors.append(str(error))

    def meanwhile(*_):
        thread = threading.Thread(target=second_fit)
        thread.start()
        thread.join()

    agent.fit(Counter(), 6, callbacks=[callbacks.LambdaCallback(on_epoch_end=meanwhile)], verbose=0)
    assert agent.env_steps == 6 and "Wait for that thread" in errors[0]


@pytest.mark.slow
def test_a_fork_is_told_to_spawn_and_a_run_may_stay_open_at_exit():
    code = """
import os, signal, sys
from tests.helpers import Counter, linear, quick, kn

agent = quick(kn.agents.DQN, linear([0, 0]), burst=8)
run = agent.interact(Counter.observation_space, Counter.action_space, verbose=0)
for step in range(60):
    run.act([step])
    run.observe(1, [step + 1], False, False)
if os.fork() == 0:
    signal.alarm(30)
    try:
        agent.act([0])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
os.dup2(1, 2)  # Whatever the exit prints is then part of the output.
"""
    [line] = run_python(code).splitlines()
    assert "Start it with spawn" in line
