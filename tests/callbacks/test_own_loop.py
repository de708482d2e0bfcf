"""The sigma callbacks in a user's own loop: through `write`, or a `CallbackList`."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_noisy as kn
from keras_noisy.callbacks import NoisyTensorBoard, SigmaLogger
from tests.helpers import events


def uncompiled(sigma=0.5):
    model = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2, name="only")])
    set_sigma(model, sigma)
    return model


def set_sigma(model, sigma):
    model.layers[0].kernel_sigma.assign([[sigma, sigma]])


def loggers(folder):
    return [NoisyTensorBoard(folder, write_graph=False), SigmaLogger(folder / "sigma.csv")]


def points(folder, tag):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


def curves(folder, network="online"):
    """Returns the curves of the CSV file, which must also be those of TensorBoard."""
    found = {}
    with open(folder / "sigma.csv") as file:
        for row in csv.DictReader(file):
            if (row["network"], row["variable"]) == (network, "kernel"):
                point = int(row["step"]), float(row["mean_abs"])
                found.setdefault(row["run_id"], []).append(point)
    runs = [folder, *sorted(folder.glob("run_*"))]
    assert [points(run, f"sigma/{network}/only") for run in runs] == list(found.values())
    return list(found.values())


def test_write_needs_no_fit_and_no_optimizer(tmp_path):
    model = uncompiled()
    target = uncompiled()
    both = loggers(tmp_path)
    for step, sigma in [(0, 0.5), (0, 9), (tf.Variable(10), 0.25), (np.int64(20), 1)]:
        set_sigma(model, sigma)
        for logger in both:
            logs = logger.write(model, step, target=target)
    assert logs == {"sigma/online/only": 1, "sigma/target/only": 0.5}
    assert curves(tmp_path) == [[(0, 0.5), (10, 0.25), (20, 1)]]
    assert curves(tmp_path, "target") == [[(0, 0.5), (10, 0.5), (20, 0.5)]]


def test_another_model_or_a_lower_step_begins_a_curve(tmp_path):
    first = uncompiled(1)
    second = uncompiled(2)
    both = loggers(tmp_path)
    for model, step in [(first, 0), (second, 0), (first, 5), (second, 7), (first, 0), (first, 9)]:
        for logger in both:
            logger.write(model, step)
    assert curves(tmp_path) == [[(0, 1), (5, 1)], [(0, 2), (7, 2)], [(0, 1), (9, 1)]]


def test_write_logs_the_effect_of_the_noise_and_the_users_numbers(tmp_path):
    model = uncompiled(2)
    x = np.linspace(-1, 1, 8)[:, None]
    own = {"episode_return": tf.constant(7.0), "note": "text", "returns": [1, [2]]}
    NoisyTensorBoard(tmp_path).write(model, 3, observations=x, logs=own)
    effect = kn.layers.noise_effect(model, x, seed=0)
    logged = events(tmp_path)
    overview = {
        tag: logged.Scalars(tag)[0].value
        for tag in logged.Tags()["scalars"]
        if tag.startswith("overview/")
    }
    assert effect["disagreement"] > 0
    assert overview == pytest.approx(
        {
            "overview/1_episode_return": 7,
            "overview/2_noise_disagreement": effect["disagreement"],
            "overview/3_action_gap": effect["action_gap"],
            "overview/3_noise_spread": effect["spread"],
            "overview/4_layer_disagreement/only": effect["layers"]["only"],
        }
    )
    assert any("/only" in node.name for node in logged.Graph().node)


def test_write_refuses_what_it_cannot_log(tmp_path):
    board = NoisyTensorBoard(tmp_path)
    with pytest.raises(ValueError, match="no weights yet"):
        board.write(keras.Sequential([kn.layers.NoisyDense(2)]), 0)
    with pytest.raises(ValueError, match="`step` must be an integer"):
        board.write(uncompiled(), 0.5)
    model = uncompiled()
    with pytest.raises(ValueError, match=r"outside `tf\.function`"):
        tf.function(lambda: board.write(model, 0), autograph=False)()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("is_compiled", "logs", "steps"),
    [
        (False, [None, None], [1, 2]),
        (True, [{}, {}], [1, 2]),  # The loop steps an optimizer of its own.
        (True, [{"step": 30}, {"step": 50}], [30, 50]),
    ],
)
def test_a_callback_list_that_is_driven_by_hand(tmp_path, is_compiled, logs, steps):
    model = uncompiled()
    if is_compiled:
        model.compile("sgd", "mse")
    hooks = keras.callbacks.CallbackList(loggers(tmp_path), model=model)
    hooks.on_train_begin()
    for epoch, sigma in enumerate([0.25, 1]):
        set_sigma(model, sigma)
        hooks.on_epoch_end(epoch, logs[epoch])
    assert curves(tmp_path) == [[(0, 0.5), (steps[0], 0.25), (steps[1], 1)]]


def test_batches_are_counted_where_nothing_else_is(tmp_path):
    board = NoisyTensorBoard(tmp_path, write_graph=False, update_freq=2)
    hooks = keras.callbacks.CallbackList([board], model=uncompiled())
    for batch in range(5):
        hooks.on_train_batch_end(batch)
    hooks.on_epoch_end(0)
    assert [step for step, _ in points(tmp_path, "sigma/online/only")] == [0, 2, 4, 5]


def test_a_callback_list_needs_its_model(tmp_path):
    with pytest.raises(ValueError, match="has no model"):
        keras.callbacks.CallbackList(loggers(tmp_path)).on_train_begin()


@pytest.mark.parametrize(
    ("layer", "shown"),
    [
        (kn.layers.NoisyDense, ["1_episode_return", "1_success_rate", "2_noise_disagreement"]),
        (keras.layers.Dense, ["1_episode_return", "1_q_value", "1_success_rate"]),
    ],
)
def test_the_overview_comes_first_and_sigma_next(tmp_path, layer, shown):
    model = keras.Sequential([keras.Input((1,)), layer(2)])
    keys = ["loss", "episode_return", "success_rate", "noise_disagreement", "q_value"]
    NoisyTensorBoard(tmp_path, write_graph=False).write(model, 0, logs=dict.fromkeys(keys, 0))
    tags = sorted(events(tmp_path).Tags()["scalars"])
    assert tags[:3] == [f"overview/{name}" for name in shown]
    assert tags[3].startswith("sigma/" if layer is kn.layers.NoisyDense else "train/")
