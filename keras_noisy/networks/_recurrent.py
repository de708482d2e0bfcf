"""Derives, from a recurrent network, models of one step and of any number of steps."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_noisy.layers import is_graph_model, layers_by_path
from keras_noisy.runtime import HOST

_FORM = (
    "A recurrent network must be Sequential or Functional, start with `keras.Input((None, ...))`, "
    "and have top-level, one-way, stateless RNN layers with `return_sequences=True`."
)


class Unrolled(NamedTuple):
    """Sequences flattened into rows, one sequence after another.

    Attributes:
        inputs: The network's inputs, with no time axis.
        state: For each row, the recurrent state to start from where `starts` is true.
        starts: Booleans `(sequences, time)`. Each sequence's first is true.
    """

    inputs: Any
    state: Any
    starts: Any


class Recurrent:
    """Three views of `network` that share its layers.

    Attributes:
        sequences: Maps `(batch, time, ...)` to outputs for each step, from a zero state.
        state_size: The width of all the RNN layers' states, side by side.
    """

    def __init__(self, network: keras.Model) -> None:
        _check_form(network)
        if isinstance(network, keras.Sequential):
            network = keras.Model(network.inputs[0], network.outputs[0], name=network.name)
        self.state_size = 0
        loops: dict[int, keras.layers.RNN] = {}

        def count(layer: Any, *args: Any, **kwargs: Any) -> Any:
            """A layer that is called twice has two states."""
            if isinstance(layer, keras.layers.RNN):
                self.state_size += sum(keras.tree.flatten(layer.state_size))
                if id(layer) not in loops:
                    loops[id(layer)] = _without_cudnn(layer)
                layer = loops[id(layer)]
            return layer(*args, **kwargs)

        self.sequences = _rewire(network, _inputs_like(network, None), count)
        self._step = _stepwise(network, self.state_size, lambda cell, x, own, _: cell([x, own]))
        self._unrolled = _stepwise(
            network, self.state_size, lambda cell, *inputs: _Scan(cell)(*inputs), has_starts=True
        )
        with tf.device(HOST):  # A GPU may round its products to a tenth of a percent.
            self._check_agreement()

    def step(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """Takes inputs with no time axis, and returns the outputs and the next state."""
        timed = [ops.expand_dims(part, 1) for part in keras.tree.flatten(inputs)]
        outputs, state = self._step([*timed, ops.cast(state, "float32")], training=False)
        return keras.tree.map_structure(lambda part: ops.squeeze(part, 1), outputs), state

    def unroll(self, rows: Unrolled, training: bool) -> tuple[Any, Any, list[Any]]:
        """Returns each row's outputs, the state after it, and the regularizer losses."""
        timed = [ops.expand_dims(part, 1) for part in keras.tree.flatten(rows.inputs)]
        outputs, state = self._unrolled([*timed, rows.state, rows.starts], training=training)
        outputs = keras.tree.map_structure(lambda part: ops.squeeze(part, 1), outputs)
        return outputs, state, self._unrolled.losses

    def _check_agreement(self) -> None:
        """Rejects a network in which any layer but an RNN mixes time steps."""
        rng = np.random.default_rng(0)
        length = 3
        inputs = [
            rng.random((1, length, *tensor.shape[2:])).astype(tensor.dtype)
            for tensor in self.sequences.inputs
        ]
        whole = self.sequences(keras.tree.pack_sequence_as(self.sequences.input, inputs))
        state = np.zeros((1, self.state_size), self._step.inputs[-1].dtype)
        layers = layers_by_path(self.sequences).values()
        tolerance = 0.05 if any("16" in layer.compute_dtype for layer in layers) else 1e-3
        for time in range(length):
            outputs, state = self.step([part[:, time] for part in inputs], state)
            pairs = zip(keras.tree.flatten(outputs), keras.tree.flatten(whole), strict=True)
            for one, every in pairs:
                one = np.asarray(one, np.float32)
                every = np.asarray(every, np.float32)
                if every.shape[1] != length or not np.allclose(
                    one, every[:, time], rtol=tolerance, atol=tolerance
                ):
                    raise ValueError(f"A layer other than an RNN mixes time steps. {_FORM}")


def _without_cudnn(layer: keras.layers.RNN) -> keras.layers.RNN:
    """Returns a layer that loops over the same cell, which XLA can compile on any device."""
    if type(layer) not in (keras.layers.GRU, keras.layers.LSTM):
        return layer
    return keras.layers.RNN(
        layer.cell,
        return_sequences=True,
        unroll=layer.unroll,
        activity_regularizer=layer.activity_regularizer,
        dtype=layer.dtype_policy,
        name=layer.name,
    )


def _stepwise(
    network: keras.Model, size: int, run: Callable[..., Any], has_starts: bool = False
) -> keras.Model:
    """Returns `network` for a time axis of 1, with the state as a further input and output.

    `run(cell, x, state, starts)` stands for each RNN layer, given its `_cell_model`.
    """
    state = keras.Input((size,))
    starts = keras.Input((None,), dtype="bool")
    new_states: list[Any] = []

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, keras.layers.RNN):
            return layer(*args, **kwargs)
        start = sum(part.shape[-1] for part in new_states)
        x = ops.squeeze(args[0], 1)
        own = state[:, start : start + sum(keras.tree.flatten(layer.state_size))]
        outputs, *new = run(_cell_model(layer, x, own), x, own, starts)
        new_states.extend(ops.cast(part, state.dtype) for part in new)
        return ops.expand_dims(outputs, 1)

    # A clone may use only the original model's inputs, so add a placeholder for each extra input.
    extras = [state, starts] if has_starts else [state]
    inputs = _inputs_like(network, 1)
    spares = [keras.Input(x.shape[1:], dtype=x.dtype) for x in extras]
    # Calling a model unwraps a one-element output list, which models saved by Keras 3.8 have.
    output = network.output
    if isinstance(output, list | tuple) and len(output) == 1:
        output = output[0]
    wide = keras.Model([network.input, *spares], [output, *map(ops.copy, spares)])
    outputs = _rewire(wide, [inputs, *extras], call).output[0]
    new_state = ops.concatenate(new_states, -1)
    return keras.Model([*keras.tree.flatten(inputs), *extras], [outputs, new_state])


class _Scan(keras.layers.Layer):
    """Runs a `_cell_model` along `Unrolled` rows. To all other layers they are just a batch."""

    def __init__(self, cell: keras.Model) -> None:
        super().__init__(autocast=False)
        self.cell = cell
        self.built = True

    def compute_output_spec(self, x: Any, state: Any, starts: Any) -> Any:
        width = self.cell.outputs[0].shape[-1]
        return [keras.KerasTensor((None, n), state.dtype) for n in (width, state.shape[-1])]

    def call(self, x: Any, state: Any, starts: Any) -> Any:
        def by_time(rows: Any) -> Any:
            return tf.transpose(tf.reshape(rows, (*starts.shape, -1)), (1, 0, 2))

        def advance(last: Any, given: Any) -> Any:
            own, stored, is_start = given
            results = self.cell([own, tf.where(is_start, stored, last[1])])
            outputs, *parts = (tf.cast(part, state.dtype) for part in results)
            return [outputs, tf.concat(parts, -1)]

        sizes = self.cell.outputs[0].shape[-1], state.shape[-1]
        zeros = [tf.zeros((starts.shape[0], size), state.dtype) for size in sizes]
        steps = tf.scan(advance, list(map(by_time, (x, state, starts))), zeros)
        return [tf.reshape(tf.transpose(y, (1, 0, 2)), (x.shape[0], -1)) for y in steps]


def _cell_model(
    layer: keras.layers.RNN, step_input: keras.KerasTensor, flat_state: keras.KerasTensor
) -> keras.Model:
    """Returns a model from one step's input and flat state to the output and next state's parts.

    It is a model of its own because the cells of all LSTM layers have the same name.
    """
    x = keras.Input(step_input.shape[1:], dtype=step_input.dtype)
    state = keras.Input(flat_state.shape[1:], dtype=flat_state.dtype)
    ends = np.cumsum([0, *keras.tree.flatten(layer.state_size)]).tolist()
    parts = [state[:, start:end] for start, end in itertools.pairwise(ends)]
    results = layer.cell(x, keras.tree.pack_sequence_as(layer.get_initial_state(1), parts))
    return keras.Model([x, state], keras.tree.flatten(results))


def require_no_keras_mask(network: keras.Model) -> None:
    for path, layer in layers_by_path(network).items():
        if isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False):
            raise ValueError(
                f"The layer '{path}' makes a Keras mask. An agent acts on every step, so it would "
                "learn with another memory than it acts with. Remove the masking: the agent "
                "handles the padding of sequences itself."
            )


def _check_form(network: keras.Model) -> None:
    if not is_graph_model(network):
        raise ValueError(f"'{network.name}' is subclassed or has no input yet. {_FORM}")
    found = {p: x for p, x in layers_by_path(network).items() if isinstance(x, keras.layers.RNN)}
    if not found:
        raise ValueError(
            f"`sequence_length` is set, but '{network.name}' has no RNN layer. {_FORM}"
        )
    for path, layer in found.items():
        faults = {
            "is nested or bidirectional": "/" in path,
            "goes backwards": layer.go_backwards,
            "is stateful": layer.stateful,
            "does not return sequences": not layer.return_sequences,
            "returns its state": layer.return_state,
            "is convolutional": "Conv" in type(layer).__name__,
        }
        for fault, holds in faults.items():
            if holds:
                raise ValueError(f"The layer '{path}' {fault}. {_FORM}")
        if any(np.any(part) for part in keras.tree.flatten(layer.get_initial_state(1))):
            raise ValueError(f"The layer '{path}' must start from a state of zeros.")


def _inputs_like(network: keras.Model, time: int | None) -> Any:
    return keras.tree.map_structure(
        lambda old: keras.Input((time, *old.shape[2:]), dtype=old.dtype, name=old.name),
        network.input,
    )


def _rewire(network: keras.Model, inputs: Any, call: Callable[..., Any]) -> keras.Model:
    """Calls the network's own layers on new inputs, through `call`."""
    return keras.models.clone_model(network, inputs, lambda layer: layer, call_function=call)
