"""Turns what earlier releases saved into today's format. No other module knows those releases.

0.1.0 and 0.2.0 both wrote format 1, and 0.2.0 added keys to it. So each function here fills in the
keys that are missing, and leaves the others alone. docs/architecture.md lists the differences.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

#: Of every file. Read docs/architecture.md before changing what is saved.
FORMAT_VERSION = 2

#: What a default network read a screen with. No two networks shared it.
SCREEN_ENCODER_OF_FORMAT_1 = "nature"

Config = dict[str, Any]


def require_known_format(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, from a newer keras_noisy. This one reads up to "
            f"version {FORMAT_VERSION}: upgrade keras_noisy."
        )


# State files.


def may_lack_checksum(version: int) -> bool:
    """0.1.0 wrote no checksum of a state file's manifest."""
    return version == 1


def migrate_state(kind: str, version: int, state: Any) -> Any:
    """Returns the contents of a state file in today's format."""
    if version == 1 and kind in _FROM_FORMAT_1:
        return _FROM_FORMAT_1[kind](state)
    return state


def _migrate_agent(contents: Config) -> Config:
    missing: Config = {"other_settings": {}, "chosen_optimizer": None, "run_id": None}
    contents = missing | contents
    contents["settings"] = _migrate_settings(contents["settings"])
    if contents["settings"].get("normalize_observations") is True and contents["build"]:
        _replace_normalizer(contents["state"]["variables"], contents["build"])
    contents["build"] = migrate_build_config(contents["build"])
    contents["settings"] = {"encoder": _encoder_of(contents["build"])} | contents["settings"]
    contents["compile"] = migrate_compile_config(contents["compile"])
    state = contents["state"]
    match state.get("replay"):
        case [str(), int(), dict() as replay]:  # A replay's class, its capacity and its state.
            _mark_logged_rows(replay, contents["settings"])
        case list() as problems:  # The data set of an agent that imitates.
            state["replay"] = _migrate_examples(problems)
    return contents


def _encoder_of(build: Config) -> str | None:
    """Format 1 had no `encoder`, and gave every screen the Nature network."""
    network = build.get("defaults", {}).get("network")
    layers = network["config"].get("layers", []) if network else []
    has_screen = any(layer["name"].removeprefix("each_").startswith("conv_3") for layer in layers)
    return SCREEN_ENCODER_OF_FORMAT_1 if has_screen else None


def _replace_normalizer(variables: list[np.ndarray], build: Config) -> None:
    """Turns a mean, a variance and a count into the weight of a `Standardize` for each `Box`."""
    kinds = [(x.dtype.name, x.ndim) for x in variables]
    wanted = [("float64", 1), ("float64", 1), ("int64", 0)]
    place = next(place for place in range(len(kinds)) if kinds[place : place + 3] == wanted)
    # 0.1.0 added an epsilon to the variance, and 0.2.0 kept it for an agent of 0.1.0.
    epsilon = 0.0 if "scales_rewards" in build else 1e-8
    mean, variance, count = variables[place : place + 3]
    rows = _standardize_rows(mean, variance, count, epsilon)
    statistics = []
    for shape in _box_shapes(build["spaces"]["observation"], build["spaces"]["mask_key"]):
        own, rows = np.split(rows, [math.prod(shape)], axis=1)
        statistics.append(own.reshape(-1, *shape))
    variables[place : place + 3] = statistics


def _standardize_rows(
    mean: np.ndarray, variance: np.ndarray, count: np.ndarray, epsilon: float
) -> np.ndarray:
    gain = 1 / np.sqrt(np.where(variance + epsilon > 0, variance + epsilon, np.inf))
    return np.stack(np.broadcast_arrays(mean, gain, 10, 0, count)).astype(np.float32)


def _box_shapes(space: Config, mask_key: str | None) -> list[list[int]]:
    if space["kind"] == "Box":
        return [space["shape"] or [1]]
    parts = space.get("parts", [])
    if space["kind"] == "Dict":
        parts = [part for key, part in parts if key != mask_key or "parts" in part]
    return [shape for part in parts for shape in _box_shapes(part, mask_key=None)]


def _mark_logged_rows(replay: Config, settings: Config) -> None:
    """Brings up to date what `fit_offline` left in the state of a replay."""
    if "logged" not in replay:
        return
    _, first, size = replay["logged"]
    replay["logged_until"] = first + size
    if settings["n_step"] > 1 and not settings.get("sequence_length"):
        # 0.2.0 summed the rewards of logged rows too. No data set has the checksum -1, so the next
        # `fit_offline` stores its rows again, as single steps.
        replay["logged"] = [-1, first, size]


def _migrate_examples(problems: list[Config]) -> list[Config]:
    """Format 1 knew a problem by its name alone."""
    return [{"owner": None} | examples for examples in problems]


def _migrate_logged_data(state: Config) -> Config:
    lacks_next_mask = _rows_with_invented_masks(state["columns"])
    return state | {"lacks_next_mask": lacks_next_mask, "refused_row": None}


def _rows_with_invented_masks(columns: Config) -> np.ndarray:
    """Marks the rows whose next mask was unknown, where 0.2.0 saved one that allows every action.

    0.2.0 filled in masks only if it was given no `next_action_masks`. It then took each from the
    following row, unless that row was not the following step.
    """
    terminations = columns["terminations"]
    if columns["action_masks"] is None:
        return np.zeros_like(terminations)
    ends = terminations | columns["truncations"]
    ends[-1] = True
    for now, following in zip(columns["observations"], columns["next_observations"], strict=True):
        ends[:-1] |= (following[:-1] != now[1:]).any(axis=tuple(range(1, now.ndim)))
    filled_in = np.roll(columns["action_masks"], -1, axis=0) | ends[:, None]
    if not np.array_equal(columns["next_action_masks"], filled_in):
        return np.zeros_like(terminations)
    return ends & ~terminations


_FROM_FORMAT_1: dict[str, Callable[[Any], Any]] = {
    "agent": _migrate_agent,
    "data set": _migrate_examples,
    "logged data set": _migrate_logged_data,
}


# The configs in a `.keras` file, which Keras reads and hands over one at a time.


def migrate_config(config: Config) -> Config:
    """Returns an agent's config in today's format. One with no version was written by hand."""
    version = config.get("format_version", FORMAT_VERSION)
    require_known_format("This agent", version)
    if version == 1:
        config = _migrate_settings(config)
    return config | {"format_version": FORMAT_VERSION}


def _migrate_settings(settings: Config) -> Config:
    # The class may be a user's, so its settings must tell. 0.1.0 had no `normalize_rewards`, and
    # NAF was its only agent with a target network and without `double`.
    if "normalize_rewards" not in settings and "tau" in settings and "double" not in settings:
        return {"target_noise": 0.0} | settings
    return settings


def migrate_build_config(config: Config) -> Config:
    """Returns an agent's build config in today's format. That of an unbuilt agent is empty."""
    if not config:
        return {}
    # With no `scales_rewards`, 0.1.0 built this agent, even if 0.2.0 saved it again.
    missing = {"scales_rewards": False, "may_fold_returns": False}
    return missing | {"optimized": {}, "shared_layers": {}, "may_join_parts": False} | config


def migrate_compile_config(config: Config) -> Config:
    """Returns an agent's compile config in today's format. It is empty before `compile`."""
    if not config:
        return {}
    return {"overlap": False} | config  # 0.1.0 never learned while it collected.


def migrate_standardize_config(config: Config) -> Config:
    """In 0.2.0 the layer had statistics for each entry of one part of the observation."""
    if "shape" not in config:
        return config
    kept = {name: value for name, value in config.items() if name not in ("part", "shape")}
    return kept | {"axis": list(range(-len(config["shape"]), 0))}


def migrate_asnet_config(config: Config) -> Config:
    """0.1.0 saved each schema's slots, and no digest of its atoms."""
    return {"digests": {}} | config


# Weights in Keras's own layout, which has no version and no config. The default networks of 0.1.0
# lacked the layers `Standardize` and `ReturnScale`, so their files have nothing for those layers.

_LAYERS_OF_CHANGED_NETWORKS: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()
# Under `normalize_observations=True`, format 1 had one `Normalizer` for all the entries. This has
# the layers that stand in its place, each with the number of its first entry.
_OUTSIDE_LAYERS: weakref.WeakKeyDictionary[keras.layers.Layer, int] = weakref.WeakKeyDictionary()


def note_outside_layers(layers: Iterable[keras.layers.Layer]) -> None:
    """Tells `migrate_statistics` which layers come before the networks, in order."""
    start = 0
    for layer in layers:
        _OUTSIDE_LAYERS[layer] = start
        start += math.prod(layer.statistics.shape[1:])


# In format 1, ActorCritic's policy had tanh units for a Box of actions too. This maps the layers
# that standardise for such a policy to its hidden layers.
_HAD_TANH: weakref.WeakKeyDictionary[keras.layers.Layer, list[keras.layers.Layer]] = (
    weakref.WeakKeyDictionary()
)
_GOT_TANH_BACK: weakref.WeakSet[keras.layers.Layer] = weakref.WeakSet()


def has_new_layers(model: keras.Model) -> bool:
    """Whether a file has changed the model's layers since the last call, and so its function."""
    if not _GOT_TANH_BACK:
        return False
    changed = [layer for layer in model.layers if layer in _GOT_TANH_BACK]
    _GOT_TANH_BACK.difference_update(changed)
    return bool(changed)


def note_default_network(model: keras.Model, policy_activation: str | None) -> None:
    """Tells `migrate_statistics` which network some layers are in, since they do not know."""
    is_for_screen = any(layer.name.startswith("conv_2") for layer in model.layers)
    if model.name == "policy_network" and policy_activation == "tanh" and not is_for_screen:
        hidden = [layer for layer in model.layers if layer.name.startswith("hidden_")]
        scaling = [layer for layer in model.layers if getattr(layer, "space", None) is not None]
        _HAD_TANH.update(dict.fromkeys(scaling, hidden))
        return
    has_changed = model.name in ("value_network", "naf_network")
    # In 0.1.0, PPO's had tanh units, except on a screen.
    if model.name == "policy_network" and not is_for_screen:
        activations = [getattr(layer, "activation", None) for layer in model.layers]
        is_normalized = any(layer.name.startswith("norm_") for layer in model.layers)
        has_changed = keras.activations.relu in activations and not is_normalized
    if has_changed:
        _LAYERS_OF_CHANGED_NETWORKS.update(model.layers)


def has_nature_network(store: Any) -> bool:
    """Whether a `store` is of a file that has the Nature network's weights, and nothing else."""
    if getattr(store, "archive", None):
        return False
    items = _items(store)
    shapes = {getattr(item, "shape", None) for item in items.values()}
    return "vars/agent_state" not in items and {(4, 4, 32, 64), (3, 3, 64, 64)} <= shapes


def has_parts_apart(store: Any, joined_shape: tuple[int, ...]) -> bool:
    """Whether a `store` is of a file of weights alone, with no statistics of joined parts."""
    if getattr(store, "archive", None):
        return False
    items = _items(store)
    shapes = {getattr(item, "shape", None) for path, item in items.items() if "standardize" in path}
    return bool(items) and "vars/agent_state" not in items and joined_shape not in shapes


def _items(store: Any) -> dict[str, Any]:
    """Returns every group and array of the file that `store` belongs to, by its path."""
    items: dict[str, Any] = {}
    if hasattr(store, "h5_file"):
        store.h5_file.visititems(items.__setitem__)
    return items


def require_background(store: Any) -> None:
    if not len(store.keys()):
        raise ValueError(
            'These bare weights are not of a network with the encoder "patches". Load them into '
            "a new agent that has the `encoder` that they were trained with. For a screen, that "
            f'of keras_noisy 0.2.0 was "{SCREEN_ENCODER_OF_FORMAT_1}".'
        )


def migrate_blur(store: Any, layer: keras.layers.Layer) -> Any:
    """Returns the saved variables of a `Blur`. If the file has none, they blur nothing."""
    if len(store.keys()):
        return store
    return {str(index): np.eye(weight.shape[0]) for index, weight in enumerate(layer.weights)}


def migrate_statistics(store: Any, layer: keras.layers.Layer) -> Any:
    """Returns the saved variables of a layer that scales.

    If the file has none, they are frozen statistics with which the network acts as it did.
    """
    is_for_returns = type(layer).__name__ == "ReturnScale"
    if layer in _HAD_TANH and _is_format_1(store):
        for hidden in _HAD_TANH[layer]:
            hidden.activation = keras.activations.tanh
            _GOT_TANH_BACK.add(hidden)
    if len(store.keys()):
        space = getattr(layer, "space", None)
        if space is not None and space.dtype != np.float32:  # Only wider inputs read that row.
            return {"0": _without_deviation(np.array(store["0"]))}
        return store
    if layer in _OUTSIDE_LAYERS:
        return {"0": _from_normalizer(store.h5_file["layers/normalizer/vars"], layer)}
    # 0.2.0 had no such layer for a uint8 image either, but it had one for the returns.
    if layer in _LAYERS_OF_CHANGED_NETWORKS and not any("return_scale" in x for x in _items(store)):
        raise ValueError(
            "These bare weights are of a default network of keras_noisy 0.1.0, whose layers "
            "were others. Load the file that the agent itself saved, which has its networks."
        )
    statistics = np.zeros(layer.statistics.shape)
    if is_for_returns:
        statistics[0] = 1  # The scale.
        statistics[2] = -1  # The count. A negative one freezes the statistics.
        return {"0": statistics}
    centre, gain = _fixed_scaling(layer.space)
    statistics[0] = centre
    statistics[1] = gain
    statistics[2] = np.finfo(np.float32).max  # The limit of the outputs.
    statistics[4] = -1  # The count.
    return {"0": statistics}


def _is_format_1(store: Any) -> bool:
    if not len(store.keys()):
        return True
    statistics = np.array(store["0"])
    return not np.array_equal(statistics, _without_deviation(statistics.copy()))


def _from_normalizer(saved: Any, layer: keras.layers.Layer) -> np.ndarray:
    known = layer.statistics.numpy()
    start = _OUTSIDE_LAYERS[layer]
    rows = _standardize_rows(saved["0"][()], saved["1"][()], saved["2"][()], epsilon=0.0)
    own = rows[:, start : start + known[0].size].reshape(known.shape)
    # An archive's state file has been read by now, and knew the epsilon.
    return known if np.array_equal(known[[0, 4]], own[[0, 4]]) else own


def _without_deviation(statistics: np.ndarray) -> np.ndarray:
    """0.2.0 kept the deviation in the row that now has what rounding left out of the centre."""
    is_remainder = np.abs(statistics[3]) <= np.abs(np.spacing(statistics[0]))
    statistics[3] *= is_remainder
    return statistics


def _fixed_scaling(space: Any) -> tuple[Any, Any]:
    """Returns the centre and the gain that a default network without statistics gave a `Box`."""
    if space is None:
        return 0, 1
    if space.dtype == np.uint8 and len(space.shape) > 1:  # Both releases divided an image so.
        return 0, 1 / int(space.high.max())
    # 0.1.0 mapped a range under 1 or over 64 to [-1, 1], unless a bound was past 1,000.
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    width = np.where(np.maximum(-low, high) <= 1000, high - low, 0)
    was_mapped = (width > 0) & ((width < 1) | (width > 64))
    low = np.where(was_mapped, low, -1)
    width = np.where(was_mapped, width, 2)
    return low + width / 2, 2 / width


# Sigma logs.

_SIGMA_COLUMNS_OF_0_1_0 = (
    *("step", "timestamp", "network", "layer", "variable"),
    *("mean_abs", "mean", "std", "min", "max"),
)
_LATER_SIGMA_COLUMNS = ("run", "run_id", "fit_id", "unit")  # 0.2.0 added the first of these.


def missing_sigma_columns(found: Sequence[str]) -> list[str] | None:
    """Returns the columns to add at the end of a sigma log, or `None` if it is no sigma log."""
    if not set(_SIGMA_COLUMNS_OF_0_1_0) <= set(found):
        return None
    return [name for name in _LATER_SIGMA_COLUMNS if name not in found]


def runs_without_ids(steps: np.ndarray, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Splits the rows of a sigma log that have no run id, wherever the step count restarts."""
    if len(np.unique(steps)) == len(steps) and (np.diff(steps) < 0).sum() != 1:
        return [(np.sort(steps), values[np.argsort(steps)])]  # One run, possibly out of order.
    restarts = np.flatnonzero(np.diff(steps) <= 0) + 1
    return list(zip(np.split(steps, restarts), np.split(values, restarts), strict=True))
