"""Says what arrives in a worker where something that it gets refers to an agent.

A worker gets a policy. That policy calls the algorithm's hooks, such as `decide`, and a hook may
read the settings, the networks and a subclass's own attributes from `self`. So `self` arrives as
an agent that can act, and has nothing to train with. An agent that teaches arrives in the same way.
"""

import dataclasses
from typing import Any

from keras_noisy.acting import UserActors
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._compilation import Compilation
from keras_noisy.agents._settings import ConstructorCall, Settings
from keras_noisy.distributed import attributes_for_worker
from keras_noisy.feeds import Feed
from keras_noisy.layers import attributes
from keras_noisy.training import RunLock


@attributes_for_worker.register
def _acting_attributes(agent: Agent) -> dict[str, Any]:
    settings = _without_replay(agent._settings)
    found = attributes(agent) | {
        "_settings": settings,
        "_constructor_call": settings.call,
        "_compilation": Compilation(agent._compilation.options),
        "_run_lock": RunLock(),
        "optimizer": None,
        "compiled": False,
    }
    if "replay" in settings.values:
        found["replay"] = None
    parts = agent._parts
    if parts is not None:
        actors = UserActors(parts.policies, parts.strategies, agent._streams.act)
        found["_parts"] = dataclasses.replace(parts, feed=Feed(), user_actors=actors)
    return found


def _without_replay(settings: Settings) -> Settings:
    settings = settings.copy()
    settings.call = ConstructorCall(settings.call.agent_class, by_position=(), by_name={})
    if "replay" in settings.values:
        settings.values["replay"] = None
        settings.resolved.pop("replay", None)
    return settings
