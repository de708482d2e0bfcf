"""A NoisyNet DQN in plain Keras, with no agent. The noisy layers are its only exploration.

Run `python examples/gradient_tape.py`, and then `tensorboard --logdir logs`.
"""

import argparse

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import keras_noisy as kn

ENVIRONMENT = "CartPole-v1"
GAMMA = 0.99
LEARNING_RATE = 1e-3
BATCH_SIZE = 128
LEARNING_STARTS = 500
UPDATE_EVERY = 2
TARGET_RATE = 0.02  # How far the target network moves towards the online one in each update.
LOG_EVERY = 2_000
SOLVED = 500  # Training stops when ten episodes without noise average this.


class Replay:
    """Keeps every transition of a run, and draws batches of them."""

    def __init__(self, capacity, observation_shape, seed):
        self.observations = np.zeros((capacity, *observation_shape), np.float32)
        self.actions = np.zeros(capacity, np.int32)
        self.rewards = np.zeros(capacity, np.float32)
        self.next_observations = np.zeros_like(self.observations)
        self.discounts = np.zeros(capacity, np.float32)
        self.size = 0
        self.rng = np.random.default_rng(seed)

    def add(self, observation, action, reward, next_observation, terminated):
        self.observations[self.size] = observation
        self.actions[self.size] = action
        self.rewards[self.size] = reward
        self.next_observations[self.size] = next_observation
        # A time limit is no terminal state, so only `terminated` cuts off the future.
        self.discounts[self.size] = 0 if terminated else GAMMA
        self.size += 1

    def sample(self):
        rows = self.rng.integers(self.size, size=BATCH_SIZE)
        return {
            "observations": self.observations[rows],
            "actions": self.actions[rows],
            "rewards": self.rewards[rows],
            "next_observations": self.next_observations[rows],
            "discounts": self.discounts[rows],
        }


def make_network(env):
    return keras.Sequential(
        [
            keras.Input(env.observation_space.shape),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.LayerNormalization(),
            kn.layers.NoisyDense(64, activation="relu", name="hidden"),
            kn.layers.DuelingHead(env.action_space.n, noisy=True, name="head"),
        ]
    )


def make_evaluator(model, seed):
    """Returns a function that plays episodes without noise, and gives their mean return."""
    env = gym.make(ENVIRONMENT)
    env.reset(seed=seed)

    @tf.function(jit_compile=True)
    def act(observation):
        return tf.argmax(model(observation[None])[0])

    def evaluate(episodes):
        total = 0.0
        for _ in range(episodes):
            observation, _ = env.reset()
            is_over = False
            while not is_over:
                observation, reward, terminated, truncated, _ = env.step(int(act(observation)))
                total += reward
                is_over = terminated or truncated
        return total / episodes

    return evaluate


def train(steps, seed, log_dir):
    """Returns a network that was trained for at most `steps` steps."""
    keras.utils.set_random_seed(seed)
    env = gym.make(ENVIRONMENT)
    online = make_network(env)
    target = keras.models.clone_model(online)
    target.set_weights(online.get_weights())
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    optimizer.build(online.trainable_weights)

    @tf.function(jit_compile=True)
    def act(observation):
        # Fresh noise at each call. A plain `online(...)` would have none, and never explore.
        q_values = kn.layers.call_with_noise(online, observation[None])
        return tf.argmax(q_values[0])

    @tf.function(jit_compile=True)
    def update(observations, actions, rewards, next_observations, discounts):
        # Double DQN: the online network picks the next action, and the target network values it.
        next_actions = tf.argmax(kn.layers.call_with_noise(online, next_observations), axis=1)
        next_q_values = kn.layers.call_with_noise(target, next_observations)
        targets = rewards + discounts * tf.gather(next_q_values, next_actions, batch_dims=1)
        with tf.GradientTape() as tape:
            # Only the pass that learns has `training=True`. Its noise gives sigma a gradient.
            q_values = online(observations, training=True)
            errors = targets - tf.gather(q_values, actions, batch_dims=1)
            loss = tf.reduce_mean(tf.square(errors))
        optimizer.apply(tape.gradient(loss, online.trainable_weights), online.trainable_weights)
        for slow, fast in zip(target.weights, online.weights, strict=True):
            slow.assign_add(TARGET_RATE * (fast - slow))

    replay = Replay(steps, env.observation_space.shape, seed)
    evaluate = make_evaluator(online, seed + 1)
    board = kn.callbacks.NoisyTensorBoard(log_dir)
    board.write(online, step=0)
    returns = []
    episode_return = 0.0
    observation, _ = env.reset(seed=seed)

    for step in range(1, steps + 1):
        action = int(act(observation))
        next_observation, reward, terminated, truncated, _ = env.step(action)
        replay.add(observation, action, reward, next_observation, terminated)
        episode_return += reward
        observation = next_observation
        if terminated or truncated:
            returns.append(episode_return)
            episode_return = 0.0
            observation, _ = env.reset()

        if step >= LEARNING_STARTS and step % UPDATE_EVERY == 0:
            update(**replay.sample())

        if step % LOG_EVERY == 0:
            with_noise = np.mean(returns)
            without_noise = evaluate(episodes=10)
            returns.clear()
            logs = {"episode_return": with_noise, "val_episode_return": without_noise}
            board.write(online, step, observations=replay.sample()["observations"], logs=logs)
            print(f"Step {step}: return {with_noise:.0f} with noise, {without_noise:.0f} without")
            if without_noise >= SOLVED:
                break

    return online


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60_000)
    arguments = parser.parse_args()
    model = train(arguments.steps, arguments.seed, log_dir=f"logs/gradient_tape/{arguments.seed}")
    evaluate = make_evaluator(model, arguments.seed + 2)
    print(f"Mean return of 20 new episodes without noise: {evaluate(episodes=20):.1f}")
