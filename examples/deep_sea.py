"""PosteriorDQN finds the one paying path among a million."""

import keras_noisy as kn

agent = kn.agents.PosteriorDQN(seed=0)
agent.fit(kn.envs.DeepSea(20), steps=100_000)
agent.evaluate(kn.envs.DeepSea(20), episodes=1)
