"""Learning from pixels on MinAtar Breakout, and the replay's memory on real Atari.

    python benchmarks/pixels.py minatar
    python benchmarks/pixels.py replay

MinAtar's authors report a training return of about 9 for DQN after 1M steps, with six actions,
sticky actions and an epsilon of 0.1. The run has those settings, and stops when an epoch of
50,000 steps reaches that return. MinAtar is under the GPL, so only this benchmark uses it.
"""

import sys
import time
import tracemalloc

import gymnasium as gym
import keras
import numpy as np

import keras_noisy as kn


class MinAtarBreakout(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (10, 10, 4), bool)
    action_space = gym.spaces.Discrete(6)

    def __init__(self):
        import minatar

        self.game = minatar.Environment("breakout", sticky_action_prob=0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.game.seed(seed)
        self.game.reset()
        return self.game.state(), {}

    def step(self, action):
        reward, over = self.game.act(action)
        return self.game.state(), reward, over, False, {}


def minatar_breakout() -> None:
    exploration = kn.exploration.EpsilonGreedy([(0, 1.0), (50_000, 0.1)])
    settings = {"batch_size": 32, "updates_per_step": 0.25, "target_update_interval": 250}
    agent = kn.agents.DQN(hidden_units=128, exploration=exploration, seed=100, **settings)
    agent.compile(keras.optimizers.Adam(5e-4))
    stop, start = kn.callbacks.StopOnReturn(9, "episode_return"), time.process_time()
    history = agent.fit(MinAtarBreakout, 1_000_000, steps_per_epoch=50_000, callbacks=[stop])
    greedy = agent.evaluate(MinAtarBreakout, 100, max_episode_steps=5000, verbose=0)
    print(
        f"Training return {history.history['episode_return'][-1]:.1f} at step {agent.env_steps:,}; "
        f"greedy {greedy['episode_return']:.1f}; {time.process_time() - start:.0f} CPU s"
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
    vars(replay._storage).clear()
    print(f"{(held - tracemalloc.get_traced_memory()[0]) / steps:,.0f} bytes a step")


if __name__ == "__main__":
    {"minatar": minatar_breakout, "replay": replay_bytes}[sys.argv[1]]()
