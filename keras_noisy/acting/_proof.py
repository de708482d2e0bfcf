"""Runs an exported file in its own runtime, and compares it with `act`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.acting._agreement import action_fault, excess
from keras_noisy.acting._legal_choice import scores_in
from keras_noisy.acting._policy import Policy, Variant, require_defined
from keras_noisy.acting._trial_inputs import invalid_rows, typical_states
from keras_noisy.actions import Actions, Reference
from keras_noisy.envs import Spaces, View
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


class _Trial(NamedTuple):
    """What `act` does in the trial states.

    Attributes:
        view: The states in which it acts.
        states: For each of those, any recurrent state before.
        decisions: What `decide` gave.
        next_states: Any recurrent state after.
        refused: Each row in which it raises, as a view and any recurrent state.
    """

    view: View
    states: View
    decisions: dict[str, np.ndarray]
    next_states: View
    refused: list[tuple[View, View]]


def prove(file: Loaded, policy: Policy, seen: View | None, is_quantized: bool) -> None:
    """Raises a `ProofError` unless `file` acts as `policy` does, and refuses what `act` refuses."""
    is_half = any("16" in x.compute_dtype for x in layers_by_path(policy.network.model).values())
    trial = _act(policy, typical_states(policy.network, seen))
    rounding = _HALF_ROUNDING if is_half else _ROUNDING
    reference = _reference(policy.spaces, trial.view, trial.decisions, rounding)
    inputs = _as_inputs(file, policy.spaces, trial.view, trial.states)
    is_lossy = is_quantized or is_half or any(spec.dtype == tf.float16 for spec in file.specs)

    actions, found_states = _split_outputs(_run_in_batches(file, inputs), policy.spaces.actions)
    fault = action_fault(actions, reference, policy.spaces.actions, is_lossy)
    if fault is not None:
        raise ProofError(fault)
    for found, wanted in zip(found_states, trial.next_states, strict=True):
        state_range = 2 * max(1, np.abs(wanted).max())
        fault = excess(np.abs(found.astype(np.float32) - wanted) / state_range, is_lossy)
        if fault is not None:
            raise ProofError(f"its recurrent states differ from those of `act` {fault}")
    _try_invalid_inputs(file, policy, inputs)
    if file.takes_floats:  # A file that computes in integers has no NaN to find.
        for view, states in trial.refused:
            _try_refused_state(file, policy, _as_inputs(file, policy.spaces, view, states))


def _split_outputs(outputs: View, actions: Actions) -> tuple[Any, View]:
    """Returns the actions in the environment's form, and any next state."""
    count = len(actions.parts)
    structure = actions.nest(range(count))
    return keras.tree.pack_sequence_as(structure, outputs[:count]), outputs[count:]


def _is_marked(outputs: View, actions: Actions) -> list[bool]:
    """Returns for each row whether every part of its action says that there is none."""
    markers = keras.tree.flatten(actions.no_action())
    return [
        all(
            np.array_equal(part[row], marker, equal_nan=True)
            for part, marker in zip(outputs, markers, strict=False)
        )
        for row in range(len(outputs[0]))
    ]


def _as_inputs(file: Loaded, spaces: Spaces, view: View, states: View) -> View:
    columns = view[: len(spaces.leaves)]
    if spaces.mask_in_info:
        sizes = [kind.size for _, kind in spaces.actions.parts if kind.takes_masks]
        columns += np.split(view[-1], np.cumsum(sizes)[:-1], axis=1)
    return [
        column.astype(spec.dtype.as_numpy_dtype, copy=False)
        for column, spec in zip([*columns, *states], file.specs, strict=True)
    ]


def _act(policy: Policy, view: View) -> _Trial:
    """Calls the function that `act` calls, which leaves the episode that `act` remembers alone.

    A drawn state may give NaN, as in a network that takes a logarithm.
    """
    call = policy.function(Variant(rows=1, masked=policy.spaces.mask_key is not None)).call
    zeros = [np.zeros((1, policy.network.state_size), np.float32)] if policy.recurrent else []
    kept = []
    before = []
    decided = []
    after = []
    refused = []
    for row in range(len(view[0])):
        if row % _EPISODE_STEPS == 0:
            state = zeros
        one_row = [column[row : row + 1] for column in view]
        with np.errstate(all="ignore"):
            results = call(*one_row, *state)
        try:
            require_defined(results)
        except FloatingPointError:
            refused.append((one_row, state))
            continue
        kept.append(row)
        before.append(state)
        decided.append([np.array(result, ndmin=1) for result in results[: len(policy.names)]])
        state = [part.astype(np.float32) for part in results[len(policy.names) :]]
        after.append(state)
    if not kept:
        raise ProofError("the agent's own network gave NaN or infinity in every state")
    decisions = dict(zip(policy.names, _joined(decided), strict=True))
    return _Trial(
        view=[column[kept] for column in view],
        states=_joined(before),
        decisions=decisions,
        next_states=_joined(after),
        refused=refused,
    )


def _reference(
    spaces: Spaces, view: View, decisions: dict[str, np.ndarray], rounding: float
) -> Reference:
    return Reference(
        actions=spaces.actions.to_env(decisions["action"]),
        scores=scores_in(decisions, spaces.actions),
        masks=None if spaces.mask_key is None else view[-1],
        rounding=rounding,
    )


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
    for index, spoiled, fault in invalid_rows(policy.spaces, [column[0, ...] for column in inputs]):
        if spoiled.dtype.kind == "f" and not file.takes_floats:
            continue
        batch = [column[rows] for column in inputs]
        batch[index][-1] = spoiled
        try:
            outputs = file.run(batch)
        except tf.errors.InvalidArgumentError:
            continue
        is_marked = _is_marked(outputs, policy.spaces.actions)
        given = f"given {fault} in '{file.specs[index].name}'"
        if file.raises or not is_marked[-1]:
            raise ProofError(f"{given}, which `act` refuses, it gave the action {outputs[0][-1]}")
        if any(is_marked[:-1]):
            raise ProofError(f"{given}, it gave no action for the other rows either")


def _try_refused_state(file: Loaded, policy: Policy, row: View) -> None:
    try:
        outputs = _run_in_batches(file, row)
    except tf.errors.InvalidArgumentError:
        return
    if not all(_is_marked(outputs, policy.spaces.actions)):
        raise ProofError(
            f"it gave the action {outputs[0][0]} in a state that `act` refuses, because the "
            "network gives NaN or infinity there"
        )


def _fixed_batch_size(file: Loaded) -> int | None:
    return next((spec.shape[0] for spec in file.specs if spec.shape.rank and spec.shape[0]), None)


def _joined(pieces: Sequence[View]) -> View:
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
