"""Rainbow on Pong. It needs the `atari` extra, 8 GB and many hours.

python examples/atari.py [STEPS]

Learning starts after 20,000 of the 2,000,000 steps, so 25,000 is a trial of a few minutes.

The game and the learning settings are the paper's. The paper trains 25 times as long, and has one
hidden layer for each stream of its dueling network where this shares one.
"""

import sys

import keras

import keras_noisy as kn

steps = int(sys.argv[1]) if sys.argv[1:] else 2_000_000
agent = kn.agents.Rainbow(
    distribution=kn.agents.CategoricalValues(51, -10, 10),
    replay=kn.replay.Prioritized(1_000_000, beta=[(0, 0.4), (steps, 1.0)]),
    exploration=kn.exploration.LayerNoise(),
    encoder="nature",
    n_step=3,
    batch_size=32,
    learning_starts=20_000,
    updates_per_step=0.25,
    target_update_interval=2000,
)
agent.compile(keras.optimizers.Adam(6.25e-5, epsilon=1.5625e-4, global_clipnorm=10))
callbacks = [keras.callbacks.BackupAndRestore("backup"), kn.callbacks.NoisyTensorBoard("logs")]
env = kn.envs.atari("PongNoFrameskip-v4", terminal_on_life_loss=True)
agent.fit(env, steps=steps, steps_per_epoch=50_000, callbacks=callbacks)
agent.save("pong.keras", include_replay=False)
