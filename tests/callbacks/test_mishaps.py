"""What happens to the logs when a user's own loop does the unexpected."""

import shutil

import keras
import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import Counter, quick


def noisy_model():
    return keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2, name="q")])


def curves(path):
    """Returns the steps of each curve of a sigma log."""
    rows = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    return sorted(sorted(set(rows["step"][rows["run_id"] == x])) for x in set(rows["run_id"]))


def test_a_step_that_falls_joins_no_earlier_curve(tmp_path):
    model = noisy_model()
    logger = kn.callbacks.SigmaLogger(tmp_path / "sigma.csv")
    for step in (0, 10, 20, 0, 100, 50, 60):
        model.layers[0].kernel_sigma.assign_add(np.ones((1, 2)))
        logger.write(model, step)
    assert curves(tmp_path / "sigma.csv") == [[0, 10, 20], [0, 100], [50, 60]]


def test_a_loops_own_steps_may_lie_below_the_optimizers_count(tmp_path):
    model = noisy_model()
    model.compile("sgd", "mse")
    model.optimizer.iterations.assign(32)
    logger = kn.callbacks.SigmaLogger(tmp_path / "sigma.csv")
    callbacks = keras.callbacks.CallbackList([logger], model=model)
    for epoch in range(3):
        callbacks.on_epoch_begin(epoch)
        callbacks.on_epoch_end(epoch, {"step": 10 * epoch + 10})
    assert [10, 20, 30] in curves(tmp_path / "sigma.csv")


def test_a_folder_that_is_deleted_gets_the_later_values(tmp_path):
    model = noisy_model()
    board = kn.callbacks.NoisyTensorBoard(tmp_path / "logs", write_graph=False)
    board.write(model, 0)
    shutil.rmtree(tmp_path / "logs")
    board.write(model, 1, logs={"later_loss": 1.0})
    [file] = (tmp_path / "logs").rglob("events.*")
    assert b"later_loss" in file.read_bytes()


def test_a_model_that_runs_only_eagerly_gets_its_values_and_no_graph(tmp_path):
    class Eager(kn.layers.NoisyDense):
        def call(self, x, training=None):
            return super().call(np.abs(x.numpy()), training)

    model = keras.Sequential([Eager(2)])
    model(keras.ops.ones((1, 1)))
    with pytest.warns(UserWarning, match="writes no graph"):
        kn.callbacks.NoisyTensorBoard(tmp_path).write(model, 0, logs={"own_loss": 1.0})
    assert any(b"own_loss" in file.read_bytes() for file in tmp_path.rglob("events.*"))


def test_an_overview_takes_a_history_with_sigma_beside_a_file(tmp_path):
    loggers = [kn.callbacks.SigmaLogger(tmp_path / "sigma.csv"), kn.callbacks.SigmaLogger()]
    agent = quick(hidden_units=4, learning_starts=99)
    history = agent.fit(Counter(), 9, callbacks=loggers, verbose=0)
    figure = kn.plots.sigma(history, tmp_path / "sigma.csv", overview=True)
    assert figure.axes[-1].lines[0].get_xdata()[0] == 0
