"""Several runs in one sigma log, resumed runs, and the logs of 0.1.0."""

import csv
import shutil
import sqlite3

import keras
import numpy as np
import pytest

import keras_noisy as kn
from keras_noisy.callbacks import SigmaLogger
from tests.helpers import ROOT, Counter, network, quick


class Log:
    def __init__(self, path):
        self.path, self.is_csv = path, path.suffix == ".csv"

    def logger(self, run=None):
        return SigmaLogger(self.path if self.is_csv else f"sqlite:///{self.path}", run)

    def table(self):
        if self.is_csv:
            with self.path.open(newline="", encoding="utf-8") as file:
                return list(csv.reader(file))
        cursor = sqlite3.connect(self.path).execute("SELECT * FROM sigma")
        return [[column[0] for column in cursor.description], *map(list, cursor)]

    def steps(self, run=None, layer="only"):
        wanted = ["online", layer, "kernel"]
        rows = [row for row in self.table()[1:] if row[2:5] == wanted]
        return [int(row[0]) for row in rows if ([*row, None][10] or None) == run]


@pytest.fixture(params=["sigma.csv", "sigma.db"])
def log(request, tmp_path):
    return Log(tmp_path / request.param)


def plain(sigma0=0.5):
    layer = kn.layers.NoisyDense(2, sigma0=sigma0, name="only")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def fit(model, *callbacks, **arguments):
    model.fit(np.ones((2, 1)), np.ones((2, 2)), callbacks=list(callbacks), verbose=0, **arguments)


def stop_at(epoch):
    def stop(now, logs):
        if now == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=stop)


def test_four_runs_that_take_turns_are_told_apart(log):
    models = [plain(sigma0) for sigma0 in (0.25, 0.5, 0.75, 1)]
    for _ in range(2):
        for run, model in enumerate(models):
            fit(model, log.logger(run))
    assert [log.steps(run) for run in "0123"] == [[0, 1, 2]] * 4
    if log.is_csv:
        lines = kn.plots.sigma(log.path).axes[0].lines
        starts = {line.get_label(): line.get_ydata()[0] for line in lines}
        assert starts == {"0 (1 run)": 0.25, "1 (1 run)": 0.5, "2 (1 run)": 0.75, "3 (1 run)": 1}


def test_an_agents_second_fit_logs_no_step_twice(log):
    agent = quick(kn.agents.DQN, network(1))
    for _ in range(2):
        agent.fit(Counter(), 5, callbacks=[log.logger("a")], verbose=0)
    assert log.steps("a", "hidden") == [0, 5, 10]


def test_a_resumed_agent_is_not_misled_by_another_runs_rows(log, tmp_path):
    def script(*more):
        watchers = [log.logger("a"), keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))]
        agent = quick(kn.agents.DQN, network(1), learning_starts=99)
        agent.fit(Counter(), 4, steps_per_epoch=1, callbacks=[*watchers, *more], verbose=0)

    with pytest.raises(KeyboardInterrupt):
        script(stop_at(1))
    fit(plain(), log.logger("b"), epochs=9)
    script()
    assert log.steps("a", "hidden") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("run", "backup_first"), [(None, False), ("a", True)])
def test_a_resumed_plain_model_logs_no_step_twice(log, tmp_path, run, backup_first):
    def script(*more):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        watchers = [log.logger(run), *more]
        fit(plain(), *([backup, *watchers] if backup_first else [*watchers, backup]), epochs=4)

    with pytest.raises(KeyboardInterrupt):
        script(stop_at(2))
    script()
    assert log.steps(run) == [0, 1, 2, 3, 4]


def test_an_unnamed_run_loses_no_row_to_one_that_got_further(log):
    model = plain()
    fit(model, log.logger())
    fit(plain(0.25), log.logger(), epochs=3)
    fit(model, log.logger(), initial_epoch=1, epochs=2)
    assert log.steps() == [0, 1, 0, 1, 2, 3, 2]


def test_a_start_that_got_no_further_is_logged_again_only_if_it_differs(log):
    for sigma0 in (0.5, 0.5, 0.25):
        with pytest.raises(KeyboardInterrupt):
            fit(plain(sigma0), stop_at(0), log.logger())
    assert [float(row[5]) for row in log.table() if row[4] == "kernel"] == [0.5, 0.25]


def test_a_runs_name_stays_text(log):
    names = ["=1+1", "'); DROP TABLE sigma; --", 'a,"b"\r\nσ', "a;=1", "$x^$"]
    model = plain()
    for name in names:
        for _ in range(2):
            fit(model, log.logger(name))
    cells = ["'" + names[0], "'" + names[1], *names[2:]] if log.is_csv else names
    assert [log.steps(x) for x in cells] == [[i, i + 1, i + 2] for i in range(0, 10, 2)]
    if log.is_csv:
        assert b',"a;=1"\r\n' in log.path.read_bytes()
        figure = kn.plots.sigma(log.path)
        assert figure.axes[0].lines[0].get_label() == "=1+1 (1 run)"
        figure.draw_without_rendering()


def test_an_old_log_gets_its_column_from_the_first_named_run(log):
    shutil.copy(ROOT / "tests/fixtures/v1" / log.path.name, log.path)
    log.path.chmod(0o640)
    old, model = log.table(), plain()
    fit(model, log.logger())
    before = log.table()
    assert before[: len(old)] == old and {len(row) for row in before} == {10}
    fit(plain(), log.logger("new"))
    fit(model, log.logger())
    header, *rows = log.table()
    assert header == [*old[0], "run"] and log.path.stat().st_mode & 0o777 == 0o640
    assert rows[: len(before) - 1] == [[*row, "" if log.is_csv else None] for row in before[1:]]
    assert (log.steps(), log.steps("new")) == ([0, 1, 2], [0, 1])
    if log.is_csv:
        assert kn.plots.sigma(log.path).axes[0].lines[0].get_xdata().tolist() == [30, 60]


@pytest.mark.parametrize("arguments", [("a.csv", ""), ("a.csv", ["a"]), (None, "a")])
def test_a_bad_run_is_refused(arguments):
    with pytest.raises(ValueError, match="`run`"):
        SigmaLogger(*arguments)
