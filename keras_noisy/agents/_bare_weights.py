"""Lets a new agent take an earlier release's weights, in Keras's own layout.

The default network has changed for a screen, and for an observation of many parts. Such a file has
no config, and Keras reads it layer by layer. It first calls `load_own_variables` of the agent or of
the network, and there the agent is built again with the file's layers.
"""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import keras

from keras_noisy import saving
from keras_noisy.agents._settings import SAVED_WHOLE
from keras_noisy.layers import Standardize, is_graph_model
from keras_noisy.learning import unbuilt_copy
from keras_noisy.networks import JOINED_INPUT, has_screen, layers_of

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

_OWNERS: weakref.WeakKeyDictionary[keras.Model, weakref.ref["Agent"]] = weakref.WeakKeyDictionary()


def watch_networks(agent: "Agent") -> None:
    """Makes the `load_weights` of each default network ask the agent first."""
    if _has_default_encoder(agent) or _joined_shape(agent):
        for network in agent._settings.default_networks().values():
            _OWNERS[network] = weakref.ref(agent)
            vars(network)["load_own_variables"] = functools.partial(_load_network, network)


def rebuild_for_agent_file(agent: "Agent", store: Any) -> None:
    """Prepares for a file from `keras.saving.save_weights(agent)` that holds no state."""
    is_named = agent._settings.values["encoder"] == saving.SCREEN_ENCODER_OF_FORMAT_1
    differs = _has_default_encoder(agent) or (is_named and agent._settings.shared_layers())
    if not agent.built:
        return
    if (differs and saving.has_nature_network(store)) or _has_parts_apart(agent, store):
        _rebuild(agent)


def _joined_shape(agent: "Agent") -> tuple[int, ...] | None:
    """Returns the shape of the statistics, if a default network has one set for several parts."""
    for network in agent._settings.default_networks().values():
        scaling = layers_of(Standardize, network)
        if scaling and is_graph_model(network) and network.inputs[0].name.startswith(JOINED_INPUT):
            return tuple(scaling[0].statistics.shape)
    return None


def _has_parts_apart(agent: "Agent", store: Any) -> bool:
    shape = _joined_shape(agent)
    return shape is not None and saving.has_parts_apart(store, shape)


def _has_default_encoder(agent: "Agent") -> bool:
    settings = agent._settings
    is_open = settings.values["encoder"] is None and bool(settings.default_networks())
    spaces = agent.known_spaces
    return is_open and spaces is not None and has_screen(spaces)


def _load_network(network: keras.Model, store: Any) -> None:
    agent = _OWNERS[network]() if network in _OWNERS else None
    # An agent that has learned would lose its other networks.
    if agent is not None and not agent.updates:
        names = [name for name, x in agent._settings.default_networks().items() if x is network]
        has_other_encoder = _has_default_encoder(agent) and saving.has_nature_network(store)
        if names and (has_other_encoder or _has_parts_apart(agent, store)):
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
        if has_screen(spaces):
            agent._settings.values["encoder"] = saving.SCREEN_ENCODER_OF_FORMAT_1
        earlier = {"defaults": defaults, "shared_layers": {}, "may_join_parts": False}
        agent._build(spaces, saved=config | earlier)
