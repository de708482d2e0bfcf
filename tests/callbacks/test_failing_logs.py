"""Watching a run never ends it, and loses no row."""

import contextlib
import csv
import itertools
import re
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy
import tensorflow as tf
from keras import callbacks

import keras_noisy as kn
from keras_noisy.callbacks import NoisyTensorBoard, SigmaLogger, _event_files, _sigma_logger
from keras_noisy.callbacks._sigma_sql import SqlTable
from tests.callbacks.stand_ins import plain, pretend_fit, small_dqn
from tests.helpers import Counter, FileSizeLimit, events

ROWS = 2  # A kernel and a bias.


def run(*watchers, steps=40, model=None):
    return pretend_fit(model or plain(), *watchers, epochs=steps // 10, steps_per_epoch=10)


def run_agent(*watchers, steps=40, agent=None):
    agent = agent or small_dqn()
    agent.fit(Counter(), steps, steps_per_epoch=10, callbacks=watchers, verbose=0)


def during_epoch(number, start, stop):
    """Returns a callback that calls `start` before that epoch, and `stop` before the next."""
    actions = {number: start, number + 1: stop}
    return callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: actions.get(epoch, list)())


def steps_in(path):
    if path.suffix == ".db":
        return [row[0] for row in sqlite3.connect(path).execute("SELECT step FROM sigma")]
    with open(path) as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def each_once(*steps):
    return np.repeat(steps, ROWS).tolist()


def test_a_locked_database_gets_its_rows_later(tmp_path):
    other = sqlite3.connect(path := tmp_path / "sigma.db")
    locking = during_epoch(1, lambda: other.execute("BEGIN EXCLUSIVE"), other.rollback)
    with pytest.warns(RuntimeWarning, match="cannot write 2 rows.*database is locked"):
        run(SigmaLogger(f"sqlite:///{path}?timeout=0.01"), locking)
    assert steps_in(path) == each_once(0, 10, 20, 30, 40)


def test_a_database_that_is_locked_at_the_start_does_not_stop_the_run(tmp_path):
    (other := sqlite3.connect(path := tmp_path / "sigma.db")).execute("BEGIN EXCLUSIVE")
    with pytest.warns(RuntimeWarning, match="database is locked"):
        run(SigmaLogger(f"sqlite:///{path}?timeout=0.01"), during_epoch(0, list, other.rollback))
    assert steps_in(path) == each_once(0, 10, 20, 30, 40)


def test_ctrl_c_among_an_epochs_scalars_logs_none_twice(tmp_path, monkeypatch):
    def write(summary, step, real=tf.summary.experimental.write_raw_pb):
        real(summary, step)
        if step == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(tf.summary.experimental, "write_raw_pb", write)
    with pytest.raises(KeyboardInterrupt):
        run_agent(NoisyTensorBoard(tmp_path, write_graph=False))
    assert [event.step for event in events(tmp_path).Scalars("train/step")] == [10, 20]
    assert [event.step for event in events(tmp_path).Scalars("sigma/online/only")] == [0, 10, 20]


def test_a_commit_whose_answer_is_lost_is_not_repeated(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def transaction(table, taken_over, real=SqlTable.transaction):
        with real(table, taken_over):
            yield
        if next(calls) in (3, 5):  # The first call is the check that the table can be written.
            raise ConnectionError("the server closed the connection")

    calls = itertools.count()
    monkeypatch.setattr(SqlTable, "transaction", transaction)
    with pytest.warns(RuntimeWarning, match="closed the connection"):
        run(SigmaLogger(f"sqlite:///{tmp_path}/sigma.db"))
    assert steps_in(tmp_path / "sigma.db") == each_once(0, 10, 20, 30, 40)


def test_rows_that_outlast_a_fit_go_with_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(_sigma_logger, "_LAST_PAUSES", (0,))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    other = sqlite3.connect(path := tmp_path / "sigma.db")
    logger = SigmaLogger(f"sqlite:///{path}?timeout=0.01")
    with pytest.warns(RuntimeWarning, match="next epoch|keeps them for its next `fit`"):
        model = run(logger, during_epoch(3, lambda: other.execute("BEGIN EXCLUSIVE"), list))
    [rescued] = tmp_path.glob("keras_noisy-*/sigma.csv")
    assert steps_in(rescued) == each_once(40)
    other.rollback()
    run(logger, steps=10, model=model)
    assert steps_in(path) == each_once(0, 10, 20, 30, 40, 50)


@pytest.mark.parametrize("room", [0, 200])
def test_a_full_disk_leaves_whole_rows_and_loses_none(tmp_path, room):
    path, limit = tmp_path / "sigma.csv", FileSizeLimit()

    def check_and_free():
        limit.lift()
        assert steps_in(path) == each_once(0, 10)

    filling = during_epoch(1, lambda: limit.set(path.stat().st_size + room), check_and_free)
    with limit, pytest.warns(RuntimeWarning, match="SigmaLogger cannot write"):
        run(SigmaLogger(path), filling)
    assert steps_in(path) == each_once(0, 10, 20, 30, 40)


@pytest.mark.parametrize("room", [0, 900])
def test_tensorboard_and_keras_loggers_outlive_a_full_disk(tmp_path, room):
    def fill():
        limit.set(room and next(tmp_path.glob("events*")).stat().st_size + room)

    limit, stock = FileSizeLimit(), callbacks.CSVLogger(tmp_path / "log.csv")
    watchers = NoisyTensorBoard(tmp_path, write_graph=False), stock
    with limit, pytest.warns(RuntimeWarning, match="(NoisyTensorBoard|CSVLogger) cannot write"):
        run_agent(*watchers, during_epoch(1, fill, limit.lift))
    logged = events(tmp_path)
    for tag in logged.Tags()["scalars"]:
        if re.search("noise_|_gap|layer_", tag):  # Epochs this short do not all measure these.
            continue
        start = [0] if tag.startswith("sig") else []
        assert [event.step for event in logged.Scalars(tag)] == [*start, 10, 20, 30, 40], tag
    assert steps_in(tmp_path / "log.csv") == [10, 20, 30, 40]


def test_what_tensorboard_cannot_take_by_the_end_goes_to_a_temporary_folder(tmp_path, monkeypatch):
    def new_writer(folder, real=_event_files._new_writer):
        if folder == log.folder:
            raise OSError("The disk is full.")
        return real(folder)

    log = _event_files.EventLog(str(tmp_path / "logs"))
    log._drop_writer()
    monkeypatch.setattr(_event_files, "_new_writer", new_writer)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log.add_scalars({"train/loss": 2.0}, 7)
    with pytest.warns(RuntimeWarning, match="last values are in"):
        log.close()
    [rescued] = tmp_path.glob("keras_noisy-*")
    assert [(x.step, x.value) for x in events(rescued).Scalars("train/loss")] == [(7, 2)]


def test_values_that_no_folder_takes_end_the_fit_with_an_error(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError("The disk is full.")

    def fill():
        board._curve.log._drop_writer()
        monkeypatch.setattr(_event_files, "_new_writer", refuse)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    board = NoisyTensorBoard(tmp_path / "logs", write_graph=False)
    agent = small_dqn()
    with (
        pytest.warns(RuntimeWarning, match="tries again"),
        pytest.raises(OSError, match="nor to a temporary folder: The disk is full"),
    ):
        run_agent(board, during_epoch(1, fill, list), agent=agent)
    assert agent.env_steps == 40


def test_a_row_that_a_kill_cut_short_is_dropped(tmp_path):
    run(SigmaLogger(path := tmp_path / "sigma.csv"), steps=10)
    path.write_bytes(path.read_bytes() + b"20,2026-01-01T00:00:00+00:00,online,hid")
    run(SigmaLogger(path), steps=10)
    assert steps_in(path) == each_once(0, 10, 0, 10)
    assert kn.plots.sigma(path).axes


def test_a_wrong_destination_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    SqlTable(f"sqlite:///{tmp_path}/old.db", None).prepare()
    read_only = f"sqlite:///file:{tmp_path}/old.db?mode=ro&uri=true"
    agent = small_dqn()
    for watcher, error in (
        (SigmaLogger(read_only), sqlalchemy.exc.OperationalError),
        (SigmaLogger(tmp_path / "file/sigma.csv"), OSError),
        (NoisyTensorBoard(tmp_path / "file/logs"), OSError),
        (SigmaLogger(f"sqlite:///{tmp_path}/none/sigma.db"), sqlalchemy.exc.OperationalError),
    ):
        with pytest.raises(error):
            run_agent(watcher, agent=agent)
        assert agent.env_steps == 0


def test_runs_may_open_a_new_database_together(tmp_path):
    for attempt in range(10):
        url, barrier = f"sqlite:///{tmp_path}/{attempt}.db", threading.Barrier(4)

        def open_table(run, url=url, barrier=barrier):
            table = SqlTable(url, str(run))
            barrier.wait()
            table.prepare()
            with table.transaction(None):
                return table.ends(None)

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(open_table, range(4))) == [{}] * 4


def test_a_run_resumes_after_another_has_logged_further(tmp_path):
    def loggers():
        return [SigmaLogger(tmp_path / "sigma.csv"), SigmaLogger(f"sqlite:///{tmp_path}/sigma.db")]

    def die(epoch, logs):  # After its sigma is logged, and before its backup.
        if logs["step"] == 20:
            raise KeyboardInterrupt

    backup = callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        run_agent(*loggers(), callbacks.LambdaCallback(on_epoch_end=die), backup)
    run_agent(*loggers(), steps=50, agent=small_dqn(seed=1))
    run_agent(*loggers(), backup)
    steps = [0, 10, 20, 0, 10, 20, 30, 40, 50, 30, 40]
    for name in ("sigma.csv", "sigma.db"):
        assert steps_in(tmp_path / name) == np.repeat(steps, 2 * ROWS).tolist()  # Two networks.


@pytest.mark.parametrize(
    "url",
    [
        "postgresql:/me:secret@localhost/db",
        "postgresql//me:secret@localhost/db",
        "postgresql://me:secret/db",
        "postgresql://me:top@secret@localhost/db",
        "postgress://me:secret@localhost/db",
        "host=localhost password=secret",
    ],
)
def test_no_error_shows_a_password(url):
    with pytest.raises(ValueError) as caught:
        SigmaLogger(url)
    error = caught.value
    assert "secret" not in str(error) and (error.__suppress_context__ or not error.__context__)


def test_a_sigma_that_is_not_finite_reaches_sql_as_null():
    engine = sqlalchemy.create_engine("sqlite://")
    sent = []
    sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *call: sent.append(call[3]))
    model = plain()
    model.layers[0].kernel_sigma.assign([[np.nan, np.nan]])
    pretend_fit(model, SigmaLogger(engine))
    assert sent[-1][0][5:10] == (None,) * 5
