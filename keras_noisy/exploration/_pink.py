"""Standard normal noise that lasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.exploration._strategy import Context

# One process for each factor of four in duration, all of equal power: a spectrum of 1 / f.
_KEPT = np.exp(-1 / 4.0 ** np.arange(-0.5, 4))[:, None, None].astype(np.float32)
_WEIGHT = np.float32(len(_KEPT) ** -0.5)


def restart_pink(
    context: Context, memory: dict[str, Any], envs: Sequence[int], share: float
) -> None:
    """Starts new noise in `envs`. It is pink in this `share` of the episodes, and else white."""
    shape, rows = (len(_KEPT), context.num_envs, context.action_size), list(envs)
    parts, kept = (
        memory.setdefault(name, np.zeros(shape, np.float32)) for name in ("parts", "kept")
    )
    parts[:, rows] = context.rng.standard_normal(parts[:, rows].shape, np.float32)
    kept[:, rows] = _KEPT * (context.rng.random((len(rows), 1)) < share)
    memory["fresh"] = np.sqrt(1 - kept**2)


def next_pink(context: Context, memory: dict[str, Any]) -> np.ndarray:
    """Returns `(num_envs, action_size)` values, each standard normal."""
    drawn = context.rng.standard_normal(memory["parts"].shape, np.float32)
    parts = memory["parts"] = memory["kept"] * memory["parts"] + memory["fresh"] * drawn
    return _WEIGHT * np.add.reduce(parts)
