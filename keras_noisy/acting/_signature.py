"""The inputs of an exported file, as the user's `input_signature` may have changed them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_noisy.acting._naming import plain_name
from keras_noisy.acting._policy import Policy
from keras_noisy.acting._policy_model import Runtime, describe_inputs, nest_inputs, policy_model

#: What a user may pass for one input.
Wish: TypeAlias = tf.TensorSpec | keras.InputSpec | keras.KerasTensor


class Signature:
    """Matches an `input_signature`, or none, to a policy's inputs.

    Attributes:
        model: The policy as a Keras model, which checks each input in the dtype that it comes in.
        specs: A named spec for each input, in the order of `describe_inputs`.
        arguments: The same specs, as the `input_signature` that Keras takes.
        names: The names of the inputs as the model takes them, where a dict's keys are sorted.
        output_names: Those of the outputs, in a format that names them.
    """

    def __init__(self, policy: Policy, given: object, runtime: Runtime) -> None:
        inputs = describe_inputs(policy)
        self._structure = [nest_inputs(policy, range(len(inputs)))]
        self._order = keras.tree.flatten(self._structure)
        wishes: list[Wish | None] = [None] * len(inputs)
        dtypes = None
        if given is not None:
            flat = keras.tree.flatten(given)
            if len(flat) != len(inputs):
                raise ValueError(
                    "`input_signature` must be a list of one element, with a spec for each of "
                    f"the inputs {[inputs[index].name for index in self._order]}, nested as "
                    f"`policy_model().input` is. Received: {given}"
                )
            wishes = self._unsorted(flat)
            dtypes = [keras.backend.standardize_dtype(wish.dtype) for wish in wishes]
        self.model = policy_model(policy, dtypes, runtime)
        self.output_names = list(runtime.output_names[: len(self.model.outputs)])
        tensors = self._unsorted(keras.tree.flatten(self.model.input))
        self.specs = [_spec(tensor, wish) for tensor, wish in zip(tensors, wishes, strict=True)]
        self.arguments = self.arrange(self.specs)
        self.names = [self.specs[index].name for index in self._order]
        clashes = sorted(set(self.names) & set(runtime.output_names))
        if clashes:
            raise ValueError(
                f"`input_signature` names an input {clashes[0]!r}, which is the name of an output. "
                "Give that spec another name, or none."
            )

    def arrange(self, values: Sequence[Any]) -> list[Any]:
        """Nests one value for each of `specs` as the arguments of the exported function."""
        return keras.tree.map_structure(lambda index: values[index], self._structure)

    def _unsorted(self, flat: Sequence[Any]) -> list[Any]:
        by_index = dict(zip(self._order, flat, strict=True))
        return [by_index[index] for index in range(len(flat))]


def names_in_file(wanted: Iterable[str], present: Iterable[str]) -> list[str]:
    """Returns the name that a converter gave each input, which may differ in case and symbols."""
    by_plain_name = {plain_name(name): name for name in present}
    return [by_plain_name[plain_name(name)] for name in wanted]


def _spec(tensor: keras.KerasTensor, wish: Wish | None) -> tf.TensorSpec:
    if wish is None:
        return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)
    # Keras frees the batch size of a tensor that stands for a spec.
    is_spec = isinstance(wish, tf.TensorSpec | keras.InputSpec)
    shape = wish.shape if is_spec else (None, *wish.shape[1:])
    return tf.TensorSpec(shape, tensor.dtype, getattr(wish, "name", None) or tensor.name)
