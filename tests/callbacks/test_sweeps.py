"""What TensorBoard gets of many runs."""

import shutil

import keras
import pytest
import tensorflow as tf
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

from keras_noisy.callbacks import NoisyTensorBoard, _graph
from tests.callbacks.stand_ins import plain, pretend_fit, small_dqn
from tests.helpers import Counter, events, network, quick


def text_of(folder, tag):
    return tf.make_ndarray(events(folder).Tensors(tag)[-1].tensor_proto).item()


def test_a_named_run_shows_its_resolved_settings(tmp_path):
    agent = quick(seed=None, optimizer=keras.optimizers.RMSprop(0.003))
    watcher = NoisyTensorBoard(tmp_path, run="rate 0.003/a", write_graph=False)
    agent.fit("CartPole-v1", 5, callbacks=[watcher], verbose=0)
    folder = tmp_path / "rate 0.003/a"
    content = events(folder).SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
    info = parse_session_start_info_plugin_data(content)
    found = {name: getattr(x, x.WhichOneof("kind")) for name, x in info.hparams.items()}
    expected = {
        "agent": "DQN",
        "env": "CartPole-v1",
        "hidden_units": "(64, 64)",
        "noisy": True,
        "dueling": True,
        "normalize_rewards": True,
        "replay": "Uniform(capacity=100000)",
        "optimizer": "RMSprop",
        "learning_rate": 0.003,
        "seed": agent.get_state()["random"]["seed"],
    }
    assert info.group_name == "rate 0.003/a" and expected.items() <= found.items()
    lines = text_of(folder, "settings").decode().splitlines()
    assert {"    hidden_units = (64, 64)", "    optimizer = 'RMSprop'"} <= set(lines)


@pytest.mark.parametrize("run", ["../up", "/root", "a//b", " "])
def test_a_runs_name_stays_in_the_folder(run):
    with pytest.raises(ValueError, match="`run` must"):
        NoisyTensorBoard("logs", run=run)


def test_runs_with_different_networks_share_one_sigma_chart(tmp_path):
    deeper = network(1)
    deeper.compile("sgd", "mse")
    for model in (deeper, plain()):
        pretend_fit(model, NoisyTensorBoard(tmp_path, write_graph=False))
    [layout] = {text_of(x, "custom_scalars__config__") for x in (tmp_path, tmp_path / "run_2")}
    charts = Layout.FromString(layout).category[0].chart
    assert {chart.title: chart.multiline.tag for chart in charts}["sigma"] == ["^sigma/"]


def test_runs_that_take_turns_each_go_on_in_their_own_folder(tmp_path):
    def fit(agent, steps):
        watcher = NoisyTensorBoard(tmp_path / "logs", write_graph=False)
        agent.fit(Counter(), steps, callbacks=[watcher], verbose=0)

    first = small_dqn()
    second = small_dqn()  # The same settings and seed.
    fit(first, 4)
    first.save(tmp_path / "first.keras")
    fit(second, 4)
    first.optimizer.learning_rate = 0.125
    fit(first, 3)
    fit(second, 1)
    fit(keras.saving.load_model(tmp_path / "first.keras"), 1)  # It branches off an earlier step.
    logged = [events(tmp_path / "logs" / x).Scalars("train/step") for x in ("", "run_2", "run_3")]
    steps = [[event.step for event in run] for run in logged]
    assert steps == [[4, 7], [4, 5], [5]]


def test_many_short_fits_trace_and_write_the_graph_once(tmp_path, monkeypatch):
    agent = small_dqn()
    traced = []
    trace = _graph._trace
    monkeypatch.setattr(_graph, "_trace", lambda model: traced.append(model) or trace(model))
    for _ in range(12):
        agent.fit(Counter(), 2, callbacks=[NoisyTensorBoard(tmp_path)], verbose=0)
    records = tf.data.TFRecordDataset(list(map(str, tmp_path.glob("events*"))))
    written = [tf.compat.v1.Event.FromString(record) for record in records.as_numpy_iterator()]
    assert sum(event.HasField("graph_def") for event in written) == 1
    assert [x.step for x in events(tmp_path).Scalars("train/step")] == list(range(2, 26, 2))
    shutil.rmtree(tmp_path)
    agent.fit(Counter(), 2, callbacks=[NoisyTensorBoard(tmp_path)], verbose=0)
    assert len(traced) == 1 and events(tmp_path).Graph().node


def test_a_folder_with_simple_values_is_known_to_hold_a_run(tmp_path):
    summary = tf.compat.v1.Summary(value=[{"tag": "train/step", "simple_value": 50}])
    with tf.io.TFRecordWriter(str(tmp_path / "events.out.tfevents.1.~1")) as writer:
        writer.write(tf.compat.v1.Event(step=50, summary=summary).SerializeToString())
    watcher = NoisyTensorBoard(tmp_path, write_graph=False)
    pretend_fit(plain(), watcher, steps_per_epoch=3)
    assert [x.step for x in events(tmp_path / "run_2").Scalars("train/loss")] == [3]
