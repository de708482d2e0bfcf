"""Lets a new agent take an earlier release's weights for a screen, in Keras's own layout.

Such a file has no config, and Keras reads it layer by layer. It first calls `load_own_variables`
of the agent or of the network, and there the agent is built again with the file's encoder.
"""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import keras

from keras_noisy import saving
from keras_noisy.agents._settings import SAVED_WHOLE
from keras_noisy.learning import unbuilt_copy

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

_OWNERS: weakref.WeakKeyDictionary[keras.Model, weakref.ref["Agent"]] = weakref.WeakKeyDictionary()


def watch_networks(agent: "Agent") -> None:
    """Makes the `load_weights` of each default network ask the agent first."""
    if _has_default_encoder(agent):
        for network in agent._settings.default_networks().values():
            _OWNERS[network] = weakref.ref(agent)
            vars(network)["load_own_variables"] = functools.partial(_load_network, network)


def rebuild_for_agent_file(agent: "Agent", store: Any) -> None:
    """Prepares for a file from `keras.saving.save_weights(agent)` that holds no state."""
    is_named = agent._settings.values["encoder"] == saving.SCREEN_ENCODER_OF_FORMAT_1
    differs = _has_default_encoder(agent) or (is_named and agent._settings.shared_layers())
    if agent.built and differs and saving.has_nature_network(store):
        _rebuild(agent)


def _has_default_encoder(agent: "Agent") -> bool:
    settings = agent._settings
    is_open = settings.values["encoder"] is None and bool(settings.default_networks())
    return is_open and agent.has_screen


def _load_network(network: keras.Model, store: Any) -> None:
    agent = _OWNERS[network]() if network in _OWNERS else None
    # An agent that has learned would lose its other networks.
    if agent is not None and not agent.updates and saving.has_nature_network(store):
        names = [name for name, x in agent._settings.default_networks().items() if x is network]
        if names and _has_default_encoder(agent):
            _rebuild(agent)
            # Keras goes on with this object, and the user may hold it.
            vars(network).clear()
            vars(network).update(vars(agent._settings.resolved[names[0]]))
    keras.Model.load_own_variables(network, store)


def _rebuild(agent: "Agent") -> None:
    agent._run_lock.require_between_episodes("load_weights")
    spaces = agent._built_parts().spaces
    config = agent.get_build_config()
    defaults = {name: value for name, value in config["defaults"].items() if name in SAVED_WHOLE}
    with agent._undone_on_error():
        agent._settings = agent._settings.copy()
        agent._settings.resolved = {}
        agent._unbuild()
        if agent.optimizer is not None:
            agent.optimizer = unbuilt_copy(agent.optimizer)
        agent._settings.values["encoder"] = saving.SCREEN_ENCODER_OF_FORMAT_1
        agent._build(spaces, saved=config | {"defaults": defaults, "shared_layers": {}})
