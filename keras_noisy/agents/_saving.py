"""Gathers what an agent's files hold. The package `saving` writes them."""

import contextlib
import contextvars
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from keras_noisy import saving
from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.agents._build import overrides
from keras_noisy.agents._state import State, without_replay
from keras_noisy.exploration import require_savable

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

# Keras passes no arguments on to `save_assets`, so this names the agent whose `save` is running.
_BEING_SAVED: contextvars.ContextVar["Agent | None"] = contextvars.ContextVar(
    "being_saved", default=None
)


def save(agent: "Agent", filepath: PathLike, overwrite: bool, include_replay: bool) -> None:
    include_replay = checks.truth("include_replay", include_replay)
    with saving.writing(filepath, ".keras", overwrite) as partial:
        context = contextvars.copy_context()
        context.run(_BEING_SAVED.set, agent)
        context.run(keras.saving.save_model, agent, str(partial))
        if agent.built:
            saving.add_asset(partial, _contents(agent, include_replay))


def save_weights(agent: "Agent", filepath: PathLike, overwrite: bool, include_replay: bool) -> None:
    include_replay = checks.truth("include_replay", include_replay)
    with saving.writing(filepath, ".weights.h5", overwrite) as partial:
        saving.write_agent(partial, _contents(agent, include_replay))


def save_as_asset(agent: "Agent", folder: str) -> None:
    """Adds the state to an archive that `keras.saving.save_model` is writing."""
    for strategy in agent.exploration or ():
        require_savable(strategy)
    if agent.built and _BEING_SAVED.get() is not agent:  # `save` adds the state itself.
        saving.write_agent(Path(folder, saving.ASSET), _contents(agent, include_replay=True))


def save_as_variable(agent: "Agent", store: Any) -> None:
    """Adds the state to a file that `keras.saving.save_weights` is writing, which has no assets."""
    is_archive = _BEING_SAVED.get() is not None or getattr(store, "archive", None)
    if agent.built and not is_archive:
        saving.embed(store, _contents(agent, include_replay=True))


def borrowed_state(agent: "Agent") -> State:
    """Returns `get_state()`, if possible with no copy of the replay. Training invalidates it."""
    if overrides(agent, "get_state"):  # A subclass has added its own keys.
        return agent.get_state()
    return agent._state().get(copy=False)


def _contents(agent: "Agent", include_replay: bool) -> saving.Contents:
    state = borrowed_state(agent)
    compile_config = {}
    with contextlib.suppress(NotImplementedError):  # A learning-rate schedule may have no config.
        compile_config = agent.get_compile_config()
    return {
        "class": type(agent).__name__,
        "build": agent.get_build_config(),
        "compile": compile_config,
        "settings": agent._settings.plain(),
        "other_settings": agent._settings.other_configs(),
        "chosen_optimizer": agent._compilation.chosen_optimizer,
        "run_id": agent._progress.run_id,
        "state": state if include_replay else without_replay(state),
    }
