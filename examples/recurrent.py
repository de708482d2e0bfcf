"""A GRU balances CartPole while it sees the positions, but not the speeds."""

import gymnasium as gym
import keras

import keras_noisy as kn


def make_env():
    positions = gym.spaces.Box(-50, 50, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: 10 * x[::2], positions
    )


network = keras.Sequential(
    [
        keras.Input((None, 2)),
        keras.layers.GRU(32, return_sequences=True),
        keras.layers.LayerNormalization(),
        kn.layers.DuelingHead(2, hidden_units=32, noisy=True),
    ]
)
agent = kn.agents.DQN(network, sequence_length=8, burn_in=4, batch_size=16, seed=0)
agent.fit(make_env, steps=30_000)
agent.evaluate(make_env)
