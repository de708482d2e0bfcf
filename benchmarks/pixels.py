"""Learning from pixels on Atari and on MinAtar, and the replay's memory.

    python benchmarks/pixels.py atari DQN ALE/Pong-v5 600000 100
    python benchmarks/pixels.py random ALE/Pong-v5
    python benchmarks/pixels.py minatar breakout 100
    python benchmarks/pixels.py replay ALE/Pong-v5
    python benchmarks/pixels.py charts DQN-Pong-v5-104.csv DQN-Pong-v5-105.csv

A run prints one row of its table. An Atari run also leaves its logs in a CSV file, from which
`charts` draws the pictures of the manual.
MinAtar has six actions and sticky actions here, as in its authors' runs. It is under the GPL, so
only this benchmark uses it.
"""

import sys
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import origin

import keras_noisy as kn

ORIGIN = f"{origin.commit()}, {origin.processor()}"
IMAGES = Path(__file__).parents[1] / "docs/images"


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


def learn_minatar(game: str, seed: str) -> None:
    agent = kn.agents.DQN(seed=int(seed))
    start = time.process_time()
    history = agent.fit(MinAtar(game), 1_000_000, steps_per_epoch=50_000, verbose=0)
    minutes = (time.process_time() - start) / 60
    limited = gym.wrappers.TimeLimit(MinAtar(game), 5000)
    greedy = agent.evaluate(limited, episodes=30, seed=10_000, verbose=0)
    print(
        f"| {game} | {seed} | {history.history['episode_return'][-1]:.1f} "
        f"| {greedy['episode_return']:.1f} | {minutes:.1f} | {ORIGIN} |"
    )


def learn_atari(name: str, game: str, steps: str, seed: str) -> None:
    agent = getattr(kn.agents, name)(seed=int(seed))
    logs = f"{name}-{game.rpartition('/')[2]}-{seed}.csv"
    callbacks = [kn.callbacks.SigmaLogger(), keras.callbacks.CSVLogger(logs)]
    start = time.perf_counter()
    history = agent.fit(
        kn.envs.atari(game), int(steps), steps_per_epoch=10_000, callbacks=callbacks, verbose=0
    )
    minutes = (time.perf_counter() - start) / 60
    greedy = agent.evaluate(kn.envs.atari(game), episodes=10, seed=10_000, verbose=0)
    curve = np.nanmean(np.reshape(history.history["episode_return"], (-1, 10)), axis=1)
    print(
        f"| {game} | {name} | {seed} | {int(steps):,} | {'; '.join(f'{x:.1f}' for x in curve)} "
        f"| {greedy['episode_return']:.1f} ± {greedy['episode_return_std']:.1f} "
        f"| {minutes:.0f} | {ORIGIN} |"
    )


def play_at_random(game: str) -> None:
    agent = kn.agents.DQN(exploration=kn.exploration.EpsilonGreedy(1.0), seed=0)
    scores = agent.evaluate(kn.envs.atari(game), episodes=10, seed=10_000, explore=True, verbose=0)
    print(
        f"| {game} | Random play | | | "
        f"| {scores['episode_return']:.1f} ± {scores['episode_return_std']:.1f} | | {ORIGIN} |"
    )


def replay_bytes(game: str, steps: int = 4000) -> None:
    """Counts what is freed with the replay, the fixed arrays of its capacity included."""
    tracemalloc.start()
    random = kn.exploration.EpsilonGreedy(1.0)
    replay = kn.replay.Uniform(steps)
    agent = kn.agents.DQN(
        hidden_units=8, replay=replay, exploration=random, learning_starts=steps, seed=0
    )
    agent.fit(kn.envs.atari(game), steps, verbose=0)
    assert np.ptp(replay.sample(8).observation) > 0
    held = tracemalloc.get_traced_memory()[0]
    vars(replay.storage).clear()
    each = (held - tracemalloc.get_traced_memory()[0]) / steps
    print(f"- The replay of {game} takes {each:,.0f} bytes a step.")


def draw_charts(*logs: str) -> None:
    kn.plots.returns(list(logs)).savefig(IMAGES / "pong_return.png")
    kn.plots.sigma(list(logs)).savefig(IMAGES / "pong_sigma.png")


if __name__ == "__main__":
    parts = {
        "atari": learn_atari,
        "random": play_at_random,
        "minatar": learn_minatar,
        "replay": replay_bytes,
        "charts": draw_charts,
    }
    parts[sys.argv[1]](*sys.argv[2:])
