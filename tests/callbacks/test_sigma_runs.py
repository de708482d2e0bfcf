"""Several runs in one sigma log, resumed runs, and the logs of 0.1.0."""

import csv
import shutil
import sqlite3

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_noisy as kn
from keras_noisy._common.csv_log import with_guard, without_guard
from keras_noisy.callbacks import SigmaLogger
from tests.callbacks.stand_ins import plain, pretend_fit, small_dqn
from tests.helpers import ROOT, Counter, events


class Log:
    def __init__(self, path):
        self.path = path
        self.is_csv = path.suffix == ".csv"

    def logger(self, run=None):
        return SigmaLogger(self.path if self.is_csv else f"sqlite:///{self.path}", run)

    def table(self):
        if self.is_csv:
            with self.path.open(newline="", encoding="utf-8") as file:
                return list(csv.reader(file))
        cursor = sqlite3.connect(self.path).execute("SELECT * FROM sigma")
        return [[column[0] for column in cursor.description], *map(list, cursor)]

    def steps(self, run=None):
        wanted = ["online", "only", "kernel"]
        rows = [row for row in self.table()[1:] if row[2:5] == wanted]
        return [int(row[0]) for row in rows if ([*row, None][10] or None) == run]


@pytest.fixture(params=["sigma.csv", "sigma.db"])
def log(request, tmp_path):
    return Log(tmp_path / request.param)


def stop_at(epoch):
    def stop(now, logs):
        if now == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=stop)


def test_four_runs_that_take_turns_are_told_apart(log):
    models = [plain(sigma0) for sigma0 in (0.25, 0.5, 0.75, 1)]
    for _ in range(2):
        for run, model in enumerate(models):
            pretend_fit(model, log.logger(run))
    assert [log.steps(run) for run in "0123"] == [[0, 1, 2]] * 4
    if log.is_csv:
        lines = kn.plots.sigma(log.path).axes[0].lines
        starts = {line.get_label(): line.get_ydata()[0] for line in lines}
        assert starts == {"0 (1 run)": 0.25, "1 (1 run)": 0.5, "2 (1 run)": 0.75, "3 (1 run)": 1}


def test_an_agents_second_fit_logs_no_step_twice(log):
    agent = small_dqn()
    for _ in range(2):
        agent.fit(Counter(), 5, callbacks=[log.logger("a")], verbose=0)
    assert log.steps("a") == [0, 5, 10]


def test_a_resumed_agent_is_not_misled_by_another_runs_rows(log, tmp_path):
    def script(*more):
        watchers = [log.logger("a"), keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))]
        agent = small_dqn()
        agent.fit(Counter(), 4, steps_per_epoch=1, callbacks=[*watchers, *more], verbose=0)

    with pytest.raises(KeyboardInterrupt):
        script(stop_at(1))
    pretend_fit(plain(), log.logger("b"), epochs=9)
    script()
    assert log.steps("a") == [0, 1, 2, 3, 4]


def test_a_resumed_plain_model_goes_on_with_its_curve(log, tmp_path):
    def script(*more):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        board = kn.callbacks.NoisyTensorBoard(tmp_path / "logs", write_graph=False)
        watchers = [log.logger(), board, backup, *more]
        plain().fit(np.ones((2, 1)), np.ones((2, 2)), epochs=4, callbacks=watchers, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        script(stop_at(2))
    script()
    assert log.steps() == [0, 1, 2, 3, 4]
    assert len({row[11] for row in log.table()[1:]}) == 1
    assert [x.step for x in events(tmp_path / "logs").Scalars("train/loss")] == [1, 2, 3, 4]


def test_an_unnamed_run_loses_no_row_to_one_that_got_further(log):
    model = plain()
    pretend_fit(model, log.logger())
    pretend_fit(plain(0.25), log.logger(), epochs=3)
    pretend_fit(model, log.logger())
    assert log.steps() == [0, 1, 0, 1, 2, 3, 2]


def test_a_runs_name_stays_text(log):
    names = ["=1+1", "'); DROP TABLE sigma; --", 'a,"b"\r\nσ', "a;=1", "$x^$"]
    model = plain()
    for name in names:
        for _ in range(2):
            pretend_fit(model, log.logger(name))
    cells = ["'" + names[0], "'" + names[1], 'a,\'"b"\r\nσ', "a;'=1", "$x^$"]
    cells = cells if log.is_csv else names
    assert [log.steps(x) for x in cells] == [[i, i + 1, i + 2] for i in range(0, 10, 2)]
    if log.is_csv:
        assert b""","a;'=1",""" in log.path.read_bytes()
        figure = kn.plots.sigma(log.path)
        assert figure.axes[0].lines[0].get_label() == "=1+1 (1 run)"
        figure.draw_without_rendering()


@pytest.mark.parametrize("separator", ",;\t| ")
def test_no_separator_makes_a_formula_of_a_name(tmp_path, separator):
    names = [f"a{separator}{start}1+1" for start in ("=", '"=', "'=", " =", "\t=", "\n=")]
    model = plain()
    path = tmp_path / "sigma.csv"
    logger = SigmaLogger(path, run=names[0])
    logger.set_model(model)
    for name in names:
        model.layers[0].name = name
        model.optimizer.iterations.assign_add(1)
        logger.on_train_begin()
        logger.on_epoch_end(0)
    with path.open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith("=")]
    labels = [line.get_label() for line in kn.plots.sigma(path).axes[0].lines]
    assert labels == [f"{name} (online)" for name in names]


@given(st.text(alphabet="a=+-@'\",;|\t\r\n "))
def test_the_guard_can_be_undone(name):
    assert without_guard(with_guard(name)) == name


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_an_old_log_keeps_its_rows_and_gains_the_columns(log, version):
    shutil.copy(ROOT / "tests/fixtures/v1" / log.path.name, log.path)
    log.path.chmod(0o640)
    if version == "0.2.0" and log.is_csv:
        header, *lines = log.path.read_text().splitlines()
        log.path.write_text("\n".join([f"{header},run", *(f"{line},old" for line in lines)]))
    elif version == "0.2.0":
        sqlite3.connect(log.path).executescript("ALTER TABLE sigma ADD run TEXT DEFAULT 'old'")
    old_header, *old = log.table()
    model = plain()
    pretend_fit(model, log.logger())
    pretend_fit(plain(), log.logger("new"))
    pretend_fit(model, log.logger())
    header, *rows = log.table()
    assert header == [*old_header[:10], "run", "run_id", "fit_id", "unit"]
    assert log.path.stat().st_mode & 0o777 == 0o640
    empty = ["" if log.is_csv else None] * (len(header) - len(old_header))
    assert rows[: len(old)] == [row + empty for row in old]
    assert (log.steps(), log.steps("new")) == ([0, 1, 2], [0, 1])
    if log.is_csv:
        assert kn.plots.sigma(log.path).axes[0].lines[0].get_xdata().tolist() == [30, 60]


@pytest.mark.parametrize("arguments", [("a.csv", ""), ("a.csv", ["a"]), (None, "a")])
def test_a_bad_run_is_refused(arguments):
    with pytest.raises(ValueError, match="`run`"):
        SigmaLogger(*arguments)
