"""Learns CartPole from a log of random actions, and then goes on online."""

import gymnasium as gym

import keras_noisy as kn

env = gym.make("CartPole-v1")
names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
log = {name: [] for name in names}
observation, _ = env.reset(seed=0)
env.action_space.seed(0)
for _ in range(20_000):
    action = env.action_space.sample()
    following, reward, terminated, truncated, _ = env.step(action)
    for name, value in zip(
        names, (observation, action, reward, following, terminated, truncated), strict=True
    ):
        log[name].append(value)
    observation = env.reset()[0] if terminated or truncated else following

data = kn.Dataset(env.observation_space, env.action_space, **log)
agent = kn.agents.DQN(seed=0)
agent.fit_offline(data, updates=5000, validation_env="CartPole-v1")
agent.fit(env, steps=10_000)
agent.evaluate(env, episodes=20)
