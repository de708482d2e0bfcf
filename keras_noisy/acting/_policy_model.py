"""The greedy policy as a plain Keras model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy.acting import _validity as validity
from keras_noisy.acting._legal_choice import best_legal, is_allowed, scores_in
from keras_noisy.acting._naming import named_model, part_name
from keras_noisy.acting._policy import Policy
from keras_noisy.envs import Spaces
from keras_noisy.layers import ReturnScale, copy_model, is_graph_model, layers_by_path, strip_noise
from keras_noisy.networks import Network, layers_of

Tensor = Any


@dataclasses.dataclass(frozen=True)
class Runtime:
    """What the runtime that a model is made for can do. The defaults describe TensorFlow.

    Attributes:
        has_float64: Without it, float64 actions are computed in float32 and then cast.
        has_half_precision: Without it, a network in mixed precision computes in float32.
        checks_floats: False where inputs and results are quantised, and so cannot be NaN.
        output_names: The names of the outputs, which no input may then have.
    """

    has_float64: bool = True
    has_half_precision: bool = True
    checks_floats: bool = True
    output_names: tuple[str, ...] = ()


TENSORFLOW = Runtime()


def policy_model(
    policy: Policy, dtypes: Sequence[str] | None = None, runtime: Runtime = TENSORFLOW
) -> keras.Model:
    """Returns a model from raw inputs to actions, which gives `no_action` for an invalid row.

    Args:
        policy: What to copy.
        dtypes: The dtype of each input, in the order of `describe_inputs`, which has the defaults.
        runtime: Where the model will run.
    """
    spaces = policy.spaces
    network = _plain_network(policy, runtime)
    described = describe_inputs(policy)
    dtypes = dtypes or [each.dtype for each in described]
    inputs = [
        keras.Input(each.shape, dtype=dtype) for each, dtype in zip(described, dtypes, strict=True)
    ]
    leaves = inputs[: len(spaces.leaves)]
    parts = [
        validity.check_part(values, leaf.space, runtime.checks_floats)
        for values, leaf in zip(leaves, spaces.leaves, strict=True)
    ]
    checks = list(parts)

    mask = None
    if spaces.mask_key is not None:
        checks.append(_checked_mask(spaces, inputs))
        mask = checks[-1].values
    state = inputs[-1] if policy.recurrent else None
    if state is not None and runtime.checks_floats:
        checks.append(validity.check_floats(state))
    flags = [check.is_valid for check in checks if check.is_valid is not None]

    values = [part.values for part in parts]
    if not runtime.has_float64:
        for index in network.standardizers:
            values[index] = ops.cast(values[index], "float32")
    outputs, next_state = network.forward(values, state)
    decided = policy.decide(outputs, mask)
    chosen = decided["action"]
    if runtime.checks_floats:
        flags += validity.check_results(decided, spaces.actions)
        if state is not None:
            flags += validity.check_results({"next_state": next_state}, spaces.actions)
    elif mask is not None and spaces.actions.dtype.kind != "f":
        scores = scores_in(policy.decide(outputs, None), spaces.actions)
        if scores is not None:
            chosen = best_legal(scores, mask, spaces.actions)
    if mask is not None:  # This also finds a mask that allows nothing.
        flags.append(is_allowed(chosen, mask, spaces.actions))
    is_valid = None
    if flags:
        is_valid = ops.expand_dims(functools.reduce(ops.logical_and, flags), 1)

    results = spaces.actions.to_env_tensor(chosen, is_valid, runtime.has_float64)
    if state is not None:
        if is_valid is not None:
            # Like a call of `act` that raises, an invalid row leaves the state as it was.
            next_state = _choose(is_valid, next_state, ops.cast(state, next_state.dtype))
        results = [results, next_state]

    names = {id(tensor): each.name for tensor, each in zip(inputs, described, strict=True)}
    # Of two names that clash, the first is kept.
    masks = zip(inputs[len(leaves) :], _mask_inputs(spaces), strict=False)
    names = {id(tensor): each.name for tensor, each in masks} | names
    return named_model(nest_inputs(policy, inputs), results, names, runtime.output_names)


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a policy model. Its shape has no batch axis."""

    name: str
    shape: tuple[int, ...]
    dtype: str


def describe_inputs(policy: Policy) -> list[Input]:
    """Returns the leaves of the observation, then any mask from `info`, then any state."""
    spaces = policy.spaces
    inputs = [Input(leaf.name, leaf.space.shape, leaf.space.dtype.name) for leaf in spaces.leaves]
    inputs += _mask_inputs(spaces)
    if policy.recurrent:
        inputs.append(Input("state", (policy.network.state_size,), "float32"))
    return inputs


def _mask_inputs(spaces: Spaces) -> list[Input]:
    """Returns an input for each discrete part of the action, if masks come from `info`."""
    if not spaces.mask_in_info:
        return []
    parts = [part for part in spaces.actions.parts if part.actions.takes_masks]
    return [Input(part_name("action_mask", part), (part.actions.size,), "int8") for part in parts]


def nest_inputs(policy: Policy, inputs: Sequence[Any]) -> Any:
    """Arranges one value for each of `describe_inputs` as the model takes them."""
    count = len(policy.spaces.leaves)
    observation = policy.spaces.nest(inputs[:count])
    if len(inputs) == count:
        return observation
    end = count + len(_mask_inputs(policy.spaces))
    masks = [policy.spaces.actions.nest_masks(inputs[count:end])] if end > count else []
    return [observation, *masks, *inputs[end:]]


def _plain_network(policy: Policy, runtime: Runtime) -> Network:
    """Returns a copy of the policy's network with no noise, in a precision that `runtime` has."""
    copy = strip_noise(policy.network.model)
    if not runtime.has_half_precision:
        for layer in (copy, *layers_by_path(copy).values()):
            if layer.dtype_policy.name.startswith("mixed_"):
                layer.dtype_policy = "float32"
    if not runtime.has_float64 and is_graph_model(copy):
        copy = _with_float32_inputs(copy)
    # As the agent's own policy does, it leaves out the offset that all actions' values share.
    offset = float(policy.scaling.returns.offset)
    for layer in layers_of(ReturnScale, copy):
        layer.write(layer.read()._replace(level=layer.read().level - offset))
    standardizers = {index: copy_model(x) for index, x in policy.network.standardizers.items()}
    return dataclasses.replace(policy.network, model=copy, standardizers=standardizers)


def _with_float32_inputs(model: keras.Model) -> keras.Model:
    if not any(x.dtype == "float64" for x in model.inputs) or model.variable_dtype == "float64":
        return model

    def narrow(x: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if x.dtype == "float64" else x.dtype
        return keras.Input(batch_shape=x.shape, dtype=dtype, name=x.name)

    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return keras.models.clone_model(
        model, keras.tree.map_structure(narrow, inputs), clone_function=lambda layer: layer
    )


def _checked_mask(spaces: Spaces, inputs: list[Tensor]) -> validity.Checked:
    """Finds the mask, which is a part of the observation or else the input after those."""
    if spaces.mask_leaf is None:
        masks = inputs[len(spaces.leaves) :][: len(_mask_inputs(spaces))]
        if len(masks) > 1:
            parts = list(map(validity.check_mask, masks))
            flags = ops.concatenate([ops.cast(part.values, "int32") for part in parts], axis=1)
            is_valid = functools.reduce(ops.logical_and, [part.is_valid for part in parts])
            return validity.Checked(ops.greater(flags, 0), is_valid)
        [mask] = masks
    else:
        mask = spaces.newest_mask(inputs[spaces.leaves.index(spaces.mask_leaf)])
    if len(mask.shape) != 2:  # A row for each entry of a MultiDiscrete.
        mask = ops.reshape(mask, (-1, spaces.actions.size))
    return validity.check_mask(mask)


def _choose(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """As `ops.where`. tf2onnx makes that a weighted sum, which spreads a NaN from either side.

    It keeps a true selection where one side is an infinite constant.
    """
    lowest = np.array(-np.inf, first.dtype)
    return ops.maximum(ops.where(condition, first, lowest), ops.where(condition, lowest, second))
