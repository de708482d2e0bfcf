"""Learning from pixels on MinAtar and on Atari, and the replay's memory.

    python benchmarks/pixels.py atari ALE/Pong-v5 600000 100
    python benchmarks/pixels.py minatar breakout
    python benchmarks/pixels.py minatar space_invaders
    python benchmarks/pixels.py replay

MinAtar's authors report training returns of about 9 and 33 for DQN on these games after 1M steps,
with six actions, sticky actions and an epsilon of 0.1. This trains the default DQN for as long.
MinAtar is under the GPL, so only this benchmark uses it.
"""

import sys
import time
import tracemalloc

import gymnasium as gym
import numpy as np
import origin

import keras_noisy as kn


class MinAtar(gym.Env):
    action_space = gym.spaces.Discrete(6)

    def __init__(self, game):
        import minatar

        self.game = minatar.Environment(game, sticky_action_prob=0.1)
        self.observation_space = gym.spaces.Box(0, 1, tuple(self.game.state_shape()), bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.game.seed(seed)
        self.game.reset()
        return self.game.state(), {}

    def step(self, action):
        reward, over = self.game.act(action)
        return self.game.state(), reward, over, False, {}


def learn_minatar(game: str) -> None:
    agent, start = kn.agents.DQN(seed=100), time.process_time()
    history = agent.fit(MinAtar(game), 1_000_000, steps_per_epoch=50_000, verbose=0)
    greedy = agent.evaluate(MinAtar(game), 100, max_episode_steps=5000, verbose=0)
    print(
        f"- On `{game}`, it returns {history.history['episode_return'][-1]:.1f} in the last 50,000 "
        f"steps of training, and {greedy['episode_return']:.1f} when greedy. That takes "
        f"{time.process_time() - start:.0f} CPU s."
    )


def learn_atari(game: str, steps: str, seed: str) -> None:
    agent = kn.agents.DQN(seed=int(seed))
    start = time.perf_counter()
    history = agent.fit(kn.envs.atari(game), int(steps), steps_per_epoch=50_000, verbose=0)
    minutes = (time.perf_counter() - start) / 60
    greedy = agent.evaluate(kn.envs.atari(game), episodes=5, seed=10_000, verbose=0)
    curve = "; ".join(f"{value:.1f}" for value in history.history["episode_return"])
    print(
        f"- On `{game}` with seed {seed}, {int(steps):,} steps take {minutes:.0f} minutes, and the "
        f"greedy policy then returns {greedy['episode_return']:.1f} over five games. In each "
        f"50,000 steps of training it returns {curve}. That is at commit {origin.commit()}, on "
        f"{origin.processor()}."
    )


def replay_bytes(steps: int = 4000) -> None:
    """Counts what is freed with the replay, the fixed arrays of its capacity included."""
    tracemalloc.start()
    random = kn.exploration.EpsilonGreedy(1.0)
    replay = kn.replay.Uniform(steps)
    agent = kn.agents.DQN(hidden_units=8, replay=replay, exploration=random, learning_starts=steps)
    agent.fit(kn.envs.atari("ALE/Pong-v5"), steps, verbose=0)
    assert np.ptp(replay.sample(8).observation) > 0
    held = tracemalloc.get_traced_memory()[0]
    vars(replay.storage).clear()
    each = (held - tracemalloc.get_traced_memory()[0]) / steps
    print(f"- Atari's replay takes {each:,.0f} bytes a step.")


if __name__ == "__main__":
    parts = {"atari": learn_atari, "minatar": learn_minatar, "replay": replay_bytes}
    parts[sys.argv[1]](*sys.argv[2:])
