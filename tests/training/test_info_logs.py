"""`success_rate`, and the logs of `info_keys`."""

import csv

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import keras_noisy as kn
from tests.helpers import Counter, linear

pytestmark = pytest.mark.filterwarnings("ignore:This run made no update")


class Reporting(Counter):
    """Episode `n` costs `10 * n + 2` by the second of its 3 steps, and succeeds for even `n`."""

    def __init__(self):
        super().__init__()
        self.number = 0

    def reset(self, **options):
        self.number += bool(self.total)
        self.total = 0
        return super().reset(**options)

    def info(self):
        if self.count < 3:
            return {"cost": 10 * self.number + self.count, "name": "text"}
        return {"is_success": True} if self.number % 2 == 0 else {}


def collector():
    agent = kn.agents.DQN(linear([0, 0]), learning_starts=999, seed=0)
    agent.compile(run_eagerly=True)
    return agent


def test_a_success_rate_that_begins_late_stays_in_line_with_the_steps(tmp_path):
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = collector().fit(Reporting(), 8, steps_per_epoch=2, callbacks=[logger], verbose=0)
    expected = [np.nan, 1, 0, np.nan]
    assert_array_equal(history.history["success_rate"], expected)
    with open(tmp_path / "log.csv") as file:
        rows = list(csv.DictReader(file))
    assert_array_equal([float(row["success_rate"]) for row in rows], expected)
    assert [row["step"] for row in rows] == ["2", "4", "6", "8"]


def test_no_signal_gives_no_success_rate():
    class Wordy(Counter):
        def info(self):
            return {"is_success": "maybe"}

    assert "success_rate" not in collector().fit(Wordy(), 4, verbose=0).history
