"""Unnamed runs keep their own curves in one CSV file, one database and one TensorBoard folder."""

import collections
import csv
import io
import sqlite3
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy._common import locks, paths
from keras_noisy.callbacks import NoisyTensorBoard, SigmaLogger, StopOnReturn
from tests.callbacks.stand_ins import small_dqn, small_log
from tests.helpers import Counter, events


class Logs:
    def __init__(self, folder):
        self.folder = folder

    def callbacks(self):
        return [
            SigmaLogger(self.folder / "sigma.csv"),
            SigmaLogger(f"sqlite:///{self.folder}/sigma.db"),
            NoisyTensorBoard(self.folder / "board", write_graph=False),
        ]

    def curves(self, layer):
        """Returns each curve of the table, and of TensorBoard, as `(step, sigma)` pairs."""
        in_file = curves_of(csv_rows(self.folder / "sigma.csv"), layer)
        database = sqlite3.connect(self.folder / "sigma.db")
        database.row_factory = sqlite3.Row
        assert curves_of(database.execute("SELECT * FROM sigma"), layer) == in_file
        board = self.folder / "board"
        on_board = []
        for folder in (board, *board.glob("run_*")):
            scalars = events(folder).Scalars(f"sigma/online/{layer}")
            on_board.append([(x.step, x.value) for x in scalars])
        return in_file, sorted(on_board)


def csv_rows(path):
    return list(csv.DictReader(io.StringIO(paths.read_bytes(path).decode())))


def curves_of(rows, layer):
    curves = collections.defaultdict(list)
    for row in rows:
        if (row["network"], row["layer"], row["variable"]) == ("online", layer, "kernel"):
            curves[row["run_id"]].append((int(row["step"]), float(row["mean_abs"])))
    return sorted(curves.values())


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path)


class Run:
    """Drives callbacks as `fit` does. Its model's sigma is whatever the test says."""

    def __init__(self, step=0, sigma=0.5):
        self.model = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(1, name="only")])
        self.model.compile("sgd", "mse")
        self._set(step, sigma)

    def _set(self, step, sigma):
        self.model.optimizer.iterations.assign(step)
        self.model.layers[0].kernel_sigma.assign([[sigma]])
        self.model.layers[0].kernel.assign([[1.0]])
        self.model.layers[0].bias.assign([0.0])

    def begin(self, callbacks):
        self.callbacks = keras.callbacks.CallbackList(callbacks, model=self.model)
        self.callbacks.on_train_begin()
        self.callbacks.on_epoch_begin(0)

    def epoch(self, step, sigma, logs=None):
        self._set(step, sigma)
        self.callbacks.on_epoch_end(0, logs or {})

    def fit(self, callbacks, step, sigma):
        self.begin(callbacks)
        self.epoch(step, sigma)
        self.callbacks.on_train_end()


def test_runs_that_take_turns(logs):
    first = Run()
    first.fit(logs.callbacks(), 10, 1)
    Run().fit(logs.callbacks(), 10, 2)
    first.fit(logs.callbacks(), 20, 3)
    table, board = logs.curves("only")
    assert table == [[(0, 0.5), (10, 1), (20, 3)], [(0, 0.5), (10, 2)]]
    assert board == table
    [line] = kn.plots.sigma(logs.folder / "sigma.csv").axes[0].lines
    np.testing.assert_equal(line.get_ydata(), [0.5, 1, 3, np.nan, 0.5, 2])


def test_runs_at_the_same_time(logs):
    runs = {sigma: Run() for sigma in (1, 2, 3)}
    barrier = threading.Barrier(len(runs))

    def train(sigma):
        barrier.wait()
        runs[sigma].begin(logs.callbacks())
        for step in range(1, 5):
            runs[sigma].epoch(step, sigma)
        runs[sigma].callbacks.on_train_end()

    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(train, runs))
    table, board = logs.curves("only")
    assert table == [[(0, 0.5), *((step, sigma) for step in range(1, 5))] for sigma in runs]
    assert board == table


def test_forks_of_the_last_checkpoint_at_the_same_time(logs):
    Run().fit(logs.callbacks(), 10, 1)
    first = Run(step=10, sigma=1)
    second = Run(step=10, sigma=1)
    first.begin(logs.callbacks())
    second.begin(logs.callbacks())
    first.epoch(20, 2)
    second.epoch(25, 3)
    first.epoch(30, 4)
    table, board = logs.curves("only")
    assert table == [[(0, 0.5), (10, 1), (20, 2), (30, 4)], [(10, 1), (25, 3)]]
    assert board == table


def test_a_fork_of_a_run_that_is_still_going(logs):
    original = Run()
    original.begin(logs.callbacks())
    original.epoch(10, 1)
    Run(step=10, sigma=1).fit(logs.callbacks(), 15, 2)
    original.epoch(20, 3)
    table, board = logs.curves("only")
    assert table == [[(0, 0.5), (10, 1), (15, 2)], [(10, 1), (20, 3)]]
    assert board == [table[0], [(20, 3)]]


def test_an_agents_forks_are_saved_resumed_and_found_again(logs, tmp_path):
    def fit(agent, steps, sigma, *more):
        def set_sigma(*_):
            agent.network.layers[0].kernel_sigma.assign(np.full((1, 2), sigma))

        setter = keras.callbacks.LambdaCallback(on_train_batch_end=set_sigma)
        callbacks = [setter, *logs.callbacks(), *more]
        agent.fit(Counter(), steps, steps_per_epoch=2, callbacks=callbacks, verbose=0)

    def load(name):
        return keras.saving.load_model(tmp_path / name)

    def die(epoch, _):  # After its sigma is logged, and before its backup.
        raise KeyboardInterrupt

    original = small_dqn()
    fit(original, 2, 1)
    original.save(tmp_path / "start.keras")
    fit(original, 4, 2)
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        fit(load("start.keras"), 4, 3, keras.callbacks.LambdaCallback(on_epoch_end=die), backup)
    fork = load("start.keras")
    fit(fork, 4, 3, backup)
    fork.save(tmp_path / "fork.keras")
    fit(load("fork.keras"), 2, 4)  # Both curves end at step 6, and both agents have one id.
    table, board = logs.curves("only")
    assert table == [[(0, 0.5), (2, 1), (4, 2), (6, 2)], [(2, 1), (4, 3), (6, 3), (8, 4)]]
    assert board == table


def test_updates_and_steps_are_separate_curves(logs):
    data = small_log()
    agent = small_dqn(updates_per_step=0.01)
    agent.fit_offline(data, 2, callbacks=logs.callbacks(), verbose=0)
    agent.fit(Counter(), 3, callbacks=logs.callbacks(), verbose=0)
    agent.fit_offline(data, 2, callbacks=logs.callbacks(), verbose=0)
    table, board = logs.curves("only")
    assert sorted([step for step, _ in curve] for curve in table) == [[0, 2, 4], [0, 3]]
    assert [[step for step, _ in curve] for curve in board] == [[0, 2, 4], [0, 3]]
    panels = kn.plots.sigma(logs.folder / "sigma.csv").axes
    assert [axes.get_xlabel() for axes in panels] == ["updates", "steps"]


def test_runs_on_one_file_at_a_url_lose_no_row(monkeypatch):
    folder = f"ram://{uuid.uuid4().hex}"
    runs = {sigma: Run() for sigma in (1, 2)}
    barrier = threading.Barrier(len(runs))

    def train(sigma):
        runs[sigma].begin([SigmaLogger(f"{folder}/sigma.csv")])
        for step in range(1, 11):
            barrier.wait()
            runs[sigma].epoch(step, sigma)

    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(train, runs))
    expected = [[(0, 0.5), *((step, sigma) for step in range(1, 11))] for sigma in runs]
    assert curves_of(csv_rows(f"{folder}/sigma.csv"), "only") == expected
    assert len(tf.io.gfile.listdir(folder)) == 1


def test_the_lock_of_a_killed_run_expires(monkeypatch):
    monkeypatch.setattr(locks, "_ABANDONED_SECONDS", 0.05)
    folder = f"ram://{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(folder)
    tf.io.write_file(f"{folder}/.sigma.csv.lock-0", "locked")
    Run().fit([SigmaLogger(f"{folder}/sigma.csv")], 10, 1)
    assert curves_of(csv_rows(f"{folder}/sigma.csv"), "only") == [[(0, 0.5), (10, 1)]]


def test_an_epoch_with_no_episode_writes_no_point_and_stops_nothing(tmp_path):
    stop = StopOnReturn(-5, monitor="episode_return")
    run = Run()
    run.begin([NoisyTensorBoard(tmp_path, write_graph=False), stop])
    for step, value in enumerate([np.nan, -9, np.nan], start=1):
        run.epoch(step, 1, {"episode_return": value})
    assert stop.stopped_epoch is None
    run.epoch(4, 1, {"episode_return": -4})
    assert stop.stopped_epoch is not None
    for tag in ("train/episode_return", "overview/1_episode_return"):
        assert [(x.step, x.value) for x in events(tmp_path).Scalars(tag)] == [(2, -9), (4, -4)]
