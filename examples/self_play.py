"""DQN learns tic-tac-toe by self-play. It needs the `pettingzoo` extra, and `pygame-ce`."""

from pettingzoo.classic import tictactoe_v3

import keras_noisy as kn

agent = kn.agents.DQN(seed=0)
agent.fit(tictactoe_v3.env(), steps=100_000, steps_per_epoch=10_000)
results = agent.evaluate(tictactoe_v3.env(), episodes=200, opponent="random")
print("The mean return in each seat:", results["seat_returns"])
print("Games lost:", results["returns"].count(-1))
