"""Trains an asynchronous actor-critic on two Ray workers. It needs the `ray` extra."""

import keras_noisy as kn

agent = kn.agents.ActorCritic(seed=0)
# With no `address`, this starts a local Ray for the length of `fit`.
agent.fit("CartPole-v1", steps=300_000, steps_per_epoch=30_000, workers=kn.distributed.Ray(2))
agent.evaluate("CartPole-v1", episodes=20)
