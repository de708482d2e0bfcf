"""Atari games with the standard preprocessing."""

import collections

import gymnasium as gym
import numpy as np

from keras_noisy._common import checks
from keras_noisy.envs._row_stepper import Info, ResetResult, StepResult
from keras_noisy.envs._stepper import SCORE

_FRAMES = 4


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
        game = _Unrendered(gym.make(id, frameskip=1, obs_type="ram"))
        screens: gym.Env = gym.wrappers.AtariPreprocessing(game)
        if by_life:
            screens = _EpisodicLife(screens)
        return _StackedAndClipped(screens)

    num_envs = checks.integer("num_envs", num_envs)
    if num_envs == 1:
        return make()
    return gym.vector.SyncVectorEnv([make] * num_envs)


class _Unrendered(gym.Wrapper):
    """Declares a screen for a game that returns its RAM, which saves rendering every frame.

    `AtariPreprocessing` takes only the size from that space. It drops what `step` returns, and asks
    the emulator for the two screens that it needs.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        size = env.unwrapped.ale.getScreenDims()  # type: ignore[attr-defined]
        self.observation_space = gym.spaces.Box(0, 255, size, np.uint8)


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


class _StackedAndClipped(gym.Wrapper):
    """Stacks the last screens as channels, and clips rewards. The whole score goes in `info`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (84, 84, _FRAMES), np.uint8)
        self._frames: collections.deque[np.ndarray] = collections.deque(maxlen=_FRAMES)
        self._score = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        screen, info = self.env.reset(seed=seed, options=options)
        self._frames.extend([screen] * _FRAMES)
        self._score = 0.0
        return np.stack(self._frames, -1), info

    def step(self, action: int) -> StepResult:
        screen, reward, terminated, truncated, info = self.env.step(action)
        self._frames.append(screen)
        self._score += float(reward)
        clipped = float(np.sign(float(reward)))
        info = info | {SCORE: self._score}
        return np.stack(self._frames, -1), clipped, terminated, truncated, info
