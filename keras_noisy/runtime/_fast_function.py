"""Picks the fastest way to call a function of the weights on small inputs."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_noisy.runtime._compiling import eagerly_on_arrays, on_arrays, op_types, suits_xla, trace
from keras_noisy.runtime._devices import HOST
from keras_noisy.runtime._numpy_graph import NumpyGraph
from keras_noisy.runtime._numpy_ops import UntranslatableError
from keras_noisy.runtime._options import Mode
from keras_noisy.runtime._snapshot import Snapshot


class FastFunction:
    """Calls `function` through its NumPy translation, or else as a compiled function.

    The choice follows from shapes and op types, never from a clock: the paths differ in their
    last bits, and a seeded run must repeat.

    Args:
        function: Takes tensors and returns a list of them.
        examples: Typical arguments, on which the translation is checked.
        snapshot: Holds the weights for the translation.
        fallback: `"xla"` where that is possible, or `"graph"`. `"eager"` translates nothing.
        held: As in `NumpyGraph`.

    Attributes:
        call: Takes and returns NumPy arrays.
        description: Which path was taken, and why.
        reads_snapshot: Whether it runs in NumPy. Otherwise it reads the variables themselves.
    """

    def __init__(
        self,
        function: Callable[..., list[tf.Tensor]],
        examples: Sequence[np.ndarray],
        snapshot: Snapshot,
        fallback: Mode,
        held: int = 0,
    ) -> None:
        self.call: Callable[..., list[np.ndarray]] = eagerly_on_arrays(function)
        self.description = "eager"
        self.reads_snapshot = False
        if fallback == "eager":
            return
        concrete = trace(function, examples)
        try:
            with np.errstate(all="ignore"):
                translated = NumpyGraph(concrete, examples, snapshot, held)
                checked = translated
                if snapshot.is_held:  # Its values are older than the variables.
                    snapshot = Snapshot(snapshot.source, snapshot.version)
                    checked = NumpyGraph(concrete, examples, snapshot, held)
                _check_agreement(
                    translated=checked(*examples),
                    # A GPU may round its products to a tenth of a percent.
                    compiled=on_arrays(concrete, HOST)(*examples),
                    is_tie=lambda: _rounding_chooses(function, examples, snapshot),
                )
        except UntranslatableError as reason:
            if fallback == "xla" and suits_xla(op_types(concrete.graph), in_cpu_loop=False):
                self.call = on_arrays(trace(function, examples, jit=True))
                self.description = f"XLA, since {reason}"
            else:
                self.call = on_arrays(concrete)
                self.description = f"graph, since {reason}"
        else:
            self.call = translated.__call__
            self.description = "NumPy"
            self.reads_snapshot = True


def _check_agreement(
    translated: list[np.ndarray], compiled: list[np.ndarray], is_tie: Callable[[], bool]
) -> None:
    for ours, theirs in zip(translated, compiled, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            agree = False
        elif theirs.dtype.kind == "f":
            agree = _close(ours, theirs)
        else:
            agree = np.array_equal(ours, theirs) or is_tie()
        if not agree:
            raise UntranslatableError("its NumPy translation gave other results")


def _close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    scale = np.abs(theirs[np.abs(theirs) < 1e20]).max(initial=1.0)
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)


def _rounding_chooses(
    function: Callable[..., list[tf.Tensor]], examples: Sequence[np.ndarray], snapshot: Snapshot
) -> bool:
    """Whether the two paths give an ArgMax the same values up to rounding, yet another winner."""

    def scores(*arguments: tf.Tensor) -> list[tf.Tensor]:
        # The outputs need not hold them: values may be masked or split before the choice.
        ops = function(*arguments)[0].graph.get_operations()
        return [op.inputs[0] for op in ops if op.type == "ArgMax"]

    concrete = trace(scores, examples)
    if not concrete.outputs:
        return False
    translated = NumpyGraph(concrete, examples, snapshot)(*examples)
    compiled = on_arrays(concrete, HOST)(*examples)
    pairs = list(zip(translated, compiled, strict=True))
    flipped = any(np.any(a.argmax(-1) != b.argmax(-1)) for a, b in pairs)
    return flipped and all(_close(a, b) for a, b in pairs)
