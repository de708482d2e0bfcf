"""`success_rate`, and the logs of `info_keys`."""

import csv

import keras
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_array_equal

import keras_noisy as kn
from tests.distributed.in_process import InProcess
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


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_kind_of_environment_gives_an_episodes_last_values(mode):
    def make():
        if mode is None:
            return Reporting()
        return SyncVectorEnv([Reporting] * 2, autoreset_mode=mode)

    steps = 9 if mode is None else 18
    agent = collector()
    options = {"validation_env": Reporting(), "validation_episodes": 2, "info_keys": ["cost"]}
    logs = agent.fit(make(), steps, verbose=0, **options).history
    assert (logs["cost"], logs["success_rate"]) == ([12], [2 / 3])
    assert (logs["val_cost"], logs["val_success_rate"]) == ([7], [0.5])
    results = agent.evaluate(make(), 1, info_keys="cost", verbose=0)
    assert (results["cost"], results["success_rate"]) == (2, 1)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_an_interaction_takes_the_info_of_each_step(num_envs):
    env = Reporting()
    options = {}
    if num_envs:
        env = SyncVectorEnv([Reporting] * 2)
        options = {"num_envs": 2, "autoreset_mode": "NextStep"}
    spaces = Counter.observation_space, Counter.action_space
    observation, _ = env.reset()
    with collector().interact(*spaces, info_keys=["cost"], verbose=0, **options) as run:
        for _ in range(7):
            observation, reward, terminated, truncated, info = env.step(run.act(observation))
            with pytest.raises(ValueError, match=r"changed nothing: `info\['cost'\]` must"):
                run.observe(reward, observation, terminated, truncated, info={"cost": "high"})
            run.observe(reward, observation, terminated, truncated, info=info)
            if not num_envs and terminated:
                observation, _ = env.reset()
    assert (run.history.history["cost"], run.history.history["success_rate"]) == ([7], [0.5])


def test_a_wrong_key_is_named():
    agent = collector()
    for key in ("loss", "epsilon"):
        with pytest.raises(ValueError, match="own logs use such a name"):
            agent.fit(Reporting(), 3, info_keys=[key], verbose=0)
    assert agent.env_steps == 0
    with pytest.raises(ValueError, match=r"`info\['name'\]` must be one number"):
        agent.fit(Reporting(), 3, info_keys=["name"], verbose=0)
    with pytest.warns(UserWarning, match=r"No step's `info` had \['cots'\]"):
        agent.fit(Reporting(), 3, info_keys=["cots", "cost"], verbose=0)


def test_workers_report_their_info_and_their_noise():
    logs = (
        collector().fit(Reporting, 9, workers=InProcess(1), info_keys=["cost"], verbose=0).history
    )
    assert (logs["cost"], logs["success_rate"]) == ([12], [2 / 3])
    assert logs["noise_disagreement"] == [0]
