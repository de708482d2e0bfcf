"""Rainbow swings the Acrobot up. It needs no range of values."""

import keras_noisy as kn

agent = kn.agents.Rainbow(seed=0)
agent.fit("Acrobot-v1", steps=100_000)
agent.evaluate("Acrobot-v1")
