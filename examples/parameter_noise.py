"""DQN explores with perturbed weights, whose scale adapts."""

import keras_noisy as kn

agent = kn.agents.DQN(exploration=kn.exploration.ParameterNoise(), seed=0)
history = agent.fit("CartPole-v1", steps=50_000)
print("Final scale:", history.history["parameter_noise_stddev"][-1])
agent.evaluate("CartPole-v1")
