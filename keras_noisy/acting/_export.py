"""The greedy policy as a plain Keras model, and as a file for other runtimes."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy.acting._naming import named_model
from keras_noisy.acting._policy import Policy
from keras_noisy.envs import Actions, View
from keras_noisy.layers import strip_noise
from keras_noisy.runtime import atomic_path


def policy_model(policy: Policy) -> keras.Model:
    spaces, recurrent = policy.spaces, policy.recurrent
    network = dataclasses.replace(policy.network, model=strip_noise(policy.network.model))
    leaves = [keras.Input(leaf.space.shape, dtype=leaf.space.dtype.name) for leaf in spaces.leaves]
    names = {id(x): leaf.name for x, leaf in zip(leaves, spaces.leaves, strict=True)}
    inputs, mask, state = [spaces.nest(leaves)], None, None
    if spaces.mask_leaf is not None:
        mask = spaces.newest_mask(leaves[spaces.leaves.index(spaces.mask_leaf)])
        if len(mask.shape) > 2:  # A row for each entry of a MultiDiscrete.
            mask = ops.reshape(mask, (-1, spaces.actions.size))
    elif spaces.mask_in_info:
        inputs.append(mask := keras.Input((spaces.actions.size,), dtype="int8"))
        names = {id(mask): "action_mask"} | names
    if recurrent:
        inputs.append(state := keras.Input((network.state_size,)))
        names[id(state)] = "state"
    outputs, state = network.forward(leaves, state, frozen=True)
    mask = None if mask is None else ops.not_equal(ops.cast(mask, "int32"), 0)
    action = _to_env(policy.decide(outputs, mask)["action"], spaces.actions)
    outputs = [action, state] if recurrent else action
    return named_model(inputs[0] if len(inputs) == 1 else inputs, outputs, names)


def export(
    policy: Policy, seen: View | None, path: Any, format: str, verbose: Any, options: dict[str, Any]
) -> None:
    model = policy_model(policy)
    kwargs = dict(options)
    checks.choice("format", format, ("tf_saved_model", "litert", "onnx"))
    is_older_keras = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 13)
    if is_older_keras:  # It would flatten nested inputs.
        kwargs.setdefault("input_signature", [keras.tree.map_structure(_spec, model.input)])
    if format == "tf_saved_model":
        if meant := {".onnx": "onnx", ".tflite": "litert"}.get(Path(path).suffix):
            raise ValueError(f"For a file like '{path}', pass format={meant!r}.")
        with atomic_path(os.path.join(path, "saved_model.pb")) as partial:
            model.export(str(partial.parent), format=format, verbose=verbose, **kwargs)
        return
    if format == "onnx":
        checks.import_extra("tf2onnx", "onnx")
        # Keras refuses a model that was never called.
        zeros = keras.tree.map_structure(
            lambda x: ops.zeros((1, *x.shape[1:]), x.dtype), model.input
        )
        model(zeros)
    elif is_older_keras:
        raise ValueError(f"LiteRT needs Keras 3.13 or later. This is Keras {keras.__version__}.")
    elif Path(path).suffix != ".tflite":
        raise ValueError(f"A LiteRT file's name must end in `.tflite`. Received: {path}")
    with atomic_path(path) as partial:
        model.export(str(partial), format=format, verbose=verbose, **kwargs)


def _spec(tensor: keras.KerasTensor) -> keras.InputSpec:
    return keras.InputSpec(tensor.dtype, tensor.shape, name=tensor.name)


def _to_env(action: Any, actions: Actions) -> Any:
    """As `Actions.to_env`, on a symbolic tensor."""
    space = actions.space
    action = ops.cast(action, space.dtype.name)
    if actions.continuous:
        action = ops.add(ops.multiply(action, actions.scale), actions.offset)
        action = ops.minimum(ops.maximum(action, space.low.ravel()), space.high.ravel())
    elif np.any(actions.offset):
        action = ops.add(action, actions.offset)
    return action if actions.shape == space.shape else ops.reshape(action, (-1, *space.shape))
