"""The rows of speed.py, and a process that times one library on them.

It prints its start-up time. Given the name of a row, it builds and warms up, and prints that
time. Given a number, it trains for at least so many seconds, and prints its speed and its updates
for each step.
"""

import importlib
import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

STARTED = time.perf_counter()


class Row(NamedTuple):
    """Every library makes `updates` updates after each `period` steps."""

    agent: str
    width: int
    batch_size: int
    updates: int
    period: int
    #: The steps of the first call. Later ones are a multiple that fills the turn.
    steps: int = 1024
    env: str = "CartPole-v1"
    peers: tuple[str, ...] = ("sb3", "sbx")


ROWS = {
    "dqn-64-16/64": Row("dqn", 64, 32, 16, 64),
    "dqn-64-64/64": Row("dqn", 64, 64, 64, 64),
    "dqn-256-128/256": Row("dqn", 256, 64, 128, 256),
    "dqn-64-1/4": Row("dqn", 64, 32, 1, 4),
    "noisy-dueling": Row("noisy", 64, 64, 32, 64),
    "rainbow": Row("rainbow", 64, 64, 32, 64),
    "naf": Row("naf", 64, 64, 64, 64, 256, "Pendulum-v1"),
    "sac-64": Row("sac", 64, 128, 64, 64, 128, "Pendulum-v1"),
    "sac-256": Row("sac", 256, 256, 64, 64, 64, "Pendulum-v1"),
    "ppo": Row("ppo", 64, 256, 4, 1024, 2048),
    "pong": Row("atari", 512, 32, 1, 4, 64, "ALE/Pong-v5", ("sb3",)),
    "pong-nature": Row("nature", 512, 32, 1, 4, 128, "ALE/Pong-v5", ("sb3",)),
    "pong-default": Row("pixels", 0, 32, 1, 4, 1024, "ALE/Pong-v5", ("sb3",)),
}

#: Trains for a number of steps, and returns the total number of updates so far.
Train = Callable[[int], int]

EPSILON, LEARNING_STARTS, TARGET_STEPS, CAPACITY = 0.1, 1024, 1024, 50_000


def ours(row: Row) -> Train:
    import keras

    import keras_noisy as kn

    def mlp(outputs: int, activation: str, inputs: int = 4) -> keras.Model:
        hidden = [keras.layers.Dense(row.width, activation) for _ in range(2)]
        return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])

    env, num_envs, optimizer = row.env, None, keras.optimizers.Adam(1e-4, global_clipnorm=10)
    schedule = {
        "batch_size": row.batch_size,
        "learning_starts": LEARNING_STARTS,
        "updates_per_step": row.updates / row.period,
        "seed": 0,
    }
    as_peers = schedule | {
        "n_step": 1,
        "double": False,
        "huber_delta": 1.0,
        "target_update_interval": TARGET_STEPS * row.updates // row.period,
        "replay": kn.replay.Uniform(CAPACITY),
        "exploration": kn.exploration.EpsilonGreedy(EPSILON),
    }
    if row.agent == "dqn":
        agent = kn.agents.DQN(mlp(2, "relu"), **as_peers)
    elif row.agent == "atari":
        shapes = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        layers = [keras.Input((84, 84, 4)), keras.layers.Rescaling(1 / 255)]
        layers += [keras.layers.Conv2D(*shape, activation="relu") for shape in shapes]
        layers += [keras.layers.Flatten(), keras.layers.Dense(row.width, "relu")]
        network = keras.Sequential([*layers, keras.layers.Dense(6)])
        agent, env = kn.agents.DQN(network, **as_peers), kn.envs.atari(row.env)
    elif row.agent == "nature":
        agent = kn.agents.DQN(encoder="nature", noisy=False, dueling=False, **as_peers)
        env = kn.envs.atari(row.env)
    elif row.agent == "pixels":
        agent = kn.agents.DQN(learning_starts=LEARNING_STARTS, seed=0)
        env = kn.envs.atari(row.env)
        optimizer = None
    elif row.agent == "sac":
        observation, action = keras.Input((3,)), keras.Input((1,))
        value = mlp(1, "relu")(keras.layers.Concatenate()([observation, action]))
        critic = keras.Model([observation, action], value)
        same = {"n_step": 1, "policy_delay": 1, "tau": 0.005, "replay": as_peers["replay"]}
        units = {"normalize_observations": False, "normalize_rewards": False}
        agent = kn.agents.SAC(mlp(2, "relu", inputs=3), critic, **schedule, **same, **units)
        optimizer = keras.optimizers.Adam(1e-4)
    elif row.agent == "ppo":
        agent = kn.agents.PPO(
            mlp(2, "tanh"),
            mlp(1, "tanh"),
            rollout_steps=row.period,
            batch_size=row.batch_size,
            update_epochs=row.updates,
            target_kl=None,
            seed=0,
        )
        num_envs = 8
    else:
        kind = {"noisy": kn.agents.DQN, "rainbow": kn.agents.Rainbow, "naf": kn.agents.NAF}
        agent = kind[row.agent](hidden_units=(row.width, row.width), **schedule)
        optimizer = None
    burst = "auto" if row.agent in ("ppo", "nature", "pixels") else row.updates
    agent.compile(optimizer, steps_per_execution=burst)

    def train(steps: int) -> int:
        agent.fit(env, steps, num_envs=num_envs, steps_per_epoch=2048, verbose=0)
        return agent.updates

    return train


def peer(library: Any, row: Row) -> Train:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    common = {"seed": 0, "batch_size": row.batch_size, "learning_rate": 1e-4}
    network = {"policy_kwargs": {"net_arch": [row.width] * 2}}
    off_policy = common | {
        "buffer_size": CAPACITY,
        "learning_starts": LEARNING_STARTS,
        "train_freq": row.period,
        "gradient_steps": row.updates,
    }
    dqn = off_policy | {
        "target_update_interval": TARGET_STEPS,
        "exploration_initial_eps": EPSILON,
        "exploration_final_eps": EPSILON,
    }
    if row.agent == "ppo":
        rollout = {"n_steps": row.period // 8, "n_epochs": row.updates}
        model = library.PPO("MlpPolicy", make_vec_env(row.env, 8), **common, **rollout, **network)
    elif row.agent == "sac":
        model = library.SAC("MlpPolicy", row.env, **off_policy, **network)
    elif row.agent == "naf":
        model = library.DDPG("MlpPolicy", row.env, **off_policy, **network)
    elif row.agent in ("atari", "nature", "pixels"):
        import ale_py  # noqa: F401

        env = make_atari_env(
            row.env, env_kwargs={"frameskip": 1}, wrapper_kwargs={"terminal_on_life_loss": False}
        )
        model = library.DQN("CnnPolicy", VecFrameStack(env, 4), **dqn | {"buffer_size": 20_000})
    else:
        model = library.DQN("MlpPolicy", row.env, **dqn, **network)
    # A peer's PPO counts passes over the rollout, where ours counts minibatches.
    per_count = row.period // row.batch_size if row.agent == "ppo" else 1

    def train(steps: int) -> int:
        model.learn(steps, reset_num_timesteps=False)
        return model._n_updates * per_count

    return train


def hide_tensorflow() -> None:
    """The peers do not need it. Where they find it they start slower, and SBX fails."""
    sys.modules["tensorflow"] = None


def reply(value: Any) -> None:
    print("reply", json.dumps(value), flush=True)


def main(library: str, threads: str) -> None:
    if library != "ours":
        hide_tensorflow()
    module = importlib.import_module(
        {"ours": "keras_noisy", "sb3": "stable_baselines3"}.get(library, library)
    )
    if library == "sb3":
        importlib.import_module("torch").set_num_threads(int(threads))
    reply(time.perf_counter() - STARTED)
    for name in map(str.strip, sys.stdin):
        start = time.perf_counter()
        if name in ROWS:
            row = ROWS[name]
            train = ours(row) if library == "ours" else peer(module, row)
            updates = train(LEARNING_STARTS + max(row.period, min(row.steps, 256)))
            rate = 0.0
            reply(time.perf_counter() - start)
        else:
            before, steps = updates, 0
            while (left := float(name) - (time.perf_counter() - start)) > 0:
                more = row.steps * max(1, math.ceil(1.05 * rate * left / row.steps))
                updates, steps = train(more), steps + more
                rate = steps / (time.perf_counter() - start)
            reply([rate, (updates - before) / steps])


if __name__ == "__main__":
    main(*sys.argv[1:])
