"""An agent's config and its files. Both formats hold the same HDF5 state."""

import contextlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_noisy._common import checks, configs, paths
from keras_noisy.layers import share_again, shared_paths
from keras_noisy.runtime import (
    DamagedFileError,
    atomic_path,
    newer_format_error,
    read_state,
    write_state,
)

#: Of `.keras` and `.weights.h5` files alike. Read docs/architecture.md before changing them.
FORMAT_VERSION = 1
#: The name of the state among the assets of a `.keras` file.
ASSET = "agent.h5"

_KIND = "agent"
_SHAPING = ("hidden_units", "noisy", "dueling")
_CHOSEN_IF_NONE = (*_SHAPING, "exploration", "rollouts_per_epoch", "seed")
_CHOSEN_IF_AUTO = ("normalize_observations", "normalize_rewards", "huber_delta")


def to_config(settings: dict[str, Any]) -> dict[str, Any]:
    config = {name: keras.saving.serialize_keras_object(value) for name, value in settings.items()}
    # Keras would load a layer that two networks share as two layers.
    models = [value for value in settings.values() if isinstance(value, keras.Model)]
    shared = {"shared_layers": shared_paths(*models[:2])} if len(models) > 1 else {}
    return config | shared | {"format_version": FORMAT_VERSION}


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments."""
    config = dict(config)
    version, pairs = config.pop("format_version", 0), config.pop("shared_layers", None)
    if version > FORMAT_VERSION:
        raise newer_format_error("This agent", version, FORMAT_VERSION)
    made = {name: value for name, value in config.items() if isinstance(value, keras.Model)}
    settings = configs.deserialize(config | dict.fromkeys(made)) | made
    if pairs:
        first, second = [name for name, x in settings.items() if isinstance(x, keras.Model)][:2]
        settings[second] = share_again(settings[first], settings[second], pairs)
    return settings


#: `filepath` is the name that Keras's callbacks use.
takes_path = checks.also_named(filepath="path")


@contextlib.contextmanager
def writing(path: Any, suffix: str, overwrite: bool) -> Iterator[Path]:
    if not os.fspath(path).endswith(suffix):
        raise ValueError(f"The file's name must end in `{suffix}`. Received: {path}")
    if not checks.truth("overwrite", overwrite) and tf.io.gfile.exists(paths.resolve(path)):
        raise FileExistsError(f"'{path}' exists, and `overwrite` is false.")
    with atomic_path(path) as partial:
        yield partial


def write(path: str | Path, contents: dict[str, Any]) -> None:
    write_state(path, _KIND, FORMAT_VERSION, contents)


def add_asset(archive: Path, write: Callable[[Path], None]) -> None:
    """Adds the state to a `.keras` file. Keras would stage it where a kill leaves it for good."""
    write(asset := archive.with_name(ASSET))
    with zipfile.ZipFile(archive, "a") as opened:
        opened.write(asset, f"assets/{ASSET}")
    asset.unlink()


def read(path: Any) -> dict[str, Any]:
    if not os.fspath(path).endswith(".keras"):
        return read_state(path, _KIND, FORMAT_VERSION)
    try:
        with (
            paths.local_copy(path) as local,
            zipfile.ZipFile(local) as archive,
            archive.open(f"assets/{ASSET}") as stream,
        ):
            return read_state(stream, _KIND, FORMAT_VERSION, label=str(path))
    except (zipfile.BadZipFile, KeyError) as error:
        raise DamagedFileError(
            f"Cannot read '{path}': it is truncated or damaged, or is not a keras_noisy agent file."
        ) from error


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
    shaping = {*_SHAPING, "normalize_observations", "normalize_rewards"}
    return contents["build"] | ({"defaults": {}} if differing.keys() & shaping else {})


def can_compile(config: dict[str, Any]) -> bool:
    """Whether a file has a compile config that Keras can rebuild. If Keras cannot, it warns."""
    try:
        configs.deserialize(config)
    except (ImportError, TypeError, ValueError):
        warnings.warn(
            "The saved optimizer is skipped, since Keras does not know it or its schedule. To "
            "keep its state, `compile` the agent with such an optimizer before loading.",
            stacklevel=5,
        )
        return False
    return bool(config)


def rearranged(state: dict[str, Any], saved: Any, optimizers: Any, variables: Any) -> Any:
    """Fits a state's optimizer slots to `optimizers`, if other weights were frozen in `saved`."""
    name, values = state["optimizer"]
    if saved == optimizers.layout(variables) or name != type(optimizers.shown).__name__:
        return state
    if (found := optimizers.matched(values, saved, variables, state["variables"])) is None:
        return state
    if found[1]:
        message = f"{found[1]} weights were frozen in the file, and have no optimizer state."
        warnings.warn(message, stacklevel=5)
    return state | {"optimizer": [name, found[0]]}
