"""Runs an exported file in its own runtime, and compares it with `act`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.acting._agreement import Reference, action_fault, excess
from keras_noisy.acting._policy import Policy, Variant
from keras_noisy.acting._trial_inputs import invalid_rows, typical_states
from keras_noisy.acting._validity import no_action
from keras_noisy.envs import View
from keras_noisy.layers import layers_by_path

_BATCH_SIZE = 32
# A recurrent agent gets the trial states as episodes of this length.
_EPISODE_STEPS = 8
# The relative error of a network's output, in full and in half precision.
_ROUNDING = 1e-5
_HALF_ROUNDING = 1e-2


class ProofError(ValueError):
    """An export does not act as its agent does. The message is a sentence fragment."""


class Loaded(NamedTuple):
    """An exported file, ready to run.

    Attributes:
        run: Takes a batch of each input, and returns the actions and any next state.
        specs: The file's inputs, in the order of `describe_inputs`.
        raises: Whether an invalid input must give an error.
        takes_floats: False if the caller has to quantise the float inputs.
    """

    run: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    specs: Sequence[tf.TensorSpec]
    raises: bool
    takes_floats: bool = True


def prove(file: Loaded, policy: Policy, seen: View | None, is_quantized: bool) -> None:
    """Raises a `ProofError` unless `file` acts as `policy` does, and refuses what `act` refuses."""
    view = typical_states(policy.network, seen)
    is_half = any("16" in x.compute_dtype for x in layers_by_path(policy.network.model).values())
    reference, states, next_states = _act(policy, view, _HALF_ROUNDING if is_half else _ROUNDING)
    inputs = view if policy.spaces.mask_in_info else view[: len(policy.spaces.leaves)]
    inputs = [
        column.astype(spec.dtype.as_numpy_dtype, copy=False)
        for column, spec in zip([*inputs, *states], file.specs, strict=True)
    ]
    is_lossy = is_quantized or is_half or any(spec.dtype == tf.float16 for spec in file.specs)

    actions, *found_states = _run_in_batches(file, inputs)
    if fault := action_fault(actions, reference, policy.spaces.actions, is_lossy):
        raise ProofError(fault)
    for found, wanted in zip(found_states, next_states, strict=True):
        state_range = 2 * max(1, np.abs(wanted).max())
        if fault := excess(np.abs(found.astype(np.float32) - wanted) / state_range, is_lossy):
            raise ProofError(f"its recurrent states differ from those of `act` {fault}")
    _try_invalid_inputs(file, policy, inputs)


def _act(policy: Policy, view: View, rounding: float) -> tuple[Reference, View, View]:
    """Returns what `act` does on each row, with any recurrent states before and after.

    It calls the function that `act` calls, and so leaves the episode that `act` remembers alone.
    """
    actions = policy.spaces.actions
    is_masked = policy.spaces.mask_key is not None
    policy.snapshot.expire()
    call = policy.function(Variant(rows=1, masked=is_masked)).call
    zeros = [np.zeros((1, policy.network.state_size), np.float32)] if policy.recurrent else []
    before = []
    after = []
    decisions = []
    for row in range(len(view[0])):
        if row % _EPISODE_STEPS == 0:
            state = zeros
        before.append(state)
        results = call(*(column[row : row + 1] for column in view), *state)
        state = [part.astype(np.float32) for part in results[len(policy.names) :]]
        after.append(state)
        decisions.append(dict(zip(policy.names, map(np.array, results), strict=False)))

    scores = None
    for name in ("values", "logits"):
        if np.shape(decisions[0].get(name)) == (1, actions.size):
            scores = np.concatenate([decision[name] for decision in decisions])
    chosen = np.concatenate([decision["action"] for decision in decisions])
    reference = Reference(
        actions=actions.to_env(chosen),
        scores=scores,
        masks=view[-1] if is_masked else None,
        rounding=rounding,
    )
    return reference, _joined(before), _joined(after)


def _run_in_batches(file: Loaded, inputs: View) -> View:
    """Returns the file's outputs. If the batch size is free, the first batch has one row."""
    count = len(inputs[0])
    fixed_size = _fixed_batch_size(file)
    pieces = []
    start = 0
    while start < count:
        size = fixed_size or (_BATCH_SIZE if start else 1)
        rows = np.arange(start, start + size) % count
        pieces.append(file.run([column[rows] for column in inputs]))
        start += size
    return [column[:count] for column in _joined(pieces)]


def _try_invalid_inputs(file: Loaded, policy: Policy, inputs: View) -> None:
    rows = np.zeros(_fixed_batch_size(file) or 2, int)
    marker = no_action(policy.spaces.actions)
    for index, spoiled, fault in invalid_rows(policy.spaces, [column[0, ...] for column in inputs]):
        if spoiled.dtype.kind == "f" and not file.takes_floats:
            continue
        batch = [column[rows] for column in inputs]
        batch[index][-1] = spoiled
        try:
            actions = file.run(batch)[0]
        except tf.errors.InvalidArgumentError:
            continue
        is_marked = [np.array_equal(x, marker, equal_nan=True) for x in actions]
        given = f"given {fault} in '{file.specs[index].name}'"
        if file.raises or not is_marked[-1]:
            raise ProofError(f"{given}, which `act` refuses, it gave the action {actions[-1]}")
        if any(is_marked[:-1]):
            raise ProofError(f"{given}, it gave no action for the other rows either")


def _fixed_batch_size(file: Loaded) -> int | None:
    return next((spec.shape[0] for spec in file.specs if spec.shape.rank and spec.shape[0]), None)


def _joined(pieces: Sequence[View]) -> View:
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
