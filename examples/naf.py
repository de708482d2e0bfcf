"""NAF holds a pendulum up with a continuous torque."""

import keras_noisy as kn

agent = kn.agents.NAF(seed=0)
agent.fit("Pendulum-v1", steps=30_000)
agent.evaluate("Pendulum-v1")
