"""Pickles what a worker needs, including Keras objects of classes that nobody has registered."""

import functools
import io
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from keras_noisy.layers import attributes

#: What `__reduce__` returns: a function, its arguments, and what then fills the new object.
_Reduction = tuple[Any, ...]

# A model keeps the callback of its last `fit`. A worker runs none, and gets `None` in its place.
_STAY_IN_THE_CALLER = (keras.callbacks.Callback, weakref.ref)
_KERAS_OBJECTS = (keras.Operation, keras.Optimizer, keras.Metric, keras.Loss)


@functools.singledispatch
def attributes_for_worker(value: object) -> dict[str, Any]:
    """Returns the attributes that a worker's copy of a Keras object gets."""
    return attributes(value)


def pack(value: object, cloudpickle: ModuleType) -> bytes:
    """Returns bytes for `pickle.loads`.

    Keras pickles a model by saving it, which needs a config and a registered name for every
    class. This function pickles the attributes instead, so subclasses and lambdas need neither.
    """

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
        def reducer_override(self, value: object) -> _Reduction:
            return _reduce(value) or super().reducer_override(value)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except Exception as error:
        raise TypeError(
            "What the workers need cannot be pickled. Keep files, locks and the like out of the "
            "attributes of the agent, its layers and its strategies. Make them, and environments "
            f"that hold them, inside a function that you pass as `env`: {error}"
        ) from error
    return stream.getvalue()


def _reduce(value: object) -> _Reduction | None:
    """Returns `None` for a value that cloudpickle handles well."""
    if isinstance(value, _STAY_IN_THE_CALLER):
        return _nothing, ()
    if isinstance(value, tf.distribute.Strategy):
        return _default_strategy, ()
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return _tf_function, (value.python_function,)
    if isinstance(value, _KERAS_OBJECTS):
        # Unlike `copy_model`, this runs no constructor: seeds, paths and graphs stay as they are.
        return _from_attributes(type(value), attributes_for_worker(value))
    if type(value).__module__.partition(".")[0] in ("keras", "tensorflow"):
        return _reduce_wrapper(value)
    return None


def _reduce_wrapper(value: object) -> _Reduction | None:
    """Keras and TensorFlow wrap a layer's containers, to track what is added to them."""
    if isinstance(value, dict) and not hasattr(value, "default_factory"):
        return dict, (), None, None, iter(list(value.items()))
    if isinstance(value, list):
        return list, (), None, iter(list(value))
    if isinstance(value, set):
        return set, (list(value),)
    # Unpickling would look up `__setstate__` through `__getattr__` on a still empty object.
    if "__getattr__" in vars(type(value)):
        return _from_attributes(type(value), vars(value))
    return None


def _from_attributes(cls: type, state: dict[str, Any]) -> _Reduction:
    return object.__new__, (cls,), state, None, None, _set_attributes


# A worker calls these as it unpickles.


def _nothing() -> None:
    return None


def _default_strategy() -> tf.distribute.Strategy:
    return tf.distribute.get_strategy()


def _tf_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function)


def _set_attributes(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)
