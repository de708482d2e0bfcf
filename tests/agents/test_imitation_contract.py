"""What every agent promises, for the one whose `fit` takes problems, and its data set's file."""

import csv
from types import SimpleNamespace

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import keras_noisy as kn
from keras_noisy.agents import Summary
from keras_noisy.imitation import owner_of
from keras_noisy.saving import read_state, write_state
from tests.agents.corridor import Corridor, corridors, data_of, noisy, student, to_goal
from tests.helpers import assert_same, events, run_python

pytestmark = pytest.mark.grappler

RESUME = """
import sys, keras
from keras_noisy.imitation import owner_of
from tests.agents.test_imitation_contract import corridors, make, unnamed
from_weights = make()
from_weights.load_weights(f"{sys.argv[1]}/agent.weights.h5")
agents = {"keras": keras.saving.load_model(f"{sys.argv[1]}/agent.keras"), "h5": from_weights}
for kind, agent in agents.items():
    agent.fit(corridors(), epochs=2, verbose=0)
    agent.save_weights(f"{sys.argv[1]}/{kind}.weights.h5")
assert [owner_of(x.name, x) for x in unnamed()] == sys.argv[2:]
assert not {"plado", "ray"} & set(sys.modules)
"""


def make(seed=0):
    agent = student(noisy(), rate=0.01, l2=1e-3, learning_rate_steps=[(2, 0.05)], seed=seed)
    agent.jit_compile = "auto"
    return agent


def unnamed():
    """Another process must recognise these, to go on with their data."""
    table = np.arange(6)
    words = {"left", "right", "up", "down"}  # Their order differs between processes.
    return [
        kn.Problem("CartPole-v1", lambda observation, info: table[len(words)]),
        kn.Problem(gym.make("FrozenLake-v1"), to_goal),
        kn.Problem(Corridor(3), to_goal),
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains for one epoch, saves, and trains for two more while counting traces."""
    folder, agent, traces = tmp_path_factory.mktemp("imitation"), make(), []
    board = kn.callbacks.NoisyTensorBoard(folder / "logs")
    agent.fit(corridors(), epochs=1, callbacks=[board], verbose=0)
    agent.save(folder / "agent.keras")
    agent.save_weights(folder / "agent.weights.h5")
    saver = callbacks.LambdaCallback(on_epoch_end=lambda *_: agent.save_dataset(folder / "data.h5"))
    with pytest.MonkeyPatch.context() as patch:
        function = tf.function
        patch.setattr(tf, "function", lambda *a, **k: traces.append(a) or function(*a, **k))
        agent.fit(corridors(), epochs=2, callbacks=[board, saver], verbose=0)
    return SimpleNamespace(agent=agent, folder=folder, traces=traces, state=agent.get_state())


@pytest.mark.slow
def test_resuming_in_a_new_process_gives_the_same_bits(run):
    run_python(RESUME, run.folder, *(owner_of(x.name, x) for x in unnamed()))
    for kind in ("keras", "h5"):
        assert_same(read_state(run.folder / f"{kind}.weights.h5", "agent")["state"], run.state)


def test_a_second_fit_traces_nothing(run):
    assert not run.traces and Summary(run.agent).describe()["Learns with"].startswith("XLA")


def test_a_seed_fixes_the_run_even_through_a_backup(run, tmp_path):
    def interrupt(batch, logs):
        if logs["step"] > 30:
            raise KeyboardInterrupt

    def script(agent, *more):
        stock = [callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        stock.append(callbacks.CSVLogger(tmp_path / "log.csv", append=True))
        agent.fit(corridors(), epochs=3, callbacks=stock, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        script(make(), callbacks.LambdaCallback(on_train_batch_end=interrupt))
    script(agent := make())
    assert_same(agent.get_state(), run.state)
    with open(tmp_path / "log.csv") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["20", "40", "60"]


def test_evaluating_changes_nothing(run):
    first, second = (
        run.agent.evaluate(Corridor(5), seed=1, explore=True, verbose=0) for _ in range(2)
    )
    assert first == second
    assert_same(run.agent.get_state(), run.state)


def test_tensorboard_counts_updates_and_shows_the_graph(run):
    found = events(run.folder / "logs")
    assert [event.step for event in found.Scalars("sigma/online/hidden")] == [0, 20, 40, 60]
    for tag in ("train/success_rate/left", "train/l2_penalty"):
        assert [event.step for event in found.Scalars(tag)] == [20, 40, 60]
    assert {"policy", "update"} <= {n.name.split("/")[0] for n in found.Graph().node}


def test_the_export_acts_as_the_agent_does(run, tmp_path):
    run.agent.export(tmp_path / "policy")
    rng = np.random.default_rng(0)
    observations = rng.normal(0, 3, (30, 2)).astype(np.float32)
    masks = 1 - np.eye(3, dtype=np.int8)[rng.integers(3, size=30)]
    expected = [run.agent.act(x, action_mask=m) for x, m in zip(observations, masks, strict=True)]
    model = tf.saved_model.load(tmp_path / "policy")
    served = model.serve([observations, masks])
    assert served.numpy().tolist() == expected and len(set(expected)) == 3


def test_stock_callbacks_maximise_success_and_names_stay_text(tmp_path, capsys):
    name, agent, episodes = '=HYPERLINK("x"), b', student(), []
    stock = [
        callbacks.EarlyStopping("success_rate", patience=2),
        callbacks.ModelCheckpoint(tmp_path / "best.keras", "success_rate", save_best_only=True),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.LambdaCallback(on_episode_end=lambda number, logs: episodes.append(number)),
    ]
    problem = kn.Problem(Corridor(), to_goal, name=name)
    rates = agent.fit(problem, epochs=20, callbacks=stock, verbose=2).history["success_rate"]
    assert rates[0] < 1 and rates[1:] == [1, 1, 1]
    assert keras.saving.load_model(tmp_path / "best.keras").updates == 40
    assert episodes == list(range(40))
    assert "4/20 epochs" in capsys.readouterr().out
    with open(tmp_path / "log.csv") as file:
        header = next(csv.reader(file))
    assert f"success_rate/{name}" in header and all(cell[0].isalpha() for cell in header)
    stop = kn.callbacks.StopOnReturn(monitor="success_rate")
    assert len(agent.fit(problem, epochs=5, callbacks=[stop], verbose=0).epoch) == 1


def test_a_saved_data_set_trains_without_the_teacher(run, tmp_path):
    def absent(observation, info):
        raise AssertionError("The teacher was asked.")

    agent, problem = student(), kn.Problem(Corridor(-3), absent, name="left")
    for _ in range(2):
        logs = agent.fit(problem, epochs=2, dataset=run.folder / "data.h5", verbose=0).history
    assert logs["success_rate"] == [1, 1] and logs["dataset_size/right"] == [3, 3]
    assert agent.evaluate(Corridor(2), verbose=0)["success_rate"] == 1
    assert_same(data_of(agent), data_of(run.agent))
    agent.save_weights(tmp_path / "small.weights.h5", include_replay=False)
    agent.load_weights(tmp_path / "small.weights.h5")
    with pytest.raises(ValueError, match="no data to save"):
        agent.save_dataset(tmp_path / "empty.h5")


def test_a_file_that_is_no_data_set_is_refused(run, tmp_path):
    (tmp_path / "cut.h5").write_bytes((run.folder / "data.h5").read_bytes()[:2000])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_noisy.saving._migrate.FORMAT_VERSION", 99)
        write_state(tmp_path / "newer.h5", "data set", [])
    write_state(tmp_path / "odd.h5", "data set", [{"name": "left"}])
    files = {"cut.h5": "truncated", "newer.h5": "upgrade", "odd.h5": "damaged"}
    for name, message in (files | {run.folder / "agent.weights.h5": "not a.*data set"}).items():
        with pytest.raises(ValueError, match=message):
            student().fit(corridors(), epochs=1, dataset=tmp_path / name)
