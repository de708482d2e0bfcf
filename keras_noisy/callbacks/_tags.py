"""Gives each value its tag, and so its place in TensorBoard.

TensorBoard sorts the cards by tag, and opens the first two groups. Those are `overview`, whose
cards are numbered, and `sigma`.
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

# The number of each log's question: is it learning, does the noise change actions, and why.
_OVERVIEW = {
    "episode_return": 1,
    "val_episode_return": 1,
    "success_rate": 1,
    "val_success_rate": 1,
    "explained_variance": 1,
    "noise_disagreement": 2,
    "action_gap": 3,
    "noise_spread": 3,
}
_LAYER_LOGS = "layer_disagreement/"

#: The charts of the Custom Scalars tab, each with the patterns of the tags that it overlays.
OVERLAYS = {
    "return": ["^(train|validation)/episode_return$"],
    "disagreement": ["^train/(noise|action)_disagreement$", "^overview/4_"],
    "action gap and noise spread": ["^train/(action_gap|noise_spread)$"],
    "Q-value": ["^train/q_value(_limit)?$"],
    "sigma": ["^sigma/"],
    "signal_to_noise": ["^signal_to_noise/"],
}


def log_scalars(logs: Mapping[str, Any], has_noise: bool) -> dict[str, float]:
    """Returns each log that is a measured number, under its tags. Sigma has tags of its own."""
    overview = dict(_OVERVIEW)
    if not logs.keys() & {"episode_return", "val_episode_return"}:
        overview |= {"loss": 1, "val_loss": 1}
    if not has_noise:
        overview |= {"action_disagreement": 2}
        del overview["noise_disagreement"], overview["noise_spread"]

    scalars = {}
    for key, value in logs.items():
        number = as_python(value)
        if not isinstance(number, numbers.Real) or math.isnan(number) or key.startswith("sigma/"):
            continue
        if key.startswith(_LAYER_LOGS):
            scalars[f"overview/4_{key}"] = float(number)
            continue
        group = "validation" if key.startswith("val_") else "train"
        scalars[f"{group}/{key.removeprefix('val_')}"] = float(number)
        if key in overview:
            scalars[f"overview/{overview[key]}_{key}"] = float(number)
    return scalars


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
