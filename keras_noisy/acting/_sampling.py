"""Exploration by sampling a stochastic policy."""

import numpy as np

from keras_noisy.actions import Distribution
from keras_noisy.exploration import Choice, Context, Strategy

# Draws for many steps are made in one go, up to this many values.
_VALUES_A_DRAW = 4096


class PolicySampling(Strategy):
    """Draws each action from the policy, in place of its most likely one."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        memory = context.memory(self)
        if not memory.get("drawn"):
            steps = max(1, _VALUES_A_DRAW // (context.num_envs * context.action_size))
            shape = (steps, context.num_envs, context.action_size)
            memory["drawn"] = list(self._distribution.draw(context.rng, shape))
        return self._distribution.sample(context.outputs, memory["drawn"].pop())

    def chances(self, before: np.ndarray, choice: Choice) -> np.ndarray:
        logits = choice.outputs["logits"].astype(np.float64)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)
