"""Gives each value its tag, and so its place in TensorBoard.

TensorBoard sorts the cards by tag, and opens the first two groups. Those are `overview`, whose
cards are numbered, and `sigma`. A screen has room for about six cards.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_noisy.agents import Agent
from keras_noisy.callbacks._clock import as_python
from keras_noisy.callbacks._watched import Watched
from keras_noisy.layers import layer_sigma_stats, read

# The logs that say whether a model learns, the most telling first.
_RETURNS = ("episode_return", "val_episode_return", "success_rate", "val_success_rate")
_LOSSES = ("loss", "val_loss")
_VALUES = ("explained_variance", "q_value")
_LAYER_LOGS = "layer_disagreement/"

#: The charts of the Custom Scalars tab, each with the patterns of the tags that it overlays.
OVERLAYS = {
    "return": ["^(train|validation)/episode_return$"],
    "disagreement": ["^train/(noise|action)_disagreement$", f"^train/{_LAYER_LOGS}"],
    "action gap and noise spread": ["^train/(action_gap|noise_spread)$"],
    "sigma": ["^sigma/"],
    "Q-value": ["^train/q_value(_limit)?$"],
    "explained variance": ["^train/explained_variance$"],
    "signal_to_noise": ["^signal_to_noise/"],
}


class LogTags:
    """Tags the logs of one run."""

    def __init__(self) -> None:
        self._active_layers: set[str] = set()

    def scalars(self, logs: Mapping[str, Any], has_noise: bool) -> dict[str, float]:
        """Returns each log that is a measured number. Sigma has tags of its own."""
        found = {}
        for key, value in logs.items():
            number = as_python(value)
            if isinstance(number, numbers.Real) and not key.startswith("sigma/"):
                found[key] = float(number)
        overview = self._overview(found, has_noise)
        scalars = {}
        for key, number in found.items():
            if math.isnan(number):
                continue
            group = "validation" if key.startswith("val_") else "train"
            scalars[f"{group}/{key.removeprefix('val_')}"] = number
            if key in overview:
                scalars[f"overview/{overview[key]}_{key}"] = number
        return scalars

    def _overview(self, logs: dict[str, float], has_noise: bool) -> dict[str, int]:
        """Numbers the logs by question: is it learning, does the noise change actions, and why."""
        learning = [key for key in _RETURNS if key in logs] or list(_LOSSES)
        if not (has_noise and "noise_disagreement" in logs):
            return dict.fromkeys([*learning, *_VALUES], 1) | {"action_disagreement": 2}
        # A layer that has never changed an action, such as a value stream, needs no card.
        for key, value in logs.items():
            if key.startswith(_LAYER_LOGS) and value > 0:
                self._active_layers.add(key)
        return {
            **dict.fromkeys(learning[:2], 1),
            "noise_disagreement": 2,
            "action_gap": 3,
            "noise_spread": 3,
            **dict.fromkeys(self._active_layers, 4),
        }


def sigma_scalars(watched: Watched) -> dict[str, float]:
    """Returns each layer's sigma and its statistics, under their tags."""
    scalars = {}
    online = {}
    for network, path, layer in watched.layers():
        stats = layer_sigma_stats(layer)
        if network == "online":
            online[path] = stats
        elif isinstance(watched.model, Agent) and stats == online.get(path):
            continue  # The target has just been copied, so its charts would tell nothing.
        sigma = stats["kernel"]["mean_abs"]
        scalars[f"sigma/{network}/{path}"] = sigma
        for variable, values in stats.items():
            for name, value in values.items():
                scalars[f"sigma_stats/{network}/{path}/{variable}/{name}"] = value
        if sigma > 0:
            kernel, _ = layer.means_and_sigmas()["kernel"]
            scalars[f"signal_to_noise/{network}/{path}"] = np.abs(read(kernel)).mean() / sigma
    return scalars


def sigma_histograms(watched: Watched) -> dict[str, np.ndarray]:
    return {
        f"sigma_histogram/{network}/{path}/{name}": read(sigma)
        for network, path, layer in watched.layers()
        for name, (_, sigma) in layer.means_and_sigmas().items()
    }
