"""Writes an agent to a file and reads it back. Both formats hold the same HDF5 state."""

import contextlib
import functools
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import keras
import numpy as np

from keras_noisy.agents._model import FORMAT_VERSION
from keras_noisy.runtime._atomic import atomic_path
from keras_noisy.runtime._interrupts import uninterrupted
from keras_noisy.runtime._state_file import read_state, write_state

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

#: The name of the state among the assets of a `.keras` file.
ASSET = "agent.h5"

_KIND = "agent"
_SHAPING = ("hidden_units", "noisy", "dueling")
_CHOSEN_IF_NONE = (*_SHAPING, "exploration", "seed")
_Method = TypeVar("_Method", bound=Callable[..., Any])


@contextlib.contextmanager
def writing(path: Any, suffix: str, overwrite: bool) -> Iterator[Path]:
    if not os.fspath(path).endswith(suffix):
        raise ValueError(f"The file's name must end in `{suffix}`. Received: {path}")
    if not overwrite and os.path.exists(path):
        raise FileExistsError(f"'{path}' exists, and `overwrite` is false.")
    with atomic_path(path) as partial:
        yield partial


def takes_path(method: _Method) -> _Method:
    """Lets `path=` stand for `filepath=`, which is the name that Keras's callbacks use."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **{"filepath" if k == "path" else k: v for k, v in kwargs.items()})

    return cast(_Method, call)


def write(agent: "Agent", path: str | Path, include_replay: bool) -> None:
    state = _borrow_state(agent)
    if not include_replay:
        state.pop("replay", None)
    contents = {
        "class": type(agent).__name__,
        "settings": _plain_settings(agent),
        "build": agent.get_build_config(),
        "compile": {},
        "state": state,
    }
    with contextlib.suppress(NotImplementedError):  # A learning-rate schedule with no config.
        contents["compile"] = agent.get_compile_config()
    write_state(path, _KIND, FORMAT_VERSION, contents)


def read(path: Any) -> dict[str, Any]:
    if not os.fspath(path).endswith(".keras"):
        return read_state(path, _KIND, FORMAT_VERSION)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"assets/{ASSET}") as stream:
            return read_state(stream, _KIND, FORMAT_VERSION, label=str(path))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"Cannot read '{path}': it is truncated or damaged, or is not a keras_noisy agent file."
        ) from error


def restore(agent: "Agent", contents: dict[str, Any], label: Any) -> None:
    """Builds and compiles `agent` as the file says, where it is not yet, and gives it the state."""
    saved, own = contents["settings"], _plain_settings(agent)
    left_open = {name for name in _CHOSEN_IF_NONE if own.get(name) is None}
    differing = {k: saved[k] for k, v in own.items() if k not in left_open and saved.get(k, v) != v}
    before = _borrow_state(agent) if agent.built else None
    counters = agent._counters()
    with uninterrupted():
        try:
            with agent._all_or_nothing():
                if "distribution" in differing:
                    raise ValueError("Its outputs mean something else.")
                build = dict(contents["build"])
                if differing.keys() & set(_SHAPING):
                    build["defaults"] = {}
                # An optimizer cannot be unbuilt, so it waits until the file is known to fit.
                compiled, agent.compiled = agent.compiled, False
                agent.build_from_config(build)
                agent._check_state(contents["state"])
                agent.compiled = compiled
                if contents["compile"] and not compiled:
                    agent.compile_from_config(contents["compile"])
                agent._build_optimizer()
                agent.set_state(contents["state"])
        except (KeyError, TypeError, ValueError) as error:
            agent._set_counters(counters) if before is None else agent.set_state(before)
            raise ValueError(
                f"'{label}' holds a {contents['class']} that does not fit this "
                f"{type(agent).__name__}, which is left as it was: {error}"
                + (f" It was saved with {differing}." if differing else "")
            ) from error
    differing.pop("seed", None)
    if differing:
        message = f"'{label}' was saved with {differing}. This agent keeps its own settings."
        warnings.warn(message, stacklevel=3)


def _borrow_state(agent: "Agent") -> dict[str, Any]:
    """Returns the state without copying the replay. It is good until the agent trains again."""
    agent._lends_state = True
    try:
        return agent.get_state()
    finally:
        agent._lends_state = False


def values_of(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def fit_together(variables: list[keras.Variable], values: list[np.ndarray]) -> bool:
    return [tuple(variable.shape) for variable in variables] == [value.shape for value in values]


def assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _plain_settings(agent: "Agent") -> dict[str, Any]:
    """Returns the constructor's arguments that JSON can hold, to compare with a file's."""
    settings = {k: list(v) if type(v) is tuple else v for k, v in agent._settings.items()}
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
