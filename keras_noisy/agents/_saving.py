"""An agent's config, and the rules for loading a file whose settings differ from it."""

import json
from typing import Any

import keras
import numpy as np

from keras_noisy._common import configs
from keras_noisy.layers import layers_by_path, share_again, shared_paths
from keras_noisy.saving import FORMAT_VERSION, migrate_config
from keras_noisy.training import ExpectedBackup

#: The arguments that shape a default network, and those that decide any of its layers.
SHAPING = ("hidden_units", "noisy", "dueling")
DECIDE_NETWORKS = {*SHAPING, "normalize_observations", "normalize_rewards"}

_CHOSEN_IF_NONE = (*SHAPING, "exploration", "rollouts_per_epoch", "seed")
_CHOSEN_IF_AUTO = ("normalize_observations", "normalize_rewards", "huber_delta")


def to_config(settings: dict[str, Any]) -> dict[str, Any]:
    config = {name: keras.saving.serialize_keras_object(value) for name, value in settings.items()}
    # Keras would load a layer that two networks share as two layers.
    models = [value for value in settings.values() if isinstance(value, keras.Model)]
    shared = {"shared_layers": shared_paths(*models[:2])} if len(models) > 1 else {}
    return config | shared | {"format_version": FORMAT_VERSION}


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments."""
    config = migrate_config(config)
    del config["format_version"]
    pairs = config.pop("shared_layers", None)
    made = {name: value for name, value in config.items() if isinstance(value, keras.Model)}
    settings = configs.deserialize(config | dict.fromkeys(made)) | made
    if pairs:
        first, second = [name for name, x in settings.items() if isinstance(x, keras.Model)][:2]
        settings[second] = share_again(settings[first], settings[second], pairs)
    return settings


def described(part: Any) -> Any:
    """Returns the class and arguments of an optimizer, a replay or strategies, as JSON values."""

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        try:
            config = value.get_config()
        except (AttributeError, NotImplementedError):
            config = {}
        return {"class": type(value).__name__} | config

    def without_name(config: dict[str, Any]) -> dict[str, Any]:
        """Keras numbers its objects' names in the order in which they were made."""
        return {key: value for key, value in config.items() if key != "name"}

    return json.loads(json.dumps(part, default=describe), object_hook=without_name)


def describe_layers(model: keras.Model) -> list[str]:
    """Returns each layer's class and activation, which equal shapes of weights do not show."""
    texts = []
    for layer in layers_by_path(model).values():
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        texts.append(f"{type(layer).__name__}({activation})")
    return texts


def has_other_layers(model: keras.Model, saved: dict[str, Any]) -> bool:
    """Whether a serialised network has other layers or activations than `model`."""

    def outline(serialized: dict[str, Any]) -> list[Any]:
        layers = serialized["config"].get("layers", [])
        return [(layer["class_name"], layer["config"].get("activation")) for layer in layers]

    return outline(keras.saving.serialize_keras_object(model)) != outline(saved)


def require_backup_of(
    expected: ExpectedBackup,
    contents: dict[str, Any],
    settings: dict[str, Any],
    given: set[str],
    label: str,
) -> None:
    """Refuses a backup that another run wrote. `given` names the settings that the user passed."""
    progress = contents["state"]["progress"]
    if expected.is_own(progress):
        return
    saved = contents["settings"]
    if "fit_description" in progress:
        own = plain_settings(settings)
        differing = {name: x for name, x in saved.items() if own.get(name, x) != x}
    else:  # Nothing describes its `fit`, so only what the user passed now can be held against it.
        differing = {name: x for name, x in differences(saved, settings).items() if name in given}
    if contents["build"]["spaces"]["mask_key"] is None:  # Then no `mask_key` had any effect.
        differing.pop("mask_key", None)
    differing = expected.differences(progress) | differing
    if differing:
        values = ", ".join(f"{name}={value!r:.200}" for name, value in differing.items())
        raise ValueError(
            f"The backup '{label}' is of another run, which had {values}. To finish that run, "
            "repeat it as it was, or pass this file to `load_weights`. Otherwise give each run, "
            "and each `fit` of a program, a `backup_dir` of its own."
        )


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments that JSON can hold, to compare with a file's."""
    settings = {k: list(v) if type(v) is tuple else v for k, v in settings.items()}
    if settings.get("distribution"):
        settings["distribution"] = repr(settings["distribution"])
    if settings["exploration"]:
        settings["exploration"] = [type(strategy).__name__ for strategy in settings["exploration"]]
    plain = bool | int | float | str | None
    return {
        name: value
        for name, value in settings.items()
        if all(isinstance(item, plain) for item in (value if type(value) is list else [value]))
    }


def differences(saved: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved settings that differ from those that an agent was given."""
    own = plain_settings(settings)
    left_open = {name for name in _CHOSEN_IF_NONE if own.get(name) is None}
    left_open |= {name for name in _CHOSEN_IF_AUTO if own.get(name) == "auto"}
    return {k: saved[k] for k, v in own.items() if k not in left_open and saved.get(k, v) != v}


def build_config(contents: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns how to build an agent for a file, whose settings may differ."""
    differing = differences(contents["settings"], settings)
    if "distribution" in differing:
        raise ValueError("Its outputs mean something else.")
    saved_mask = contents["build"]["spaces"]["mask_key"]
    if "mask_key" in differing and saved_mask is not None and settings["mask_key"] is None:
        raise ValueError(f"It learned with the mask {saved_mask!r}.")
    if not differing.keys() & DECIDE_NETWORKS:
        return contents["build"]
    saved = contents["build"]["defaults"]
    parts = {name: saved[name] for name in ("exploration", "replay") if name in saved}
    return contents["build"] | {"defaults": parts}


def saved_optimizer(compile_config: dict[str, Any]) -> keras.Optimizer:
    """Makes a file's optimizer. If Keras cannot, it raises, since its state would be lost."""
    try:
        return configs.deserialize(compile_config["optimizer"])
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "Keras does not know its optimizer, or that optimizer's schedule. First `compile` this "
            "agent with a like optimizer to keep its state, or with any other to start afresh."
        ) from error


def newly_chosen_rate(chosen: dict[str, Any] | None, contents: dict[str, Any]) -> float | None:
    """Returns the rate that the user compiled with, if the saved run had started with another.

    Otherwise the saved rate holds, as callbacks have changed it.
    """
    saved_now = contents["compile"].get("optimizer") or {}
    saved = contents["chosen_optimizer"] or saved_now.get("config", {})
    rate = (chosen or {}).get("learning_rate")
    return rate if isinstance(rate, float) and rate != saved.get("learning_rate") else None


def rearranged(state: dict[str, Any], saved: Any, optimizers: Any, variables: Any) -> Any:
    """Fits a state's optimizer slots to `optimizers`, if other weights were frozen in `saved`."""
    name, values = state["optimizer"]
    if saved == optimizers.coverage(variables) or name != type(optimizers.shown).__name__:
        return state
    if (found := optimizers.matched(values, saved, variables, state["variables"])) is None:
        return state
    return state | {"optimizer": [name, found]}
