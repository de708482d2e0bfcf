"""Atari games with the standard preprocessing."""

import gymnasium as gym
import numpy as np

from keras_noisy._common import checks
from keras_noisy.envs._row_stepper import Info, ResetResult, StepResult
from keras_noisy.envs._stepper import SCORE


def atari(
    id: str, num_envs: int = 1, *, terminal_on_life_loss: bool = False
) -> gym.Env | gym.vector.VectorEnv:
    """Makes an Atari game with the usual preprocessing. It needs the `atari` extra.

    An action is repeated for 4 frames, and a game starts with up to 30 no-ops. Observations are
    the last 4 screens, grey, as uint8 of shape `(84, 84, 4)`. Rewards are clipped to their sign,
    and agents report an episode's unclipped score.

    Args:
        id: A Gymnasium id. `"ALE/Pong-v5"` has sticky actions (Machado et al., 2018). The DQN,
            NoisyNet and Rainbow papers had none, like `"PongNoFrameskip-v4"`.
        num_envs: With more than one, the result is a vector environment.
        terminal_on_life_loss: Makes each life an episode, as those papers do in training. The
            game goes on in the next. Evaluate without it, for the scores of whole games.
    """
    by_life = checks.flag("terminal_on_life_loss", terminal_on_life_loss)
    gym.register_envs(checks.import_extra("ale_py", "atari"))
    checks.import_extra("cv2", "atari")

    def make() -> gym.Env:
        screens: gym.Env = gym.wrappers.AtariPreprocessing(gym.make(id, frameskip=1))
        if by_life:
            screens = _EpisodicLife(screens)
        return _Clipped(gym.wrappers.FrameStackObservation(screens, 4))

    num_envs = checks.integer("num_envs", num_envs)
    if num_envs == 1:
        return make()
    return gym.vector.SyncVectorEnv([make] * num_envs)


class _EpisodicLife(gym.Wrapper):
    """Ends an episode when a life is lost. The next reset continues the game, unless seeded."""

    # The screen and the `info` at which the last life was lost, while that game goes on.
    _paused: ResetResult | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        if self._paused is not None and seed is None:
            screen, info = self._paused
        else:
            screen, info = self.env.reset(seed=seed, options=options)
        self._paused = None
        self._lives = info["lives"]
        return screen, info

    def step(self, action: int) -> StepResult:
        screen, reward, terminated, truncated, info = self.env.step(action)
        has_died = 0 < info["lives"] < self._lives
        self._lives = info["lives"]
        self._paused = None
        if has_died and not (terminated or truncated):
            self._paused = (screen, info)
        return screen, reward, terminated or has_died, truncated, info


class _Clipped(gym.Wrapper):
    """Moves the frame axis last and clips rewards. The unclipped score goes in `info`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
        self._score = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        frames, info = self.env.reset(seed=seed, options=options)
        self._score = 0.0
        return np.stack(frames, -1), info

    def step(self, action: int) -> StepResult:
        frames, reward, terminated, truncated, info = self.env.step(action)
        self._score += float(reward)
        clipped = float(np.sign(float(reward)))
        return np.stack(frames, -1), clipped, terminated, truncated, info | {SCORE: self._score}
