"""Writes a policy as an ONNX file, and loads that again."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy.acting._naming import with_named_outputs
from keras_noisy.acting._proof import Loaded
from keras_noisy.acting._signature import Signature, names_in_file

_ERRORS_ONLY = 3
# ONNX's codes for two dtypes.
_FLOAT32 = 1
_FLOAT64 = 11


def require_tools() -> None:
    checks.import_extra("tf2onnx", "onnx")
    checks.import_extra("onnxruntime", "onnx")


def write(signature: Signature, path: Path, verbose: bool, options: dict[str, Any]) -> None:
    _add_missing_ops()
    _keep_selections()
    model = with_named_outputs(signature.model, signature.output_names)
    model.export(
        str(path), format="onnx", verbose=verbose, input_signature=signature.arguments, **options
    )


def load(path: Path, signature: Signature) -> Loaded:
    onnxruntime = checks.import_extra("onnxruntime", "onnx")
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    session = onnxruntime.InferenceSession(str(path), settings, ["CPUExecutionProvider"])
    present = [each.name for each in session.get_inputs()]
    names = names_in_file([spec.name for spec in signature.specs], present)

    def run(batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        return session.run(signature.output_names, dict(zip(names, batch, strict=True)))

    return Loaded(run, signature.specs, raises=False)


@functools.cache
def _keep_selections() -> None:
    """Stops tf2onnx from making `where` a weighted sum, in which an unused infinity gives NaN."""
    tf_op = checks.import_extra("tf2onnx.handler", "onnx").tf_op
    usual = checks.import_extra("tf2onnx.onnx_opset.controlflow", "onnx").Select

    @tf_op(["Select", "SelectV2"])
    class Select:
        @classmethod
        def version_9(cls, graph: Any, node: Any, **options: Any) -> None:
            if graph.get_dtype(node.output[0]) in (_FLOAT32, _FLOAT64):
                node.set_attr("handles_nan", True)
            usual.version_9(graph, node, **options)


@functools.cache
def _add_missing_ops() -> None:
    """Teaches tf2onnx some ops that it lacks, each of which is one of ONNX's and a constant 1."""
    tf_op = checks.import_extra("tf2onnx.handler", "onnx").tf_op
    utils = checks.import_extra("tf2onnx.utils", "onnx")

    def one_like(graph: Any, tensor: str) -> str:
        dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(tensor))
        return graph.make_const(utils.make_name("one"), np.ones((), dtype)).output[0]

    @tf_op("Erfc")  # GELU has it.
    class Erfc:
        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            erf = graph.make_node("Erf", node.input[:1]).output[0]
            node.type = "Sub"
            graph.replace_inputs(node, [one_like(graph, node.input[0]), erf])

    @tf_op("Expm1")  # SELU and CELU have it.
    class Expm1:
        @classmethod
        def version_7(cls, graph: Any, node: Any, **_: Any) -> None:
            exp = graph.make_node("Exp", node.input[:1]).output[0]
            node.type = "Sub"
            graph.replace_inputs(node, [exp, one_like(graph, node.input[0])])

    @tf_op("Log1p")  # An ASNet has it.
    class Log1p:
        @classmethod
        def version_7(cls, graph: Any, node: Any, **_: Any) -> None:
            total = graph.make_node("Add", [node.input[0], one_like(graph, node.input[0])])
            node.type = "Log"
            graph.replace_inputs(node, [total.output[0]])
