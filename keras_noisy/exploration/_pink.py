"""Standard normal noise that lasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.exploration._strategy import Context

# One process for each factor of four in duration, all of equal power: a spectrum of 1 / f.
_KEPT = np.exp(-1 / 4.0 ** np.arange(-0.5, 4))[:, None, None].astype(np.float32)
_FRESH, _SHARE = np.sqrt(1 - _KEPT**2), np.float32(len(_KEPT) ** -0.5)


def restart_pink(context: Context, memory: dict[str, Any], envs: Sequence[int]) -> None:
    """Makes the noise of `envs` independent of its past."""
    shape = len(_KEPT), context.num_envs, context.action_size
    parts = memory.setdefault("parts", np.zeros(shape, np.float32))
    parts[:, list(envs)] = context.rng.standard_normal(parts[:, list(envs)].shape, np.float32)


def next_pink(context: Context, memory: dict[str, Any]) -> np.ndarray:
    """Returns `(num_envs, action_size)` values, each standard normal."""
    drawn = context.rng.standard_normal(memory["parts"].shape, np.float32)
    parts = memory["parts"] = _KEPT * memory["parts"] + _FRESH * drawn
    return _SHARE * np.add.reduce(parts)
