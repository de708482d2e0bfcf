"""Writes a policy as a SavedModel, and loads that again."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.acting._naming import output_names, parts_in_order
from keras_noisy.acting._proof import Loaded
from keras_noisy.acting._signature import Signature
from keras_noisy.actions import Actions

MAIN_FILE = "saved_model.pb"
_FINGERPRINT_FILE = "fingerprint.pb"
# A graph holds at most 2 GB, and TensorFlow copies it several times while it saves it.
_MOST_CONSTANT_BYTES = 200_000_000
_REFUSAL = (
    "The policy has no action for a row of this batch. An input holds NaN, infinity, a magnitude "
    "of 1e18 or more, or a value outside its discrete space; or a mask holds other values than 0 "
    "and 1, or allows no action; or the network gave NaN, or an action that is not finite or "
    "that the mask forbids. The rows:"
)


def write(
    signature: Signature,
    actions: Actions,
    folder: Path,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    """Writes the model with its weights inside the graph, if they fit there.

    The other files are then the same in every export, so one rename replaces an earlier one.
    """
    model = signature.model
    frozen = [(weight, weight.numpy()) for weight in model.weights]
    if sum(value.nbytes for _, value in frozen) > _MOST_CONSTANT_BYTES:
        frozen = []

    first_part = parts_in_order(actions)[0].actions

    def serve(*inputs: Any) -> Any:
        with keras.StatelessScope([(weight, tf.constant(value)) for weight, value in frozen]):
            outputs = model(*inputs, training=False)
        with tf.control_dependencies([_assert_valid(keras.tree.flatten(outputs)[0], first_part)]):
            return keras.tree.map_structure(tf.identity, outputs)

    def serve_by_name(*inputs: Any) -> dict[str, tf.Tensor]:
        return dict(zip(output_names(actions), keras.tree.flatten(serve(*inputs)), strict=False))

    archive = keras.export.ExportArchive()
    # Every endpoint is a signature too, and a signature cannot have nested outputs.
    function = serve_by_name if actions.is_nested else serve
    endpoint = archive.add_endpoint("serve", function, signature.arguments, **options)
    captured = endpoint.get_concrete_function().captured_inputs
    if any(tensor.dtype == tf.resource for tensor in captured):  # Variables, or a look-up table.
        archive.track(model)
    archive.write_out(str(folder), verbose=verbose)
    # It is optional, and would be a second file that changes.
    (folder / _FINGERPRINT_FILE).unlink(missing_ok=True)


def remove_stale_fingerprint(folder: str) -> None:
    """Removes the fingerprint of a SavedModel that was in `folder` before. Loading ignores it."""
    with contextlib.suppress(tf.errors.OpError):
        if tf.io.gfile.exists(f"{folder}/{_FINGERPRINT_FILE}"):
            tf.io.gfile.remove(f"{folder}/{_FINGERPRINT_FILE}")


def load(folder: Path, signature: Signature, actions: Actions) -> Loaded:
    loaded = tf.saved_model.load(str(folder))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = loaded.serve(*signature.arrange(list(map(tf.constant, inputs))))
        if actions.is_nested:
            outputs = [outputs[name] for name in output_names(actions)[: len(outputs)]]
        return [output.numpy() for output in keras.tree.flatten(outputs)]

    return Loaded(run, signature.specs, raises=True)


def _assert_valid(action: tf.Tensor, actions: Actions) -> tf.Operation:
    """Returns an op that raises if the model has marked a row as having no action."""
    first_entry = tf.reshape(action, (-1, np.prod(actions.space.shape, dtype=int)))[:, 0]
    marker = actions.no_action().flat[0]
    is_marked = tf.math.is_nan(first_entry) if np.isnan(marker) else tf.equal(first_entry, marker)
    rows = tf.where(is_marked)[:, 0]
    return tf.debugging.Assert(tf.equal(tf.size(rows), 0), [_REFUSAL, rows], summarize=10)
