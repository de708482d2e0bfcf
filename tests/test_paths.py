"""A path means the same wherever one is taken."""

import uuid
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import keras_noisy as kn
from keras_noisy.agents import DQN
from tests.agents.corridor import Corridor, student, to_goal
from tests.callbacks.stand_ins import small_dqn
from tests.helpers import Counter, assert_same, events, linear, quick


@pytest.fixture(params=["ram", "home"])
def root(request, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield f"ram://{uuid.uuid4().hex}/run" if request.param == "ram" else "~/run"
    assert not list((tmp_path / "here").iterdir())


def expanded(path):
    return str(Path(path).expanduser()) if path.startswith("~") else path


def test_an_agent_saves_loads_and_exports_there(root):
    agent = quick(DQN, linear([0, 1]), optimizer="sgd")
    agent.fit(Counter(), 5, verbose=0)
    for name in ("a.keras", "a.weights.h5"):
        for _ in range(2):
            (agent.save if name == "a.keras" else agent.save_weights)(f"{root}/{name}")
        other = quick(DQN, linear([0, 0]), optimizer="sgd")
        other.load_weights(f"{root}/{name}")
        assert_same(other.get_state(), agent.get_state())
    assert keras.saving.load_model(expanded(f"{root}/a.keras")).env_steps == 5
    assert len(tf.io.gfile.listdir(expanded(root))) == 2
    with pytest.raises(FileExistsError):
        agent.save(f"{root}/a.keras", overwrite=False)
    with pytest.raises(FileNotFoundError):
        agent.load_weights(f"{root}/b.keras")
    agent.export(f"{root}/policy")
    policy = tf.saved_model.load(expanded(f"{root}/policy"))
    assert policy.serve(np.zeros((1, 1), "float32")) == 1


def test_a_data_set_is_saved_there(root):
    first, second = (student(linear([0, 0, 0], inputs=2), batches_per_epoch=1) for _ in range(2))
    sizes = first.fit(kn.Problem(Corridor(), to_goal), epochs=1, verbose=0).history["dataset_size"]
    first.save_dataset(f"{root}/data.h5")
    assert (
        second.fit(dataset=f"{root}/data.h5", epochs=1, verbose=0).history["dataset_size"] == sizes
    )


def test_a_run_logs_and_resumes_there(root):
    def script(env):
        watchers = [
            kn.callbacks.NoisyTensorBoard(f"{root}/logs", write_graph=False),
            kn.callbacks.SigmaLogger(f"{root}/sigma.csv"),
            callbacks.ModelCheckpoint(f"{root}/a.keras"),
            callbacks.BackupAndRestore(expanded(f"{root}/backup")),
        ]
        agent = small_dqn()
        agent.fit(env, 30, steps_per_epoch=10, callbacks=watchers, verbose=0)

    with pytest.raises(ZeroDivisionError):
        script(Counter(reward=lambda step: 1 / (25 - step)))
    script(env := Counter())
    assert env.total == 10 and keras.saving.load_model(expanded(f"{root}/a.keras")).env_steps == 30
    local = Path.home() / "copied"
    local.mkdir()
    for name in tf.io.gfile.listdir(expanded(f"{root}/logs")):
        tf.io.gfile.copy(expanded(f"{root}/logs/{Path(name).name}"), str(local / Path(name).name))
    assert [event.step for event in events(local).Scalars("train/step")] == [10, 20, 30]
    assert kn.plots.sigma(f"{root}/sigma.csv").axes[0].lines[0].get_xdata().tolist() == [
        0,
        10,
        20,
        30,
    ]


def test_a_path_that_cannot_be_served_is_refused(root):
    agent = quick(DQN, linear([0, 0]))
    for watcher, message in (
        (callbacks.BackupAndRestore("~/backup"), "cannot expand"),
        (callbacks.ModelCheckpoint("nowhere://a/b.keras"), "no file system for 'nowhere://'"),
        (callbacks.CSVLogger(Path("ram://a/b.csv")), "lost a slash"),
    ):
        with pytest.raises(ValueError, match=message):
            agent.fit(Counter(), 5, callbacks=[watcher])
    assert agent.env_steps == 0
