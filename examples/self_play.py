"""DQN learns tic-tac-toe by self-play. It needs the `pettingzoo` extra, and `pygame-ce`."""

import pettingzoo

import keras_noisy as kn

game = pettingzoo.make("aec", "classic/tictactoe_v3")
agent = kn.agents.DQN(seed=0)
agent.fit(game, steps=100_000, steps_per_epoch=10_000)
results = agent.evaluate(game, episodes=200, opponent="random")
print("The mean return in each seat:", results["seat_returns"])
print("Games lost:", results["returns"].count(-1))
