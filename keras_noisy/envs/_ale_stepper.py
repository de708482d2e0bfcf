"""Steps ale-py's own vector environment, and reports the scores that it would hide."""

import sys

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from keras_noisy.envs._opening import register_stepper
from keras_noisy.envs._stepper import Outcome
from keras_noisy.envs._vector_stepper import VectorStepper


@register_stepper
class AleStepper(VectorStepper):
    """Takes what `gym.make_vec("ALE/Pong-v5", ...)` returns, if that clips its rewards.

    The emulator clips them before Python sees them. So this steps a like environment that does not,
    and clips the rewards itself.
    """

    def __init__(self, envs: list[VectorEnv]) -> None:
        first, *others = envs
        assert first.spec is not None
        unclipped = gym.make_vec(first.spec, reward_clipping=False)
        super().__init__([unclipped, *others])
        self.opened.callback(unclipped.close)
        self._scores = np.zeros(self.num_envs)

    @classmethod
    def accepts(cls, env: object) -> bool:
        module = sys.modules.get("ale_py.vector_env")
        if module is None or type(env) is not module.AtariVectorEnv:
            return False
        spec = getattr(env, "spec", None)
        return spec is not None and bool(spec.kwargs.get("reward_clipping", True))

    def step(self, actions: np.ndarray) -> Outcome:
        self._scores[list(self.started)] = 0
        outcome = super().step(actions)
        self._scores += outcome.rewards
        return outcome._replace(rewards=np.clip(outcome.rewards, -1, 1))

    def score(self, row: int) -> float:
        return float(self._scores[row])
