"""Learns Taxi from a value-iteration teacher, and hands the network on to PPO."""

import gymnasium as gym
import numpy as np

import keras_noisy as kn


def action_costs(env):
    """Returns minus the best return after each action in each state. No move is random."""
    model = env.unwrapped.P
    table = np.array([[model[state][action][0] for action in model[state]] for state in model])
    following, reward, ends = table[..., 1].astype(int), table[..., 2], table[..., 3]
    costs = np.zeros(reward.shape)
    for _ in range(100):  # More than the longest trip.
        costs = -reward + (1 - ends) * costs.min(1)[following]
    return costs


if __name__ == "__main__":
    costs = action_costs(gym.make("Taxi-v4"))
    problem = kn.Problem("Taxi-v4", lambda state, info: costs[state])
    agent = kn.agents.Imitation(seed=0)
    agent.fit([problem], epochs=20)
    agent.save_dataset("taxi.h5")
    print("Student:", agent.evaluate(problem, episodes=100, seed=0, verbose=0)["episode_return"])

    ppo = kn.agents.PPO(agent.network, seed=0)
    print("PPO:", ppo.evaluate("Taxi-v4", episodes=100, seed=0, verbose=0)["episode_return"])
