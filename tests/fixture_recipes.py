"""How the files in `tests/fixtures` are made, and what is recorded of each.

`python -m tests.fixture_recipes FOLDER` writes those that the folder lacks, and replaces none. The
folder `v1` is from version 0.1.0, and `0.2.0` has what that version added to the same format.
"""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import keras
import numpy as np
from gymnasium import spaces
from keras import layers, ops

import keras_noisy as kn
from examples.pddl.generators import domain_path, load
from keras_noisy.agents import DQN, NAF, PPO, SAC, TD3, ActorCritic, PosteriorDQN, Rainbow
from tests.layers import models

SMALL = {"hidden_units": 4, "seed": 0}
EARLY = {"learning_starts": 20, "batch_size": 8}


class Screen(gym.Env):
    """Shows its last two frames, each of the smallest size that a replay shares."""

    observation_space = spaces.Box(0, 255, (32, 32, 2), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), float(action), self.count == 5, False, {}

    def observe(self):
        times = np.array([self.count, self.count + 1])
        return ((np.arange(1024).reshape(32, 32, 1) + 40 * times) % 251).astype(np.uint8)


@keras.saving.register_keras_serializable("fixtures")
class ShapedDQN(DQN):
    """A user's agent, with an argument, a trained layer and a piece of state of its own."""

    def __init__(self, network=None, *, shaping=1.0, **kwargs):
        super().__init__(network, **kwargs)
        self.shaping, self.fits = shaping, 0
        self.reward_model = layers.Dense(1, kernel_initializer="zeros", name="reward_model")
        self.reward_model.build((None, 4))

    def compute_td_loss(self, batch, online, target):
        loss, priority = super().compute_td_loss(batch, online, target)
        error = self.reward_model(batch.observation)[:, 0] - batch.reward
        return loss + self.shaping * ops.square(error), priority

    def fit(self, *args, **kwargs):
        self.fits += 1
        return super().fit(*args, **kwargs)

    def get_config(self):
        return super().get_config() | {"shaping": self.shaping}

    def get_state(self):
        return super().get_state() | {"fits": self.fits}

    def set_state(self, state):
        super().set_state(state)
        self.fits = state["fits"]


def shared_ppo():
    inputs = keras.Input((4,))
    trunk = layers.Dense(4, "tanh", name="trunk")(inputs)
    policy, value = (keras.Model(inputs, layers.Dense(size)(trunk)) for size in (2, 1))
    return PPO(policy, value, rollout_steps=20, seed=0)


def frames_dqn():
    stack = [layers.AveragePooling2D(16), layers.Flatten(), layers.Dense(2)]
    return DQN(keras.Sequential([keras.Input((32, 32, 2)), *stack]), seed=0, **EARLY)


def noisy_asnet():
    network = kn.planning.ASNet(
        domain_path("gripper"), hidden_units=2, proposition_layers=1, seed=0
    )
    return kn.agents.Imitation(
        kn.layers.add_noise(network),
        batch_size=4,
        rollouts_per_epoch=1,
        batches_per_epoch=3,
        seed=0,
    )


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape)).reshape(shape)


def gripper_state():
    observation, _ = load("gripper", 2).env.reset(seed=0)
    return keras.tree.map_structure(lambda leaf: np.asarray(leaf)[None], observation)


class Recipe(NamedTuple):
    """An agent, where and how long it trains, and the observations of its recorded outputs."""

    make: Callable[[], Any]
    env: Any = "CartPole-v1"
    observations: Callable[[], Any] = lambda: ramp(3, 4)
    steps: int = 60

    def fit(self, agent, steps, **options):
        if isinstance(agent, kn.agents.Imitation):
            agent.fit(self.env(), epochs=1, verbose=0)
        else:
            agent.fit(self.env, steps, verbose=0, **options)

    def outputs(self, agent):
        predictions = keras.tree.flatten(agent.predict(self.observations()))
        return np.concatenate([x.ravel() for x in predictions])


PENDULUM = "Pendulum-v1", lambda: ramp(4, 3)
AGENTS = {
    "rainbow.keras": Recipe(
        lambda: Rainbow(learning_starts=20, normalize_observations=True, **SMALL)
    ),
    "naf.weights.h5": Recipe(
        lambda: NAF(learning_starts=20, exploration=kn.exploration.ParameterNoise(), **SMALL),
        *PENDULUM,
    ),
    "ppo.keras": Recipe(lambda: PPO(rollout_steps=20, noisy=True, **SMALL)),
    "ppo_gaussian.keras": Recipe(lambda: PPO(rollout_steps=20, **SMALL), *PENDULUM),
    "ppo_shared.keras": Recipe(shared_ppo),
    "actor_critic.keras": Recipe(lambda: ActorCritic(rollout_steps=10, **SMALL)),
    "dqn_recurrent.keras": Recipe(
        lambda: DQN(sequence_length=3, burn_in=1, **EARLY, **SMALL),
        observations=lambda: ramp(2, 3, 4),
    ),
    "dqn_posterior.keras": Recipe(lambda: PosteriorDQN(**EARLY, **SMALL)),
    "dqn_frames.keras": Recipe(
        frames_dqn, Screen, lambda: (127 * ramp(2, 32, 32, 2) + 128).astype(np.uint8)
    ),
    "dqn_subclass.keras": Recipe(lambda: ShapedDQN(shaping=0.5, **EARLY, **SMALL)),
    "dqn_subclass.weights.h5": Recipe(lambda: ShapedDQN(shaping=0.5, **EARLY, **SMALL)),
    "asnet_noisy.weights.h5": Recipe(noisy_asnet, lambda: load("gripper", 2), gripper_state),
    # These two leave every choice to the defaults, which a later version may change.
    "naf_default.keras": Recipe(lambda: NAF(hidden_units=4), *PENDULUM, steps=1020),
    "dqn_default.weights.h5": Recipe(
        lambda: DQN(hidden_units=4), "MountainCar-v0", lambda: ramp(6, 2) / 20, steps=1020
    ),
}


def unbounded_pendulum():
    """Declares a torque with no upper bound, which new agents refuse. Pendulum clips it."""
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.action_space = spaces.Box(-2, np.inf, (1,))
    return env


NEWER_AGENTS = {
    "sac.keras": Recipe(lambda: SAC(noisy=True, **EARLY, **SMALL), *PENDULUM),
    "td3.weights.h5": Recipe(lambda: TD3(**EARLY, **SMALL), *PENDULUM),
    "ppo_recurrent.keras": Recipe(
        lambda: PPO(sequence_length=4, rollout_steps=20, **SMALL),
        observations=lambda: ramp(2, 3, 4),
    ),
    "dqn_standardized.keras": Recipe(lambda: DQN(**EARLY, **SMALL)),
    "sac_unbounded.keras": Recipe(lambda: SAC(**EARLY, **SMALL), unbounded_pendulum, PENDULUM[1]),
}

LOGGED = "logged.h5"
LOGGED_SPACES = (
    spaces.Dict(level=spaces.Box(-np.inf, np.inf, (2,)), valve=spaces.Discrete(3, start=1)),
    spaces.Discrete(2),
)
LOGGED_COLUMNS = {
    "observations": {"level": [[0, 1], [2, 3], [4, 5]], "valve": [1, 2, 3]},
    "actions": [0, 1, 1],
    "rewards": [0.5, -1, 2],
    "next_observations": {"level": [[2, 3], [4, 5], [6, 7]], "valve": [2, 3, 1]},
    "terminations": [False, True, False],
    "truncations": [False, False, True],
}

#: Written by `keras.saving.save_weights`, which goes around the agent's own method.
KERAS_WEIGHTS = "dqn_by_keras.weights.h5"
#: The folder that `BackupAndRestore` left after two of a fit's three epochs.
BACKUP = "dqn_backup"
PLAIN = Recipe(lambda: DQN(**EARLY, **SMALL))


def fit_with_backup(agent, folder, *more):
    callbacks = [keras.callbacks.BackupAndRestore(str(folder)), *more]
    PLAIN.fit(agent, PLAIN.steps, steps_per_epoch=20, callbacks=callbacks)


def every_layer():
    flat, image = keras.Input((4,)), keras.Input((3, 3, 4))
    ends = [
        models.apply(make(), image if k == "conv" else flat) for k, make in models.MAKERS.items()
    ]
    return keras.Model([flat, image], layers.concatenate([layers.Flatten()(x) for x in ends]))


def layer_outputs(model):
    return np.ravel(model([np.ones((1, 4)), np.ones((1, 3, 3, 4))]))


def write_agent(path):
    recipe, logs = (
        (AGENTS | NEWER_AGENTS)[path.name],
        [path.parent / "sigma.csv", f"sqlite:///{path.parent}/sigma.db"],
    )
    loggers = [kn.callbacks.SigmaLogger(log) for log in logs if path.name == "rainbow.keras"]
    agent = recipe.make()
    recipe.fit(agent, recipe.steps, steps_per_epoch=recipe.steps // 2, callbacks=loggers)
    (agent.save if path.suffix == ".keras" else agent.save_weights)(path)
    return recipe.outputs(agent)


def write_keras_weights(path):
    agent = PLAIN.make()
    PLAIN.fit(agent, PLAIN.steps)
    keras.saving.save_weights(agent, path)
    return PLAIN.outputs(agent)


def write_backup(path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    agent = PLAIN.make()
    with contextlib.suppress(KeyboardInterrupt):
        fit_with_backup(agent, path, keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    return PLAIN.outputs(agent)


def write_layers(path):
    model = every_layer()
    model.save(path)
    return layer_outputs(model)


def write_logged(path):
    data = kn.Dataset(*LOGGED_SPACES, **LOGGED_COLUMNS)
    data.save(path)
    return data.rewards


def write(folder):
    writers = dict.fromkeys(AGENTS, write_agent)
    writers |= {KERAS_WEIGHTS: write_keras_weights, BACKUP: write_backup}
    writers |= {"layers.keras": write_layers}
    if folder.name != "v1":
        writers = dict.fromkeys(NEWER_AGENTS, write_agent) | {LOGGED: write_logged}
    missing = [name for name in writers if not (folder / name).exists()]
    outputs = {name: writers[name](folder / name).tolist() for name in missing}
    if outputs:
        earlier = len(list(folder.glob("outputs*.json")))
        name = f"outputs_{earlier + 1}.json" if earlier else "outputs.json"
        (folder / name).write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
