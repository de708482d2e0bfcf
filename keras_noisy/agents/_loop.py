"""The one training loop."""

import itertools
import warnings
from typing import TYPE_CHECKING, Any, Protocol

import keras

from keras_noisy.agents._hooks import Hooks
from keras_noisy.agents._progress_bar import ProgressBar
from keras_noisy.runtime._interrupts import watching

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

Logs = dict[str, float]


class Course(Protocol):
    """The work of one `fit`, which the loop takes in pieces, with callbacks in between.

    Attributes:
        unit: What `length` and `position` count.
        length: How far this `fit` goes.
        params: What callbacks get as their `params`.
        episodes: The number and logs of each episode that callbacks have not yet seen.
    """

    unit: str
    length: int
    params: dict[str, Any]
    episodes: list[tuple[int, Logs]]

    @property
    def position(self) -> int:
        """How far the agent has come, over all its `fit` calls."""

    @property
    def epoch_over(self) -> bool: ...

    def begin_epoch(self) -> None: ...

    def advance(self) -> Logs:
        """Collects some experience, learns from it, and returns the logs of that batch."""

    def end_epoch(self) -> Logs: ...

    def close(self) -> None:
        """Cuts open episodes short, and frees what it opened. It may be called twice."""


@watching()
def run(agent: "Agent", course: Course, callbacks: Any, verbose: Any) -> keras.callbacks.History:
    """Takes `agent` through `course`, and closes it."""
    progress, logs = agent._progress, {}
    hooks, bar = Hooks(agent, callbacks), ProgressBar(verbose, course.length, course.unit)
    agent.stop_training, agent.history = False, hooks.history
    try:
        hooks.begin(course.params | {"verbose": bar.verbose}, course.position + course.length)
        end = progress.fit_end
        assert end is not None
        if course.position >= end:
            warnings.warn("The backup is of a finished `fit`. Delete it to train on.", stacklevel=4)
        while course.position < end and not agent.stop_training:
            hooks("on_epoch_begin", progress.epochs, {})
            agent._ready_learner()
            course.begin_epoch()
            for batch in itertools.count():
                hooks("on_train_batch_begin", batch, {})
                batch_logs = course.advance()
                for episode in course.episodes:
                    hooks("on_episode_end", *episode)
                course.episodes.clear()
                hooks("on_train_batch_end", batch, batch_logs)
                bar.advance(course.length - (end - course.position))
                if course.epoch_over or agent.stop_training:
                    break
            logs = course.end_epoch()
            progress.epochs += 1
            hooks("on_epoch_end", progress.epochs - 1, logs)
            bar.report(logs)
    except BaseException as error:
        guards = hooks.of_type(keras.callbacks.TerminateOnNaN)
        stops_quietly = guards and not any(getattr(g, "raise_error", False) for g in guards)
        if not (isinstance(error, FloatingPointError) and stops_quietly):
            hooks.abort()
            raise
        warnings.warn(str(error), RuntimeWarning, stacklevel=4)
        agent.stop_training = True
    finally:
        progress.fit_end = progress.fit_began = progress.fit_bests = None
        course.close()
        bar.close()
    if agent.optimizer.use_ema and agent.updates:
        agent.optimizer.finalize_variable_values(agent.trainable_variables)
    hooks.end(logs)
    return hooks.history
