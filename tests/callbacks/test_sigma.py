import csv
import re
import sqlite3
import types

import keras
import numpy as np
import pytest
import sqlalchemy
import tensorflow as tf
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import DQN
from keras_noisy.callbacks import NoisyTensorBoard, SigmaLogger, write_graph
from tests.helpers import Counter, assert_same, events, network, quick

COLUMNS = [
    "step",
    "timestamp",
    "network",
    "layer",
    "variable",
    "mean_abs",
    "mean",
    "std",
    "min",
    "max",
    "run",
    "run_id",
    "fit_id",
    "unit",
]
X, Y = np.ones((6, 1)), np.ones((6, 2))


def plain(name="only"):
    model = keras.Sequential([kn.layers.NoisyDense(2, name=name)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An agent with a nested network, after two logged calls of `fit`."""
    folder = tmp_path_factory.mktemp("logs")
    inner = keras.Sequential(network(8).layers, name="inner")
    model = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(8, name="hidden"), inner])
    agent = DQN(model, learning_starts=4, updates_per_step=0.2, batch_size=4, seed=0)
    agent.compile(run_eagerly=True)
    for _ in range(2):
        watchers = [NoisyTensorBoard(folder, write_graph=False, histogram_freq=2), SigmaLogger()]
        history = agent.fit(
            Counter(),
            20,
            steps_per_epoch=10,
            validation_env=Counter(),
            callbacks=watchers,
            verbose=0,
        ).history
    return types.SimpleNamespace(agent=agent, history=history, folder=folder)


def test_an_agent_gets_one_rising_curve_for_each_layer(trained):
    logged = events(trained.folder)
    paths = ["hidden", "inner/hidden", "inner/head/value", "inner/head/advantage"]
    tags = {f"sigma/{name}/{path}" for name in ("online", "target") for path in paths}
    assert {tag for tag in logged.Tags()["scalars"] if tag.startswith("sigma/")} == tags
    # At step 0 the target is an exact copy, so it has no point there.
    for tag in ["sigma/target/hidden", "train/loss", "validation/episode_return"]:
        assert [event.step for event in logged.Scalars(tag)] == [10, 20, 30, 40]
    for path in paths:
        assert [event.step for event in logged.Scalars(f"sigma/online/{path}")] == [
            0,
            10,
            20,
            30,
            40,
        ]
    kernel, _, sigma, bias_sigma = trained.agent.network.layers[0].get_weights()
    expected = {
        "sigma/online/hidden": np.abs(sigma).mean(),
        "sigma/target/hidden": 0.5,
        "sigma_stats/online/hidden/bias/std": bias_sigma.std(),
        "signal_to_noise/online/hidden": np.abs(kernel).mean() / np.abs(sigma).mean(),
    }
    assert_allclose(
        [logged.Scalars(tag)[-1].value for tag in expected], list(expected.values()), 1e-4
    )
    assert_allclose(trained.history["sigma/online/hidden"][-1], np.abs(sigma).mean(), 1e-6)
    assert "sigma_histogram/online/hidden/kernel" in logged.Tags()["histograms"]
    assert "custom_scalars__config__" in logged.Tags()["tensors"]


def test_a_plain_model_counts_optimizer_steps_and_a_new_run_gets_a_new_folder(tmp_path):
    for _ in range(2):
        callback = NoisyTensorBoard(tmp_path, update_freq=2)
        plain().fit(X, Y, batch_size=2, epochs=2, callbacks=[callback], verbose=0)
    for folder in (tmp_path, tmp_path / "run_2"):
        logged = events(folder)
        assert [event.step for event in logged.Scalars("sigma/online/only")] == [2, 3, 4, 6]
        assert any("/only" in node.name for node in logged.Graph().node)


def test_logging_makes_no_graph_and_no_trace(tmp_path, monkeypatch):
    model, watchers = plain(), [NoisyTensorBoard(tmp_path, histogram_freq=1), SigmaLogger()]
    model.fit(X, Y, callbacks=watchers, verbose=0)
    watchers[0].on_train_begin()
    watchers[0].on_epoch_begin(0)
    monkeypatch.setattr(tf.Graph, "__init__", lambda *_: pytest.fail("A graph was made."))
    nodes = tf.compat.v1.get_default_graph().version
    for epoch in range(10):
        model.optimizer.iterations.assign_add(1)
        for watcher in watchers:
            watcher.on_epoch_end(epoch, {})
    watchers[0].on_train_end()
    assert tf.compat.v1.get_default_graph().version == nodes
    assert len(events(tmp_path).Scalars("sigma/online/only")) == 11


def test_the_graph_of_a_trained_agent_has_the_layers_names_and_runs_no_update(trained, tmp_path):
    check_graph(trained.agent, tmp_path)


def test_xla_does_not_hide_the_layers_names(tmp_path):
    agent = quick(DQN, network(1), jit=True)
    agent.build_for(Counter())
    check_graph(agent, tmp_path)


def check_graph(agent, tmp_path):
    before = agent.get_state()
    write_graph(agent, tmp_path)
    assert_same(agent.get_state(), before)
    nodes = events(tmp_path).Graph().node
    names = [node.name for node in nodes]
    for scope in ("policy/", "update/online/", "update/target/"):
        for layer in ("/hidden", "/head", "/advantage"):
            assert any(name.startswith(scope) and layer in name for name in names)
    for scope in ("update/online/", "update/target/"):
        assert any(re.fullmatch(rf"{scope}.*/hidden(_\d+)?/kernel_sigma", x) for x in names)
    inputs = {x.lstrip("^").split(":")[0] for node in nodes for x in node.input}
    boxes = {name.split("/")[1] for name in names if name.startswith("update/")}
    assert {"noise", "loss", "gradients", "optimizer"} <= boxes and len(boxes) < 12
    assert set(names) >= {*inputs, "weights/target/network/hidden/bias_sigma"}
    assert len(set(names)) == len(names)


def test_csv_rows_append_and_a_name_stays_text(tmp_path):
    model, path = plain("-A1-B1"), tmp_path / "new/sigma.csv"
    for _ in range(2):
        model.fit(X, Y, callbacks=[SigmaLogger(path)], verbose=0)
    with open(path) as file:
        header, *rows = csv.reader(file)
    assert header == COLUMNS
    layer = "'-A1-B1"
    assert [[row[0], *row[2:5]] for row in rows] == [
        [step, "online", layer, variable] for step in "12" for variable in ("kernel", "bias")
    ]
    assert_allclose(float(rows[-1][COLUMNS.index("max")]), model.get_weights()[3].max())
    path.write_text("a;b\n")
    with pytest.raises(ValueError, match="Cannot append"):
        model.fit(X, Y, callbacks=[SigmaLogger(path)], verbose=0)


def test_sql_rows_append_and_a_name_stays_text(tmp_path):
    name, url = "x'); DROP TABLE sigma; --", f"sqlite:///{tmp_path}/sigma.db"
    model = plain()
    model.fit(X, Y, verbose=0)
    model.layers[0].name = name  # TensorFlow traces no such name, but other backends do.
    for destination in (url, sqlalchemy.create_engine(url)):
        model.fit(X, Y, callbacks=[SigmaLogger(destination)], verbose=0)
    cursor = sqlite3.connect(tmp_path / "sigma.db").execute(
        "SELECT * FROM sigma WHERE variable = 'bias'"
    )
    assert [column[0] for column in cursor.description] == COLUMNS
    rows = cursor.fetchall()
    assert [(row[0], row[3]) for row in rows] == [(1, name), (2, name), (3, name)]
    assert_allclose(rows[-1][COLUMNS.index("max")], model.get_weights()[3].max())
    with pytest.raises(ValueError, match="sqlite:///"):
        SigmaLogger("sigma.db")
