"""Turns raw observations into the inputs that a network takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import Standardize, is_graph_model

Tensor = Any


class _Route(NamedTuple):
    """One input of the network, and the leaves that are joined to make it."""

    leaves: list[int]
    dtype: str
    shape: tuple[int, ...]


class InputAdapter:
    """Matches the leaves of an observation to a network's inputs, and checks their shapes.

    Args:
        network: Its inputs are matched by name or by position. A single input gets all leaves,
            flattened and joined. A subclassed model gets them nested as the space is.
        spaces: The environment's spaces.
        standardizers: For some leaves by their index, a layer to apply before a float input.
        recurrent: Whether the inputs have a time axis.
        further: How many inputs follow the observation, in a list.
    """

    def __init__(
        self,
        network: keras.Model,
        spaces: Spaces,
        standardizers: Mapping[int, Standardize],
        recurrent: bool,
        further: int,
    ) -> None:
        self._spaces = spaces
        self._standardizers = standardizers
        self._name = network.name
        self._axes = 2 if recurrent else 1
        leaves = spaces.leaves
        # A single input gets every leaf but the mask, unless the mask is all that there is.
        self._seen = [i for i, leaf in enumerate(leaves) if leaf is not spaces.mask_leaf] or [0]
        # Whether the observation's inputs lie in one flat list with the further inputs.
        self._spread = False
        if is_graph_model(network):
            sequential = isinstance(network, keras.Sequential) and len(network.inputs) == 1
            self._structure = network.inputs[0] if sequential else network.input
            if further:
                self._set_aside(further)
            inputs = keras.tree.flatten_with_path(self._structure)
            names = [x.name for _, x in inputs]
            self._routes = [self._route(self._match(path, x, names), x) for path, x in inputs]
        elif isinstance(network, keras.Sequential):
            self._structure = 0
            self._routes = [self._route(self._seen, None, network.variable_dtype)]
        else:
            self._structure = None
            dtype = network.variable_dtype
            self._routes = [self._route([index], None, dtype) for index in range(len(leaves))]

    def __call__(self, leaves: Sequence[Tensor], further: Any = ()) -> Any:
        """Encodes a batch of each leaf, with or without a time axis."""
        inputs = []
        for route in self._routes:
            parts = [self._encode(leaves[i], i, route) for i in route.leaves]
            inputs.append(parts[0] if len(parts) == 1 else ops.concatenate(parts, -1))
        if self._structure is None:
            observation = self._spaces.nest(inputs)
        else:
            observation = keras.tree.pack_sequence_as(self._structure, inputs)
        if not further:
            return observation
        if self._spread:
            return [*observation, *further]
        return [observation, *further]

    def describe(self) -> Any:
        """Returns the shape of each input that it makes."""
        shapes = [(None,) * self._axes + route.shape for route in self._routes]
        return shapes[0] if len(shapes) == 1 else shapes

    def _set_aside(self, further: int) -> None:
        """Drops the last `further` inputs, leaving the one or more that take the observation."""
        if not isinstance(self._structure, list | tuple) or len(self._structure) <= further:
            raise ValueError(
                f"'{self._name}' must take a list of the observation and then {further} more, as "
                f"in `keras.Model([observation, action], ...)`. Received: {self._structure}"
            )
        own = list(self._structure[:-further])
        self._spread = len(own) > 1
        self._structure = own if self._spread else own[0]

    def _match(self, path: tuple[Any, ...], tensor: Any, names: list[str]) -> list[int]:
        """Returns the leaves for the input `tensor`, which lies at `path` among the inputs."""
        leaves = self._spaces.leaves
        paths = [leaf.path for leaf in leaves]
        plain = [leaf.name for leaf in leaves]
        if path in paths and any(isinstance(key, str) for key in path):
            return [paths.index(path)]
        # With keys "x" and "input_x", the name "input_x" is ambiguous; the other inputs decide.
        prefixed = [f"input_{name}" for name in plain]
        namings = [plain] if set(names) <= set(plain) else [prefixed, plain]
        for known in namings:
            if tensor.name in known:
                return [known.index(tensor.name)]
        if len(names) == 1:
            return self._seen
        if path in paths:
            return [paths.index(path)]
        raise ValueError(
            f"The input '{tensor.name}' of '{self._name}' matches no part of the observation. "
            f"Name each `keras.Input` after one of {plain}."
        )

    def _route(self, indices: list[int], tensor: Any, dtype: str | None = None) -> _Route:
        dtype = dtype or tensor.dtype
        shapes = [encoded_shape(self._spaces.leaves[index], dtype) for index in indices]
        shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
        wanted = (1,) if tensor is None else tuple(tensor.shape[self._axes :])
        if shape == () and wanted == (1,):
            shape = wanted
        fits = len(shape) == len(wanted) and all(
            size in (None, given) for size, given in zip(wanted, shape, strict=True)
        )
        if tensor is not None and not fits:
            given = (None,) * self._axes + shape
            hint = f"Use `keras.Input({given[1:]})`."
            if self._axes == 1 and wanted[1:] == shape:
                hint += " For a recurrent network, pass `sequence_length` to DQN or PPO."
            is_one_hot = any(self._spaces.leaves[index].choices for index in indices)
            raise ValueError(
                f"'{self._name}' takes an input of shape {tuple(tensor.shape)}, but "
                f"{self._spaces.observation_space} gives shape {given}"
                f"{' when one-hot' if is_one_hot and 'float' in dtype else ''}. {hint}"
            )
        return _Route(indices, dtype, shape)

    def _encode(self, values: Tensor, index: int, route: _Route) -> Tensor:
        leaf = self._spaces.leaves[index]
        is_float = "float" in route.dtype
        leading = (-1, *values.shape[1 : len(values.shape) - len(leaf.space.shape)])
        if leaf.choices:
            values = ops.cast(values, "int32")
            if np.any(leaf.space.start):
                values = ops.subtract(values, np.asarray(leaf.space.start, np.int32))
            if is_float:
                values = one_hot(ops.reshape(values, (*leading, len(leaf.choices))), leaf.choices)
        elif index in self._standardizers and is_float:
            values = values if leaf.space.shape else ops.expand_dims(values, -1)
            values = self._standardizers[index](values, training=False)
        shape = route.shape
        if len(route.leaves) > 1:
            shape = (math.prod(encoded_shape(leaf, route.dtype)),)
        if tuple(values.shape[len(leading) :]) != shape:
            values = ops.reshape(values, (*leading, *shape))
        return values if values.dtype == route.dtype else ops.cast(values, route.dtype)


def standardizer_for(
    leaf: Leaf, name: str, spread: float = 1.0, kind: type[Standardize] = Standardize
) -> Standardize:
    """Returns a layer with statistics for each entry of a `Box`. An agent may tie some together."""
    shape = leaf.space.shape or (1,)
    layer = kind(range(-len(shape), 0), spread=spread, name=name)
    layer.build((None, *shape))
    object.__setattr__(layer, "space", leaf.space)
    return layer


def encoded_shape(leaf: Leaf, dtype: str = "float32") -> tuple[int, ...]:
    """Returns the shape in which one row of `leaf` reaches an input of `dtype`."""
    if leaf.choices and "float" in dtype:
        return (sum(leaf.choices),)
    return leaf.space.shape


def one_hot(values: Tensor, choices: list[int]) -> Tensor:
    """Takes `(..., len(choices))`, and returns booleans `(..., sum(choices))`."""
    classes = np.concatenate([np.arange(count, dtype=np.int32) for count in choices])
    if len(choices) > 1:
        values = ops.take(values, np.repeat(np.arange(len(choices), dtype=np.int32), choices), -1)
    return ops.equal(values, classes)
