"""One model, as a function of raw observations and a noise sample."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from gymnasium import Space
from keras import ops

from keras_noisy.actions import Actions
from keras_noisy.envs import Spaces
from keras_noisy.layers import (
    NoiseLayout,
    Sample,
    Standardize,
    copy_model,
    layers_by_path,
    measured_by_agent,
    random_layers,
    supply,
)
from keras_noisy.networks._inputs import InputAdapter
from keras_noisy.networks._recurrent import Recurrent, Unrolled
from keras_noisy.runtime import as_tensors, trace

Tensor = Any
_Layer = TypeVar("_Layer")


@dataclasses.dataclass(eq=False)
class Network:
    """Builds `model` for `spaces`, and checks that it runs. `Agent.add_network` has the arguments.

    Attributes:
        standardizers: For some leaves by their index, a layer that comes before the model.
        encode: Turns a batch of each leaf into the model's inputs.
        example_outputs: The model's outputs for two dummy observations.
    """

    model: keras.layers.Layer
    spaces: Spaces
    standardizers: dict[int, Standardize]
    inputs: Sequence[Sequence[int]] | None
    is_recurrent: bool
    draws: int | None

    def __post_init__(self) -> None:
        model = self.model
        spaces = self.spaces
        self.recurrent = Recurrent(model) if self.is_recurrent else None
        self.state_size = self.recurrent.state_size if self.recurrent else 0
        self.example_outputs: Any = None
        if self.inputs is not None:
            check_space(model, spaces)
            self.encode = InputAdapter(
                model,
                spaces,
                self.standardizers,
                recurrent=self.is_recurrent,
                further=len(self.inputs),
            )
            try:
                state = ops.zeros((2, self.state_size))
                self.example_outputs, _ = self.forward(as_tensors(spaces.example(2)), state)
            except Exception as error:
                raise ValueError(
                    f"'{model.name}' fails on an input of shape {self.encode.describe()!s:.100}, "
                    f"which is what {spaces.observation_space!s:.100} gives it: {error!s:.700}"
                ) from error
        self._random = random_layers(model)
        self._layouts: dict[int, NoiseLayout] = {}

    @functools.cached_property
    def members(self) -> list[keras.layers.Layer | keras.Variable]:
        """The model's layers and weights, in the order that those of a copy have."""
        return [*layers_by_path(self.model).values(), *self.model.weights]

    def forward(self, leaves: Any, state: Tensor = None) -> tuple[Any, Any]:
        """Returns the outputs of one step at inference, and the next state. Other inputs are 0."""
        further = [ops.zeros((leaves[0].shape[0], *shape)) for shape in self.inputs or ()]
        inputs = self.encode(leaves, further)
        if self.recurrent:
            outputs, state = self.recurrent.step(inputs, state)
        else:
            outputs = self.model(inputs, training=False)
        return _widen(outputs), state

    def run(self, inputs: Any, training: bool, noise: Sample) -> tuple[Any, list[Tensor]]:
        """Returns the outputs and the regularizer losses of a pass over steps or sequences.

        For `Unrolled` inputs, the outputs are paired with the state after each row.
        """
        model = self.recurrent.sequences if self.recurrent else self.model
        unknown = noise.keys() - self._random.keys()
        if unknown:
            raise ValueError(f"'{model.name}' has no noisy layer at {sorted(unknown)}.")
        samples = {id(self._random[path]): sample for path, sample in noise.items()}
        with supply(samples), measured_by_agent():
            if self.recurrent and isinstance(inputs, Unrolled):
                outputs, state, losses = self.recurrent.unroll(inputs, training)
                return (_widen(outputs), state), losses
            return _widen(model(inputs, training=training)), model.losses

    def noise_layout(self, rows: int) -> NoiseLayout:
        """Returns the layout of the noise of an update's pass over `rows` examples."""
        if rows not in self._layouts:
            self._layouts[rows] = NoiseLayout(self.model, rows, self.draws)
        return self._layouts[rows]

    def frozen_copy(self) -> "Network":
        """Returns a target network."""
        model = self.model
        copy = dataclasses.replace(self, model=copy_model(model))
        if self.inputs is not None and not self.recurrent:
            graph = trace(lambda *leaves: copy.forward(leaves)[0], self.spaces.example(1))
            # A layer that is reached through a closure or a global is not copied with the model.
            handles = {id(weight.value.handle) for weight in model.weights}
            if any(id(captured) in handles for captured in graph.captured_inputs):
                raise ValueError(
                    f"A copy of '{model.name}' would share weights with it. Keep each of its "
                    "layers as an attribute of the model, and call it through that attribute."
                )
        if [weight.shape for weight in copy.model.weights] != [w.shape for w in model.weights]:
            raise ValueError(
                f"Cannot copy '{model.name}' as a target network. Keep each of its layers and "
                "weights as an attribute of the model, or in a list or dict that is one."
            )
        copy.model.set_weights(model.get_weights())
        if len(copy.model.variables) == len(model.variables):
            # Its layers' own seeds go unused. Equal ones keep the states of like agents equal.
            for own, source in zip(copy.model.variables, model.variables, strict=True):
                own.assign(source)
        copy.model.trainable = False
        return copy


def layers_of(kind: type[_Layer], model: keras.layers.Layer) -> list[_Layer]:
    return [layer for layer in layers_by_path(model).values() if isinstance(layer, kind)]


def check_space(model: keras.Model, spaces: Spaces) -> None:
    """Lets a model that knows what it takes, such as an ASNet, object in its own words."""
    if hasattr(model, "check_space"):
        model.check_space(spaces.observation_space)


def require_one_value(model: keras.Model, outputs: Any, what: str) -> None:
    shapes = keras.tree.map_structure(lambda part: list(part.shape[1:]), outputs)
    if shapes not in ([], [1]):
        raise ValueError(
            f"The {what} '{model.name}' must give one value, of shape (None, 1). End it in "
            f"`Dense(1)`. Received, after the batch axis: {shapes}"
        )


def require_policy(model: keras.Model, outputs: Any, actions: Actions) -> None:
    """Rejects a model whose `outputs` are not those of a policy for `actions`."""
    _require_shape(model, outputs, [actions.policy_size], actions.output_name, actions.space)
    actions.adopt_network(model)
    _require_no_softmax(model, outputs, actions.output_name)


def require_scores(
    model: keras.Model, outputs: Any, shape: list[int], what: str, space: Space
) -> None:
    """Rejects a model whose `outputs` are not one array of `shape`, or come from a softmax."""
    _require_shape(model, outputs, shape, what, space)
    _require_no_softmax(model, outputs, what)


def _require_shape(
    model: keras.Model, outputs: Any, shape: list[int], what: str, space: Space
) -> None:
    given = keras.tree.map_structure(lambda part: (None, *part.shape[1:]), outputs)
    if given != (None, *shape):
        raise ValueError(
            f"'{model.name}' must give {what} of shape {(None, *shape)} for {space}. "
            f"Change its last layer. Received: shape {given}"
        )


def _require_no_softmax(model: keras.Model, outputs: Tensor, what: str) -> None:
    outputs = np.asarray(outputs, np.float64)
    sums_to_one = (outputs >= 0).all() and np.allclose(outputs.sum(-1), 1, atol=1e-3)
    if outputs.shape[-1] == 1 or not sums_to_one:
        return
    has_softmax = any(
        isinstance(layer, keras.layers.Softmax)
        or getattr(layer, "activation", None) is keras.activations.softmax
        for layer in layers_by_path(model).values()
    )
    if has_softmax or ((outputs > 0).all() and (outputs[0] != outputs[1]).any()):
        raise ValueError(
            f"'{model.name}' ends in a softmax, but the agent needs raw {what} or logits. "
            "Remove the softmax from its last layer."
        )


def _widen(outputs: Any) -> Any:
    """Casts half-precision outputs to float32, in which targets and losses are computed."""
    return keras.tree.map_structure(
        lambda x: ops.cast(x, "float32") if "16" in keras.backend.standardize_dtype(x.dtype) else x,
        outputs,
    )
