"""The default DQN on Pong, on a CPU. It needs the `atari` extra.

python examples/pong.py [STEPS]
"""

import sys

import keras_noisy as kn

steps = int(sys.argv[1]) if sys.argv[1:] else 600_000
agent = kn.agents.DQN(seed=0)
board = kn.callbacks.NoisyTensorBoard("logs")
agent.fit(kn.envs.atari("ALE/Pong-v5"), steps=steps, steps_per_epoch=10_000, callbacks=[board])
print(agent.evaluate(kn.envs.atari("ALE/Pong-v5"), episodes=5)["episode_return"])
agent.save("pong.keras", include_replay=False)
