"""Trains a noisy dueling DQN on CartPole, and logs its sigma and its graph for TensorBoard."""

import sys
from pathlib import Path

import keras

import keras_noisy as kn

network = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(64, name="features"),
        keras.layers.LayerNormalization(name="norm"),
        keras.layers.ReLU(name="relu"),
        kn.layers.NoisyDense(64, activation="relu", name="hidden"),
        kn.layers.DuelingHead(2, noisy=True, name="head"),
    ],
    name="q_network",
)
agent = kn.agents.DQN(network)
agent.fit(
    "CartPole-v1",
    steps=100_000,
    validation_env="CartPole-v1",
    validation_episodes=20,
    steps_per_epoch=4000,
    callbacks=[
        kn.callbacks.NoisyTensorBoard("logs", update_freq=500),
        kn.callbacks.StopOnReturn(500),
    ],
)
result = agent.evaluate("CartPole-v1", episodes=20, seed=0, verbose=0)
print(f"Mean return of 20 new episodes: {result['episode_return']:.0f} (475 counts as solved)")
print(f"See the noise with: {Path(sys.executable).with_name('tensorboard')} --logdir logs")
