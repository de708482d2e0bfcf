"""The base of exploration strategies, and what their hooks are given."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy._common.parts import Part
from keras_noisy.envs._actions import Actions
from keras_noisy.layers._samples import NoiseLayout


class Context:
    """One group of environments that an agent is exploring. The agent makes it.

    Attributes:
        num_envs: The number of environments, `N`.
        action_size: The number of discrete actions `A`, or the dimension of a continuous one.
        step: The agent's count of environment steps, for schedules.
        rng: Draw from this generator alone, so that a run repeats and resumes exactly.
        mask: The legal actions at this step, `(N, A)`, or `None`.
        outputs: What the network gave at this step. `"values"` holds the Q-values `(N, A)`, and
            NAF gives `"cholesky"`.
    """

    def __init__(
        self,
        num_envs: int,
        actions: Actions,
        rng: np.random.Generator,
        noise_layout: NoiseLayout,
        perturbation_size: int = 0,
    ) -> None:
        self.num_envs, self.action_size, self.rng, self.step = num_envs, actions.size, rng, 0
        self.mask: np.ndarray | None = None
        self.outputs: dict[str, np.ndarray] = {}
        self._noise_layout, self._perturbation_size = noise_layout, perturbation_size
        # A row for each environment, replaced and never changed in place. They go into the network.
        self._noise: Any = None
        self._perturbation: Any = None
        self._memories: dict[int, dict[str, Any]] = defaultdict(dict)

    def memory(self, strategy: "Strategy") -> dict[str, Any]:
        """Returns a dict for what `strategy` holds during these environments' episodes.

        Training, evaluation and `act` each have their own, so they do not disturb each other.
        """
        return self._memories[id(strategy)]


class Strategy(Part):
    """The base of exploration strategies. Override the hooks that you need.

    Return the constructor's arguments from `get_config`, and register the class with
    `keras.saving.register_keras_serializable`, so that an agent with it can be loaded.

    Examples:
        >>> class Sticky(kn.exploration.Strategy):
        ...     def choose(self, context, actions):
        ...         memory = context.memory(self)
        ...         repeat = context.rng.random(context.num_envs) < 0.25
        ...         memory["last"] = np.where(repeat, memory.get("last", actions), actions)
        ...         return memory["last"]
    """

    #: The kinds of agent that it suits, of "Q-learning", "NAF" and "policy"; `None` is any.
    _suits: tuple[str, ...] | None = None

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        """Called before the first step of an episode, with the environments that start one."""

    def on_step_begin(self, context: Context) -> None:
        """Called before the network runs."""

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        """Returns the actions to take, given those of the network or of the strategy before.

        Discrete actions are `(N,)` and count from 0. Continuous ones are `(N, d)`, with each
        finite range scaled to [-1, 1], and are clipped afterwards. Leave `actions` unchanged.
        """
        return actions

    def logs(self, step: int) -> dict[str, float]:
        """Returns values for an epoch's logs, with the same keys each time."""
        return {}
