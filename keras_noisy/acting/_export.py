"""Writes the greedy policy as a file for another runtime, once that has proved to act alike."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_noisy._common import checks, paths
from keras_noisy.acting import _litert, _onnx, _saved_model
from keras_noisy.acting._naming import output_names
from keras_noisy.acting._policy import Policy
from keras_noisy.acting._policy_model import TENSORFLOW, Runtime
from keras_noisy.acting._proof import ProofError, prove
from keras_noisy.acting._signature import Signature
from keras_noisy.envs import View
from keras_noisy.saving import atomic_path


def export(
    policy: Policy,
    seen: View | None,
    path: paths.PathLike,
    format: str,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    """Writes a file beside `path`, tries it on `seen` or like states, and then moves it there.

    Raises:
        ValueError: If the file does not run, or does not act as `policy` does.
        ImportError: If the format's converter or runtime is missing.
    """
    checks.choice("format", format, ("tf_saved_model", "litert", "onnx"))
    exporter = {"tf_saved_model": _to_saved_model, "litert": _to_litert, "onnx": _to_onnx}[format]
    options = dict(options)
    input_signature = options.pop("input_signature", None)
    exporter(policy, seen, paths.resolve(path), input_signature, verbose, options)


def _to_saved_model(
    policy: Policy,
    seen: View | None,
    path: str,
    input_signature: object,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    meant = {".onnx": "onnx", ".tflite": "litert"}.get(Path(path).suffix)
    if meant is not None:
        raise ValueError(f"For a file like '{path}', pass format={meant!r}.")
    signature = Signature(policy, input_signature, TENSORFLOW)
    with atomic_path(os.path.join(path, _saved_model.MAIN_FILE)) as partial:
        _saved_model.write(signature, policy.spaces.actions, partial.parent, verbose, options)
        with _refusing(path, "TensorFlow"):
            loaded = _saved_model.load(partial.parent, signature, policy.spaces.actions)
            prove(loaded, policy, seen, is_quantized=False)
    _saved_model.remove_stale_fingerprint(path)


def _to_litert(
    policy: Policy,
    seen: View | None,
    path: str,
    input_signature: object,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    _litert.require_tools()
    if Path(path).suffix != ".tflite":
        raise ValueError(f"A LiteRT file's name must end in `.tflite`. Received: {path}")
    runtime = Runtime(
        has_float64=False,
        has_half_precision=False,
        checks_floats=not _litert.rounds_inputs(options),
        output_names=output_names(policy.spaces.actions),
    )
    signature = Signature(policy, input_signature, runtime)
    is_quantized = _litert.is_quantized(options)
    advice = "Export it with less quantisation" if is_quantized else "Check the options"
    if _litert.rounds_inputs(options) and _hides_masked_scores(policy):
        advice = (
            "The huge number that masks illegal actions leaves 8 bits no room for the scores. Let "
            '`decide` return them as "values" or "logits", or leave the data set out'
        )
    with atomic_path(path) as partial:
        _litert.write(signature, partial, verbose, options)
        with _refusing(path, "LiteRT", advice):
            _litert.put_in_order(partial, signature)
            prove(_litert.load(partial, signature), policy, seen, is_quantized)


def _to_onnx(
    policy: Policy,
    seen: View | None,
    path: str,
    input_signature: object,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    _onnx.require_tools()
    runtime = Runtime(has_half_precision=False, output_names=output_names(policy.spaces.actions))
    signature = Signature(policy, input_signature, runtime)
    with atomic_path(path) as partial:
        _onnx.write(signature, partial, verbose, options)
        with _refusing(path, "ONNX Runtime"):
            prove(_onnx.load(partial, signature), policy, seen, is_quantized=False)


def _hides_masked_scores(policy: Policy) -> bool:
    return policy.spaces.mask_key is not None and not {"values", "logits"} & set(policy.names)


@contextlib.contextmanager
def _refusing(path: str, runtime: str, advice: str = "Check the options") -> Iterator[None]:
    """Turns whatever goes wrong in the trial of a file into one kind of error."""
    refusal = f"Nothing was exported to '{path}', and what was there is untouched."
    try:
        yield
    except ProofError as error:
        raise ValueError(
            f"{refusal} The new file was tried in {runtime}, and {error}. {advice}, or use "
            "another format."
        ) from None
    except Exception as error:  # The runtimes have no common class of errors.
        raise ValueError(
            f"{refusal} The new file does not run in {runtime}. Replace the layer or the option "
            f"that this error points to, or use another format: {error!s:.1000}"
        ) from error
