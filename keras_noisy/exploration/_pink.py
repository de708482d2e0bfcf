"""Temporally correlated (pink) noise with a standard normal marginal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.exploration._strategy import Context

# Decay rates of equal-power AR(1) processes with time scales 4x apart. Their sum has a 1/f
# spectrum.
_KEPT = np.exp(-1 / 4.0 ** np.arange(-0.5, 4))[:, None, None].astype(np.float32)
_WEIGHT = np.float32(len(_KEPT) ** -0.5)


def restart_pink(
    context: Context, memory: dict[str, Any], envs: Sequence[int], share: float, size: int
) -> None:
    """Restarts the noise in `envs`: pink with probability `share`, otherwise white."""
    rows = list(envs)
    shape = (len(_KEPT), context.num_envs, size)
    parts = memory.setdefault("parts", np.zeros(shape, np.float32))
    kept = memory.setdefault("kept", np.zeros(shape, np.float32))
    parts[:, rows] = context.rng.standard_normal(parts[:, rows].shape, np.float32)
    kept[:, rows] = _KEPT * (context.rng.random((len(rows), 1)) < share)
    memory["fresh"] = np.sqrt(1 - kept**2)


def next_pink(context: Context, memory: dict[str, Any]) -> np.ndarray:
    """Returns `(num_envs, size)` values, each standard normal."""
    drawn = context.rng.standard_normal(memory["parts"].shape, np.float32)
    memory["parts"] = memory["kept"] * memory["parts"] + memory["fresh"] * drawn
    return _WEIGHT * np.add.reduce(memory["parts"])
