"""The training loop and its callbacks, with NumPy stand-ins for the source and the learner."""

import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from keras_noisy.acting import Episode, Experience, Source
from keras_noisy.runtime import NonFiniteUpdateError
from keras_noisy.training import Budget, Callbacks, Progress, Run, RunLock


class Steps(Source):
    """Ends an episode at every fifth step, with that step's number as its return."""

    def collect(self, steps, first_step):
        ends = [step for step in range(1, steps + 1) if (first_step + step) % 5 == 0]
        episodes = [Episode(float(first_step + step), length=5, step=step) for step in ends]
        self.received.append(Experience({}, steps, episodes, disagreement=0.0))


class Counting:
    """Owes an update for each step, and makes them four at a time. Update `n` has the loss `n`."""

    log_keys = ("loss",)

    def __init__(self, progress, fails_at=None):
        self.progress = progress
        self.fails_at = fails_at
        self.owed = 0
        self.calls = []

    def steps_until_due(self):
        return 4 - self.owed

    def observe(self, experience):
        self.owed += experience.steps

    def learn(self, actor):
        if self.owed == 4:
            yield from self.flush()

    def flush(self):
        numbers = self.progress.updates + 1 + np.arange(self.owed)
        if self.fails_at in numbers:
            raise NonFiniteUpdateError("the loss is NaN")
        self.progress.updates += self.owed
        self.owed = 0
        yield {"loss": numbers}

    def start(self, actor):
        return iter(())

    def exploration_logs(self):
        return {}

    def __getattr__(self, name):
        return lambda: self.calls.append(name)


def train(steps, per_epoch, callbacks=(), progress=None, fails_at=None):
    progress = progress or Progress()
    learner = Counting(progress, fails_at)
    hooks = Callbacks(
        callbacks, progress, weights_changed=lambda: None, swap_averages=lambda averaged: None
    )
    for callback in hooks.all:
        callback.set_model(SimpleNamespace())
    with RunLock().open("fit") as lock:
        run = Run(
            lock=lock,
            get_learner=lambda: learner,
            budget=Budget(progress, length=steps, per_epoch=per_epoch),
            progress=progress,
            callbacks=hooks,
        )
        return run.complete(Steps).history, learner


def test_an_epoch_logs_the_means_of_its_own_steps():
    logs, learner = train(steps=13, per_epoch=10)
    assert logs["step"] == [10, 13]
    assert logs["episodes"] == [2, 2]
    assert logs["loss"] == [5.5, 12.0]
    assert logs["episode_return"][0] == 7.5
    assert math.isnan(logs["episode_return"][1])
    endings = [call for call in learner.calls if call not in ("wait", "join")]
    assert endings == [
        *("begin_epoch", "end_epoch"),
        *("begin_epoch", "end_episodes", "end_epoch"),
        *("discard_waiting", "close", "assign_averages"),
    ]


def test_a_second_run_goes_on_counting():
    progress = Progress()
    train(steps=7, per_epoch=10, progress=progress)
    logs, _ = train(steps=8, per_epoch=4, progress=progress)
    assert logs["step"] == [11, 15]
    assert logs["episode_return"] == [10.0, 15.0]
    assert (progress.epochs, progress.updates, progress.fit_end) == (3, 15, None)


def test_callbacks_see_each_episode_and_each_burst():
    seen = []
    callback = keras.callbacks.LambdaCallback(
        on_episode_end=lambda number, logs: seen.append(("episode", number, logs["step"])),
        on_train_batch_end=lambda batch, logs: seen.append(("batch", batch, logs["loss"])),
    )
    train(steps=8, per_epoch=8, callbacks=[callback])
    assert seen == [("batch", 0, 2.5), ("episode", 0, 5), ("batch", 1, 6.5)]


def test_a_callback_stops_the_run_within_an_epoch():
    progress = Progress()

    def stop(number, logs):
        progress.stopping = True

    callback = keras.callbacks.LambdaCallback(on_episode_end=stop)
    logs, _ = train(steps=100, per_epoch=50, callbacks=[callback], progress=progress)
    assert logs["step"] == [8]


def test_a_bad_update_ends_the_run_and_names_its_step():
    progress = Progress()
    with pytest.raises(FloatingPointError, match="stopped at step 8: the loss is NaN"):
        train(steps=20, per_epoch=20, progress=progress, fails_at=6)
    assert (progress.updates, progress.fit_end) == (4, None)


def test_terminate_on_nan_turns_that_error_into_a_warning():
    with pytest.warns(RuntimeWarning, match="stopped at step 8"):
        logs, learner = train(20, 4, [keras.callbacks.TerminateOnNaN()], fails_at=6)
    assert logs["step"] == [4]
    assert "close" in learner.calls


def test_a_result_may_not_take_the_name_of_a_log(monkeypatch):
    monkeypatch.setattr(Counting, "log_keys", ("loss", "episode_return"))
    with pytest.raises(ValueError, match=r"returns \['episode_return'\], which the agent logs"):
        train(steps=4, per_epoch=4)
