"""Every agent class, small, with the environment that the contract test trains it on."""

import keras
import tensorflow as tf

import keras_noisy as kn
from examples.custom_agent import MunchausenDQN
from examples.ddpg import DDPG
from examples.iqn import IQN
from examples.pqn import PQN
from tests.helpers import network, seed_keras

OFF_POLICY = {"learning_starts": 30, "batch_size": 8, "target_update_interval": 7, "seed": 1}
SMALL = OFF_POLICY | {"hidden_units": 8}
ON_POLICY = {"rollout_steps": 32, "hidden_units": 8, "seed": 1}

CASES = {
    "dqn": lambda: kn.agents.DQN(
        network(4, 2, keras.layers.Dropout(0.3)), normalize_observations=True, **OFF_POLICY
    ),
    "rainbow": lambda: kn.agents.Rainbow(**SMALL),
    "recurrent": lambda: kn.agents.DQN(sequence_length=3, burn_in=1, **SMALL),
    "naf": lambda: kn.agents.NAF(exploration=kn.exploration.ParameterNoise(), **SMALL),
    "posterior": lambda: kn.agents.PosteriorDQN(**SMALL),
    "actor-critic": lambda: kn.agents.ActorCritic(noisy=True, baseline="linear", **ON_POLICY),
    "ppo": lambda: kn.agents.PPO(batch_size=16, update_epochs=2, noisy=True, **ON_POLICY),
    "recurrent-ppo": lambda: kn.agents.PPO(
        sequence_length=4, batch_size=16, update_epochs=1, **ON_POLICY
    ),
    "sac": lambda: kn.agents.SAC(noisy=True, **SMALL),
    "td3": lambda: kn.agents.TD3(**SMALL),
    "munchausen": lambda: MunchausenDQN(temperature=0.1, **SMALL),
    "ddpg": lambda: DDPG(target_noise=0.2, policy_delay=2, noisy=True, **SMALL),
    "iqn": lambda: IQN(num_taus=3, **SMALL),
    "pqn": lambda: PQN(batch_size=16, update_epochs=2, **ON_POLICY),
}
ENVS = dict.fromkeys(CASES, "CartPole-v1") | {
    "naf": "Pendulum-v1",
    "ppo": "Pendulum-v1",
    "sac": "Pendulum-v1",
    "td3": "Pendulum-v1",
    "ddpg": "Pendulum-v1",
    "rainbow": "Taxi-v4",
}
#: `make test` holds these to the contract, and the slow tests hold all the others.
QUICK = ("dqn", "ppo", "sac")
FROM_EXAMPLES = ("munchausen", "ddpg", "iqn", "pqn")
#: These run as they do for a user: optimised by Grappler and compiled by XLA. Each family has
#: one. To save time the others run as plain graphs, and a slow test compiles them.
COMPILED = ("dqn", "ppo", "td3", *FROM_EXAMPLES)
#: These are exported in every format, and meet the stock callbacks as new agents.
THOROUGH = ("dqn", "ppo")
FIRST_STEPS = 101
SECOND_STEPS = 77


def make(name):
    seed_keras()
    agent = CASES[name]()
    if name not in COMPILED:
        agent.compile(jit_compile=False)
    return agent


def train(agent, name, steps, **arguments):
    """Every process trains through this, since Grappler changes the last bits."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": name not in COMPILED})
    return agent.fit(ENVS[name], steps, num_envs=2, steps_per_epoch=50, verbose=0, **arguments)
