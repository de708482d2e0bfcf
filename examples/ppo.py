"""Trains PPO on continuous actions, with a noisy policy network of your own."""

import keras

import keras_noisy as kn

# For a Box of actions the network gives a Gaussian's means, where [-1, 1] spans the range.
network = keras.Sequential(
    [
        keras.Input((3,)),
        keras.layers.Dense(64, activation="tanh"),
        kn.layers.NoisyDense(64, activation="tanh", name="hidden"),
        keras.layers.Dense(1, kernel_initializer="zeros"),
    ]
)
agent = kn.agents.PPO(network, seed=0)
agent.fit(
    "Pendulum-v1",
    steps=200_000,
    num_envs=8,
    steps_per_epoch=20_000,
    callbacks=[kn.callbacks.NoisyTensorBoard("logs/ppo")],
)
agent.evaluate("Pendulum-v1", episodes=20)
agent.save("ppo.keras")
