"""How the files in `tests/fixtures` are made, and what is recorded of each.

The folder `v1` is from version 0.1.0, and each other from the version that names it. Each release's
own code wrote its files: in a checkout of it, `python -m tests.fixture_recipes FOLDER` writes those
that the folder lacks, and replaces none. `outputs*.json` has what each predicts, and
`actions*.json` what each agent does.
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
from tests.helpers import Random
from tests.layers import models

SMALL = {"hidden_units": 4, "seed": 0}
EARLY = {"learning_starts": 20, "batch_size": 8}
BRIEF = {"batch_size": 4, "rollouts_per_epoch": 1, "batches_per_epoch": 3}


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


def screen_dqn():
    agent = DQN(**EARLY, **SMALL)
    agent.compile(keras.optimizers.SGD(1e-3))  # Adam's state would double the file.
    return agent


def large_screen():
    space = spaces.Box(0, 255, (36, 36), np.uint8)
    return gym.wrappers.TransformObservation(Screen(), lambda x: np.resize(x, (36, 36)), space)


def screens():
    return (np.arange(2 * 36 * 36).reshape(2, 36, 36) % 251).astype(np.uint8)


def grid():
    return Random(spaces.Box(0, 1, (8, 8, 1), bool))


def grids():
    return np.arange(2 * 64).reshape(2, 8, 8, 1) % 5 == 0


MIXED = spaces.Dict(machine=spaces.Discrete(3), power=spaces.Box(0, 50, (1,)))
DIALS = spaces.MultiDiscrete([2, 3])
MANY_PARTS = spaces.Dict({f"sensor_{i}": spaces.Box(-1, 1, (1,)) for i in range(9)})


class Switches(gym.Env):
    """A goal environment of three switches."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.MultiBinary(3), desired_goal=spaces.MultiBinary(3)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.switches, self.goal = self.np_random.integers(2, size=(2, 3), dtype=np.int8)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.switches[action] ^= 1
        self.count += 1
        reward = self.compute_reward(self.switches, self.goal, {})
        return self.observe(), reward, reward == 0, self.count == 4, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def observe(self):
        return {"achieved_goal": self.switches.copy(), "desired_goal": self.goal}


def nim():
    from tests.envs.games import Nim  # Earlier releases lack it.

    return Nim()


def large_units():
    space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), in_large_units, space)
    return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)


def in_large_units(observations):
    return 100 * np.float64(observations) + 500


def folded_dqn():
    """Learns in scaled units, while the user's network goes on taking raw ones."""
    stack = [keras.Input((4,)), kn.layers.NoisyDense(4, "relu", seed=0), layers.Dense(2)]
    return DQN(keras.Sequential(stack), seed=0, **EARLY)


def noisy_asnet():
    network = kn.planning.ASNet(
        domain_path("gripper"), hidden_units=2, proposition_layers=1, seed=0
    )
    return kn.agents.Imitation(kn.layers.add_noise(network), seed=0, **BRIEF)


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape)).reshape(shape)


def first_state(problem):
    observation, _ = problem.env.reset(seed=0)
    return keras.tree.map_structure(lambda leaf: np.asarray(leaf)[None], observation)


def unbounded_pendulum():
    """Declares a torque with no upper bound, which new agents refuse. Pendulum clips it."""
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.action_space = spaces.Box(-2, np.inf, (1,))
    return env


def own_network_dqn():
    stack = [keras.Input((4,)), kn.layers.NoisyDense(4, "relu", seed=0), layers.Dense(2)]
    units = {"normalize_observations": True, "normalize_rewards": True}
    return DQN(keras.Sequential(stack), seed=0, **units, **EARLY)


def balance(observation, info):
    return int(observation[2] + observation[3] > 0)


def cart_problem():
    return kn.Problem("CartPole-v1", balance, name="cart", max_episode_steps=12)


def heuristic_asnet():
    network = kn.planning.ASNet(
        domain_path("gripper"), heuristics=True, hidden_units=2, proposition_layers=1, seed=0
    )
    return kn.agents.Imitation(network, seed=0, **BRIEF)


def gripper():
    return load("gripper", 2)


def heuristic_gripper():
    return load("gripper", 2, heuristics=True)


def cart_log():
    """Returns two episodes of six steps, in CartPole's spaces."""
    env = gym.make("CartPole-v1")
    states = ramp(13, 4)
    return kn.Dataset(
        env.observation_space,
        env.action_space,
        observations=states[:-1],
        actions=np.arange(12) % 2,
        rewards=np.arange(12) / 4,
        next_observations=states[1:],
        terminations=np.arange(12) % 6 == 5,
    )


class Recipe(NamedTuple):
    """An agent, where and how long it trains, and the observations of its recorded outputs."""

    make: Callable[[], Any]
    env: Any = "CartPole-v1"
    observations: Callable[[], Any] = lambda: ramp(3, 4)
    steps: int = 60
    log: Callable[[], Any] | None = None

    def fit(self, agent, steps, **options):
        if isinstance(agent, kn.agents.Imitation):
            agent.fit(self.env(), epochs=1, verbose=0)
        else:
            agent.fit(self.env, steps, verbose=0, **options)

    def outputs(self, agent):
        predictions = keras.tree.flatten(agent.predict(self.observations()))
        return np.concatenate([x.ravel() for x in predictions])

    def actions(self, agent):
        """Returns the greedy action of each observation. A recurrent agent sees them in turn."""
        observations = self.observations()
        if isinstance(observations, dict):
            observations = [{key: column[0] for key, column in observations.items()}]
        elif getattr(agent, "sequence_length", None):
            observations = np.concatenate(observations)
        actions = [agent.act(observation) for observation in observations]
        return np.concatenate([np.ravel(part) for part in keras.tree.flatten(actions)])


def on_pendulum(make, env="Pendulum-v1", steps=60):
    return Recipe(make, env, lambda: ramp(4, 3), steps)


def with_actions(make, space):
    return Recipe(make, lambda: Random(spaces.Box(-1, 1, (4,)), space))


def recurrent(make):
    return Recipe(make, observations=lambda: ramp(2, 3, 4))


PLAIN = Recipe(lambda: DQN(**EARLY, **SMALL))
SHAPED = Recipe(lambda: ShapedDQN(shaping=0.5, **EARLY, **SMALL))
NORMALIZED_RAINBOW = Recipe(
    lambda: Rainbow(learning_starts=20, normalize_observations=True, **SMALL)
)
FRAMES = Recipe(frames_dqn, Screen, lambda: (127 * ramp(2, 32, 32, 2) + 128).astype(np.uint8))

#: The agents that saved themselves, by their path within `tests/fixtures`.
AGENTS = {
    "v1/rainbow.keras": NORMALIZED_RAINBOW,
    "v1/naf.weights.h5": on_pendulum(
        lambda: NAF(learning_starts=20, exploration=kn.exploration.ParameterNoise(), **SMALL)
    ),
    "v1/ppo.keras": Recipe(lambda: PPO(rollout_steps=20, noisy=True, **SMALL)),
    "v1/ppo_gaussian.keras": on_pendulum(lambda: PPO(rollout_steps=20, **SMALL)),
    "v1/ppo_shared.keras": Recipe(shared_ppo),
    "v1/actor_critic.keras": Recipe(lambda: ActorCritic(rollout_steps=10, **SMALL)),
    "v1/dqn_recurrent.keras": recurrent(
        lambda: DQN(sequence_length=3, burn_in=1, **EARLY, **SMALL)
    ),
    "v1/dqn_posterior.keras": Recipe(lambda: PosteriorDQN(**EARLY, **SMALL)),
    "v1/dqn_frames.keras": FRAMES,
    "v1/dqn_subclass.keras": SHAPED,
    "v1/dqn_subclass.weights.h5": SHAPED,
    "v1/asnet_noisy.weights.h5": Recipe(noisy_asnet, gripper, lambda: first_state(gripper())),
    # These two leave every choice to the defaults, which a later version may change.
    "v1/naf_default.keras": on_pendulum(lambda: NAF(hidden_units=4), steps=1020),
    "v1/dqn_default.weights.h5": Recipe(
        lambda: DQN(hidden_units=4), "MountainCar-v0", lambda: ramp(6, 2) / 20, steps=1020
    ),
    "0.2.0/sac.keras": on_pendulum(lambda: SAC(noisy=True, **EARLY, **SMALL)),
    "0.2.0/sac_unbounded.keras": on_pendulum(lambda: SAC(**EARLY, **SMALL), unbounded_pendulum),
    "0.2.0/td3.weights.h5": on_pendulum(lambda: TD3(**EARLY, **SMALL)),
    "0.2.0/naf.weights.h5": on_pendulum(lambda: NAF(**EARLY, **SMALL)),
    "0.2.0/ppo_recurrent.keras": recurrent(
        lambda: PPO(sequence_length=4, rollout_steps=20, **SMALL)
    ),
    "0.2.0/actor_critic.weights.h5": on_pendulum(
        lambda: ActorCritic(rollout_steps=10, baseline="linear", **SMALL)
    ),
    "0.2.0/dqn_standardized.keras": PLAIN,
    "0.2.0/rainbow.weights.h5": Recipe(lambda: Rainbow(**EARLY, **SMALL)),
    "0.2.0/dqn_recurrent.weights.h5": recurrent(
        lambda: DQN(sequence_length=3, replay=kn.replay.Prioritized(50), **EARLY, **SMALL)
    ),
    "0.2.0/dqn_posterior.weights.h5": Recipe(lambda: PosteriorDQN(**EARLY, **SMALL)),
    "0.2.0/dqn_offline.weights.h5": PLAIN._replace(log=cart_log),
    "0.2.0/dqn_own_network.keras": Recipe(own_network_dqn),
    "0.2.0/dqn_subclass.keras": SHAPED,
    "0.2.0/imitation.keras": Recipe(
        lambda: kn.agents.Imitation(learning_rate_steps=[(0, 1e-2), (2, 5e-3)], **BRIEF, **SMALL),
        cart_problem,
    ),
    "0.2.0/asnet.keras": Recipe(
        heuristic_asnet, heuristic_gripper, lambda: first_state(heuristic_gripper())
    ),
    "0.2.0/dqn_screen.weights.h5": Recipe(screen_dqn, large_screen, screens, steps=24),
    # This one is `v1/rainbow.keras`, which 0.2.0 loaded and saved again.
    "0.2.0/rainbow_saved_again.weights.h5": NORMALIZED_RAINBOW,
    "0.2.0/dqn_grid.weights.h5": Recipe(screen_dqn, grid, grids, steps=24),
    "0.3.0/rainbow.weights.h5": Recipe(lambda: Rainbow(**EARLY, **SMALL)),
    "0.3.0/dqn_own_network.keras": Recipe(
        folded_dqn, large_units, lambda: in_large_units(ramp(3, 4))
    ),
    "0.3.0/dqn_grid.weights.h5": Recipe(screen_dqn, grid, grids, steps=24),
    "0.3.0/dqn_patches.keras": Recipe(
        lambda: DQN(augment=True, **EARLY, **SMALL), large_screen, screens, steps=24
    ),
    "0.3.0/ppo_shared_encoder.weights.h5": Recipe(
        lambda: PPO(rollout_steps=12, **SMALL), large_screen, screens, steps=24
    ),
    "0.3.0/ppo_mixed.keras": with_actions(lambda: PPO(rollout_steps=20, **SMALL), MIXED),
    "0.3.0/sac_mixed.weights.h5": with_actions(lambda: SAC(**EARLY, **SMALL), MIXED),
    "0.3.0/dqn_decisions.weights.h5": with_actions(PLAIN.make, DIALS),
    "0.3.0/dqn_hindsight.weights.h5": Recipe(
        PLAIN.make, Switches, lambda: {"achieved_goal": [[0, 1, 0]], "desired_goal": [[1, 1, 0]]}
    ),
    "0.3.0/dqn_many_parts.weights.h5": Recipe(
        PLAIN.make,
        lambda: Random(MANY_PARTS),
        lambda: dict(zip(MANY_PARTS, ramp(9, 1, 1), strict=True)),
    ),
    "0.3.0/dqn_self_play.weights.h5": Recipe(
        PLAIN.make, nim, lambda: {"stones": [5], "action_mask": [[1, 1]]}
    ),
}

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

MIXED_ACTIONS = {"machine": [0, 2, 1], "power": [[0], [12.5], [50]]}
PROBABILITIES = [0.25, 0.5, 1]

#: Written by `keras.saving.save_weights`, which goes around the agent's own method.
KERAS_WEIGHTS = "dqn_by_keras.weights.h5"
#: The folder that `BackupAndRestore` left after two of a fit's three epochs.
BACKUP = "dqn_backup"


def fit_with_backup(agent, folder, *more):
    callbacks = [keras.callbacks.BackupAndRestore(str(folder)), *more]
    PLAIN.fit(agent, PLAIN.steps, steps_per_epoch=20, callbacks=callbacks)


def every_layer():
    flat, image = keras.Input((4,)), keras.Input((3, 3, 4))
    inputs = {"conv": image, "conv1d": image[:, 0], "einsum": image[:, 0]}
    ends = [models.apply(make(), inputs.get(kind, flat)) for kind, make in models.MAKERS.items()]
    return keras.Model([flat, image], layers.concatenate([layers.Flatten()(x) for x in ends]))


def layer_outputs(model):
    return np.ravel(model([np.ones((1, 4)), np.ones((1, 3, 3, 4))]))


def sigma_loggers(folder):
    named = {} if folder.name == "v1" else {"run": "first"}
    logs = [folder / "sigma.csv", f"sqlite:///{folder}/sigma.db"]
    return [kn.callbacks.SigmaLogger(log, **named) for log in logs]


def write_agent(path):
    recipe = AGENTS[f"{path.parent.name}/{path.name}"]
    agent = recipe.make()
    loggers = sigma_loggers(path.parent) if path.name.startswith("rainbow.") else []
    recipe.fit(agent, recipe.steps, steps_per_epoch=recipe.steps // 2, callbacks=loggers)
    if recipe.log:
        agent.fit_offline(recipe.log(), 4, verbose=0)
    if path.suffix == ".keras":
        agent.save(path)
    else:
        agent.save_weights(path)
    if path.name == "imitation.keras":
        agent.save_dataset(path.with_name("imitation_data.h5"))
    return recipe.outputs(agent)


def write_again(path):
    agent = keras.saving.load_model(path.parent.parent / "v1/rainbow.keras")
    agent.save_weights(path)
    return NORMALIZED_RAINBOW.outputs(agent)


def write_network(path):
    """Saves a default network by itself, with the layers that hold its statistics."""
    network = keras.saving.load_model(path.with_name("dqn_standardized.keras")).network
    network.save(path)
    return np.ravel(network(ramp(3, 4)))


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


def write_masked_log(path):
    """Row 1 is truncated, and no mask is given for the state after it."""
    data = kn.Dataset(
        spaces.Box(0, 9, (1,)),
        spaces.Discrete(2),
        observations=[0, 1, 5, 6],
        actions=[0, 1, 0, 1],
        rewards=[1, 2, 3, 4],
        next_observations=[1, 2, 6, 7],
        terminations=[False, False, False, True],
        truncations=[False, True, False, False],
        action_masks=[[1, 0], [0, 1], [1, 1], [0, 1]],
    )
    data.save(path)
    return data.rewards


def write_summed_log(path):
    """Each row sums the rewards of up to three steps."""
    agent = keras.saving.load_model(path.with_name("dqn_standardized.keras"))
    data = kn.Dataset.from_replay(agent)
    data.save(path)
    return data.rewards


def write_mixed_log(path):
    """Has actions of two kinds."""
    data = kn.Dataset(LOGGED_SPACES[0], MIXED, **LOGGED_COLUMNS | {"actions": MIXED_ACTIONS})
    data.save(path)
    return data.rewards


def write_log_with_probabilities(path):
    data = kn.Dataset(*LOGGED_SPACES, **LOGGED_COLUMNS, action_probabilities=PROBABILITIES)
    data.save(path)
    return data.rewards


def writers_for(folder):
    """Returns what writes each file of a folder, and returns the outputs to record."""
    writers = {Path(x).name: write_agent for x in AGENTS if Path(x).parent.name == folder.name}
    writers[KERAS_WEIGHTS] = write_keras_weights
    writers[BACKUP] = write_backup
    writers["layers.keras"] = write_layers
    if folder.name == "0.3.0":
        writers["logged_mixed.h5"] = write_mixed_log
        writers["logged_probabilities.h5"] = write_log_with_probabilities
    if folder.name == "0.2.0":
        writers["rainbow_saved_again.weights.h5"] = write_again
        writers["network.keras"] = write_network
        writers["logged.h5"] = write_logged
        writers["logged_masks.h5"] = write_masked_log
        writers["logged_sums.h5"] = write_summed_log
    return writers


def open_agent(path):
    if path.suffix == ".keras":
        return keras.saving.load_model(path)
    agent = AGENTS[f"{path.parent.name}/{path.name}"].make()
    agent.load_weights(path)
    return agent


def recorded(folder, what):
    """Returns the `"outputs"` or the `"actions"` of each file in a folder."""
    records = {}
    for path in folder.glob(f"{what}*.json"):
        records |= json.loads(path.read_text())
    return records


def record(folder, what, values):
    if values:
        earlier = len(list(folder.glob(f"{what}*.json")))
        name = f"{what}_{earlier + 1}.json" if earlier else f"{what}.json"
        (folder / name).write_text(json.dumps(values) + "\n")


def write(folder):
    outputs = {}
    for name, writer in writers_for(folder).items():
        if not (folder / name).exists():
            outputs[name] = writer(folder / name).tolist()
    record(folder, "outputs", outputs)
    actions = {}
    for name, recipe in AGENTS.items():
        path = folder.parent / name
        if path.parent == folder and path.name not in recorded(folder, "actions"):
            actions[path.name] = recipe.actions(open_agent(path)).tolist()
    record(folder, "actions", actions)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
