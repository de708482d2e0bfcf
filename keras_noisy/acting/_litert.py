"""Writes a policy as a LiteRT file, and loads that again."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.acting._naming import with_named_outputs
from keras_noisy.acting._proof import Loaded
from keras_noisy.acting._signature import Signature, names_in_file

# Where the file's schema keeps a model's subgraphs, and a subgraph's inputs and outputs.
_SUBGRAPHS_SLOT = 8
_INPUTS_SLOT = 6
_OUTPUTS_SLOT = 8


def require_tools() -> None:
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 13):
        raise ValueError(f"LiteRT needs Keras 3.13 or later. This is Keras {keras.__version__}.")
    _interpreter_class()


def is_quantized(options: dict[str, Any]) -> bool:
    return bool(options.get("optimizations"))


def rounds_inputs(options: dict[str, Any]) -> bool:
    """Whether the file will hold its float inputs as integers from the start."""
    return is_quantized(options) and options.get("representative_dataset") is not None


def write(signature: Signature, path: Path, verbose: bool, options: dict[str, Any]) -> None:
    takes_floats = options.get("inference_input_type", tf.float32) == tf.float32
    has_floats = any(spec.dtype == tf.float32 for spec in signature.specs)
    if rounds_inputs(options) and takes_floats and has_floats:
        raise ValueError(
            "With a `representative_dataset`, LiteRT rounds its inputs before anything can check "
            "them, so that a NaN would give an action. Pass `inference_input_type=tf.int8` too, "
            "for a file that takes integers, or leave the data set out to quantise the weights."
        )
    model = with_named_outputs(signature.model, signature.output_names)
    model.export(
        str(path), format="litert", verbose=verbose, input_signature=signature.arguments, **options
    )


def load(path: Path, signature: Signature) -> Loaded:
    runner = _open(path).get_signature_runner()
    inputs = runner.get_input_details()
    outputs = runner.get_output_details()
    names = names_in_file([spec.name for spec in signature.specs], inputs)

    def run(batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(names, batch, strict=True)
        results = runner(**{name: _quantize(values, inputs[name]) for name, values in pairs})
        return [_dequantize(results[x], outputs[x]) for x in signature.output_names]

    takes_floats = not any(
        spec.dtype.is_floating and np.dtype(inputs[name]["dtype"]).kind != "f"
        for name, spec in zip(names, signature.specs, strict=True)
    )
    return Loaded(run, signature.specs, raises=False, takes_floats=takes_floats)


def _interpreter_class() -> Any:
    """Returns LiteRT's interpreter, or else the older one that TensorFlow may still have."""
    try:
        return checks.import_extra("ai_edge_litert.interpreter", "litert").Interpreter
    except ImportError:
        if not hasattr(tf.lite, "Interpreter"):
            raise
        return tf.lite.Interpreter


def _open(path: Path) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*tf\.lite\.Interpreter is deprecated")
        return _interpreter_class()(model_content=path.read_bytes())


def put_in_order(path: Path, signature: Signature) -> None:
    """Sorts the inputs and outputs by index as the model has them. The converter shuffles them."""
    runner = _open(path).get_signature_runner()
    inputs = runner.get_input_details()
    outputs = runner.get_output_details()
    orders = {
        _INPUTS_SLOT: [inputs[name]["index"] for name in names_in_file(signature.names, inputs)],
        _OUTPUTS_SLOT: [outputs[name]["index"] for name in signature.output_names],
    }
    contents = bytearray(path.read_bytes())
    root = flatbuffers.Table(contents, int.from_bytes(contents[:4], "little"))
    first_subgraph = root.Indirect(root.Vector(root.Offset(_SUBGRAPHS_SLOT)))
    graph = flatbuffers.Table(contents, first_subgraph)
    for slot, order in orders.items():
        # This array is a view of `contents`.
        indices = graph.GetVectorAsNumpy(flatbuffers.number_types.Int32Flags, graph.Offset(slot))
        indices[:] = sorted(indices.tolist(), key=order.index)
    path.write_bytes(contents)


def _quantize(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    if values.dtype == details["dtype"]:
        return values
    scale, zero_point = details["quantization"]
    limits = np.iinfo(details["dtype"])
    rounded = np.round(values / scale + zero_point)
    return np.clip(rounded, limits.min, limits.max).astype(details["dtype"])


def _dequantize(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    if not scale:
        return values
    return (values.astype(np.float32) - zero_point) * scale
