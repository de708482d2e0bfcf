"""What a user sees while `fit`, `evaluate` or `interact` runs."""

import math
import sys

import pytest

from keras_noisy._common.progress_bar import ProgressBar

LOGS = {"episode_return": 487.5, "val_episode_return": 500.0, "loss": math.nan, "step": 30}


def last_line(capsys, verbose, total):
    bar = ProgressBar(verbose, total, "step")
    bar.advance(30)
    bar.report(LOGS)
    bar.close()
    return capsys.readouterr().out.rstrip().rpartition("\r")[2]


@pytest.mark.parametrize(
    ("verbose", "total", "start", "end"),
    [
        (1, 40, "30/40 steps |", ", episode_return=487.5 val_episode_return=500"),
        (1, None, "30 steps, ", ", episode_return=487.5 val_episode_return=500"),
        (2, 40, "30/40 steps - ", "episode_return: 487.5 - val_episode_return: 500"),
        ("auto", None, "30 steps - ", "episode_return: 487.5 - val_episode_return: 500"),
    ],
)
def test_a_log_file_gets_the_count_and_what_was_measured(
    capsys, monkeypatch, verbose, total, start, end
):
    monkeypatch.delenv("COLUMNS", raising=False)
    line = last_line(capsys, verbose, total)
    assert line.startswith(start) and line.endswith(end)


def test_verbose_0_prints_nothing(capsys):
    assert last_line(capsys, 0, 40) == ""


def test_a_narrow_terminal_leaves_out_whole_values(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    line = last_line(capsys, "auto", 40)
    assert line.endswith(", episode_return=487.5") and len(line) < 80
