"""Atari games with the standard preprocessing."""

from typing import Any

import gymnasium as gym
import numpy as np

from keras_noisy._common import checks
from keras_noisy.envs._stepper import SCORE


def atari(id: str, num_envs: int = 1) -> gym.Env | gym.vector.VectorEnv:
    """Makes an Atari game as the DQN papers play it. It needs the `atari` extra.

    An action is repeated for 4 frames, and a game starts with up to 30 no-ops. Observations are
    the last 4 screens, grey, as uint8 of shape `(84, 84, 4)`. Rewards are clipped to their sign,
    but an episode is a whole game, and agents report its unclipped score.

    Args:
        id: A Gymnasium id. `"ALE/Pong-v5"` has sticky actions, and `"PongNoFrameskip-v4"` none.
        num_envs: With more than one, the result is a vector environment.
    """
    gym.register_envs(checks.import_extra("ale_py", "atari"))
    checks.import_extra("cv2", "atari")

    def make() -> gym.Env:
        screens = gym.wrappers.AtariPreprocessing(gym.make(id, frameskip=1))
        return _AsInThePapers(gym.wrappers.FrameStackObservation(screens, 4))

    num_envs = checks.integer("num_envs", num_envs)
    return make() if num_envs == 1 else gym.vector.SyncVectorEnv([make] * num_envs)


class _AsInThePapers(gym.Wrapper):
    """Puts the frames last, and clips rewards while it keeps the true score in `info`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
        self._score = 0.0

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self.env.reset(**kwargs)
        self._score = 0.0
        return np.stack(frames, -1), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        frames, reward, terminated, truncated, info = self.env.step(action)
        self._score += float(reward)
        clipped = float(np.sign(float(reward)))
        return np.stack(frames, -1), clipped, terminated, truncated, info | {SCORE: self._score}
