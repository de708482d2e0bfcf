"""Copies an agent into a worker, and keeps that copy up to date."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.agents import Agent
from keras_noisy.agents._actor import Actor
from keras_noisy.agents._imitation._dataset import Examples
from keras_noisy.agents._learner import Learner
from keras_noisy.agents._memory import Memory
from keras_noisy.agents._policy import Policy
from keras_noisy.exploration import LayerNoise
from keras_noisy.layers._copy import attributes
from keras_noisy.replay import Uniform
from keras_noisy.runtime._compiling import on_arrays, trace
from keras_noisy.runtime._packing import Packing
from keras_noisy.runtime._snapshot import Snapshot

#: What stays in the caller. A worker has `None` in its place.
_LEFT_BEHIND = (Actor, Examples, Learner, Memory, Uniform, keras.callbacks.Callback)
#: Attributes that hold traces, which a worker makes again, and what they are before that.
_TRACES: dict[type, dict[str, Any]] = {
    Policy: {"_functions": {}},
    Snapshot: {"_reader": None, "_values": None},
}
_BY_ATTRIBUTES = (keras.Operation, keras.Optimizer, keras.Metric, keras.Loss, Policy, Snapshot)


def pack(agent: Agent) -> bytes:
    """Pickles a built agent as it stands, for `pickle.loads`, without its replay or its traces.

    Keras pickles a model by saving it, which needs a config and a registered name for every
    class. Here it goes attribute by attribute, so subclasses and lambdas need neither.
    """
    cloudpickle = checks.import_extra("ray.cloudpickle", "ray")

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
        def reducer_override(self, value: Any) -> Any:
            return _reduce(value) or super().reducer_override(value)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(agent)
    except Exception as error:
        raise TypeError(
            "The agent cannot be pickled for the workers. Keep files, locks and the like out of "
            f"the attributes of the agent, its layers and its strategies: {error}"
        ) from error
    return stream.getvalue()


def _reduce(value: Any) -> Any:
    if isinstance(value, _LEFT_BEHIND):
        return _nothing, ()
    if isinstance(value, tf.distribute.Strategy):
        return _default_strategy, ()
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return _traced, (value.python_function,)
    if isinstance(value, _BY_ATTRIBUTES):
        # Unlike `copy_model`, this runs no constructor: seeds, paths and graphs stay as they are.
        state = attributes(value)
        for kind, traces in _TRACES.items():
            state |= traces if isinstance(value, kind) else {}
        return object.__new__, (type(value),), state, None, None, _set_attributes
    # Keras and TensorFlow wrap a layer's containers, to track what is added to them.
    if type(value).__module__.partition(".")[0] in ("keras", "tensorflow"):
        if isinstance(value, dict) and not hasattr(value, "default_factory"):
            return dict, (), None, None, iter(list(value.items()))
        if isinstance(value, list):
            return list, (), None, iter(list(value))
        if isinstance(value, set):
            return set, (list(value),)
        if "__getattr__" in vars(type(value)):  # It would be asked for `__setstate__` while empty.
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
    return None


def _nothing() -> None:
    return None


def _default_strategy() -> Any:
    return tf.distribute.get_strategy()


def _traced(function: Any) -> Any:
    return tf.function(function)


def _set_attributes(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


class News(NamedTuple):
    """All that training changes about how an agent acts.

    Attributes:
        weights: Every weight but the target network's, as one flat array for each dtype.
        strategies: The plain settings of each strategy, and its pickled state.
    """

    weights: list[np.ndarray]
    strategies: list[tuple[dict[str, Any], bytes]]


class Sync:
    """Reads news from the caller's agent, or writes it into a worker's, in one call each."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        left_out = {id(w) for w in getattr(agent._models.get("target"), "weights", ())}
        self._weights = {str(i): w for i, w in enumerate(agent.weights) if id(w) not in left_out}
        self._packing = Packing(
            {name: (tuple(w.shape), np.dtype(w.dtype)) for name, w in self._weights.items()}
        )
        self._reader: Any = None
        self._writer: Any = None
        self._states: dict[int, bytes] = {}

    def read(self, sharing: int) -> News:
        """Returns the news for a worker that takes one in `sharing` of the agent's steps."""
        self._reader = self._reader or on_arrays(trace(self._flatten, []))
        strategies = []
        for strategy in self._agent._strategies:
            settings = {k: v for k, v in strategy.get_config().items() if _is_plain(v)}
            if isinstance(strategy, LayerNoise) and isinstance(strategy.resample, int):
                settings["resample"] = -(-strategy.resample // sharing)
            strategies.append((settings, pickle.dumps(strategy.get_state())))
        return News(self._reader(), strategies)

    def write(self, news: News) -> None:
        self._writer = self._writer or on_arrays(trace(self._assign, self._packing.flats))
        self._writer(*news.weights)
        self._agent._weights_changed()
        for index, (settings, state) in enumerate(news.strategies):
            strategy = self._agent._strategies[index]
            own = strategy.get_config()
            for name, value in settings.items():
                if own[name] != value:
                    with contextlib.suppress(AttributeError):  # It follows from the state.
                        setattr(strategy, name, value)
            # What a strategy gathers in the worker's own hooks stays, until the caller has news.
            if self._states.get(index) != state:
                self._states[index] = state
                strategy.set_state(pickle.loads(state))

    def _flatten(self) -> list[tf.Tensor]:
        return self._packing.pack({name: w.value for name, w in self._weights.items()})

    def _assign(self, *flats: tf.Tensor) -> Sequence[tf.Tensor]:
        for name, value in self._packing.unpack(flats).items():
            self._weights[name].value.assign(value)
        return [tf.constant(True)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
