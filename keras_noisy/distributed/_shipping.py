"""Copies an agent and its environment into a worker."""

import io
import weakref
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from keras_noisy.acting import Actor
from keras_noisy.feeds import Feed
from keras_noisy.layers import attributes
from keras_noisy.learning import Learner
from keras_noisy.replay import Replay

#: Types that are not sent to workers. A worker gets `None` in their place.
_LEFT_BEHIND = (Actor, Feed, Learner, Replay, weakref.ref, keras.callbacks.Callback)
_BY_ATTRIBUTES = (keras.Operation, keras.Optimizer, keras.Metric, keras.Loss)


def pack(parts: object, cloudpickle: ModuleType) -> bytes:
    """Pickles a built agent or its parts, for `pickle.loads`, without any replay or trace.

    Keras pickles a model by saving it, which needs a config and a registered name for every
    class. This function pickles the attributes instead, so subclasses and lambdas need neither.
    """

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
        def reducer_override(self, value: Any) -> Any:
            return _reduce(value) or super().reducer_override(value)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(parts)
    except Exception as error:
        raise TypeError(
            "What the workers need cannot be pickled. Keep files, locks and the like out of the "
            "attributes of the agent, its layers and its strategies. Make them, and environments "
            f"that hold them, inside a function that you pass as `env`: {error}"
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
        return object.__new__, (type(value),), state, None, None, _set_attributes
    # Keras and TensorFlow wrap a layer's containers, to track what is added to them.
    if type(value).__module__.partition(".")[0] in ("keras", "tensorflow"):
        if isinstance(value, dict) and not hasattr(value, "default_factory"):
            return dict, (), None, None, iter(list(value.items()))
        if isinstance(value, list):
            return list, (), None, iter(list(value))
        if isinstance(value, set):
            return set, (list(value),)
        # Unpickling would look up `__setstate__` through `__getattr__` on a still empty object.
        if "__getattr__" in vars(type(value)):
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
