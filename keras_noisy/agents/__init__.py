"""Agents: Keras models that learn from a Gymnasium environment with `fit`."""

from keras_noisy.agents import _for_workers  # It registers how an agent travels to a worker.
from keras_noisy.agents._actor_critic import ActorCritic
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._distributions import CategoricalValues, QuantileValues
from keras_noisy.agents._dqn import DQN
from keras_noisy.agents._imitation import Imitation
from keras_noisy.agents._naf import NAF
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._on_policy import OnPolicyAgent
from keras_noisy.agents._posterior_dqn import PosteriorDQN
from keras_noisy.agents._ppo import PPO
from keras_noisy.agents._rainbow import Rainbow
from keras_noisy.agents._random_shift import RandomShift
from keras_noisy.agents._sac import SAC
from keras_noisy.agents._summary import Summary
from keras_noisy.agents._supervised import SupervisedAgent
from keras_noisy.agents._td3 import TD3
from keras_noisy.learning import AddOn, DecayingAdam, Objective, Step
from keras_noisy.networks import Builder, Target

__all__ = [
    "DQN",
    "NAF",
    "PPO",
    "SAC",
    "TD3",
    "ActorCritic",
    "AddOn",
    "Agent",
    "Builder",
    "CategoricalValues",
    "DecayingAdam",
    "Imitation",
    "Objective",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "PosteriorDQN",
    "QuantileValues",
    "Rainbow",
    "RandomShift",
    "Step",
    "SupervisedAgent",
    "Target",
]


def __dir__() -> list[str]:
    return __all__
