"""SAC drives a weak car up a hill, which takes noise that lasts, and logs its layers' sigma."""

import keras_noisy as kn

agent = kn.agents.SAC(noisy=True, seed=0)
board = kn.callbacks.NoisyTensorBoard("logs")
agent.fit("MountainCarContinuous-v0", steps=20_000, callbacks=[board])
agent.evaluate("MountainCarContinuous-v0", episodes=10)
