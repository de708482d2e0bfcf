"""The base of exploration strategies, and what their hooks are given."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from keras_noisy._common.parts import Part
from keras_noisy.actions import Actions
from keras_noisy.layers import NoiseLayout


class Needs(NamedTuple):
    """What a strategy needs of an agent. An agent that lacks any of it refuses the strategy.

    Attributes:
        actions: `gymnasium.spaces.Discrete` or `Box`; `None` is any.
        outputs: The keys that it reads from `context.outputs`, which the agent's `decide` gives.
        noisy_layers: Whether the network must have noisy layers.
    """

    actions: type | None = None
    outputs: tuple[str, ...] = ()
    noisy_layers: bool = False


class Traits(NamedTuple):
    """What an agent provides, to check against a strategy's `Needs`."""

    actions: Actions
    outputs: Sequence[str]
    noisy_layers: bool


class Probe(NamedTuple):
    """Lets a strategy try the policy on recent states.

    Attributes:
        states: Samples states, and returns their action mask and a function. The function takes
            one row of weight perturbations or `None`, and returns the outputs of `decide`.
    """

    step: int
    rng: np.random.Generator
    perturbation_size: int
    states: Callable[[], tuple[np.ndarray | None, Callable[[Any], dict[str, np.ndarray]]]]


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
        self.noise_layout, self.perturbation_size = noise_layout, perturbation_size
        # Network inputs, with a row per environment. Replace these arrays; never edit them in
        # place.
        self.noise: Any = None
        self.perturbation: Any = None
        self._memories: dict[int, dict[str, Any]] = defaultdict(dict)

    def memory(self, strategy: "Strategy") -> dict[str, Any]:
        """Returns a dict in which `strategy` can keep state for these environments' episodes.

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

    #: What the strategy needs from an agent.
    needs = Needs()
    #: Whether the strategy sets the context's layer noise, or its weight perturbation.
    sets_noise = False
    sets_perturbation = False
    #: Whether `adapt` changes how the strategy explores.
    adapts = False

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        """Called before the first step of an episode, with the environments that start one."""

    def on_step_begin(self, context: Context) -> None:
        """Called before the network runs."""

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        """Returns the actions to take, given those of the network or of the strategy before.

        Discrete actions are `(N,)` and count from 0. Continuous ones are `(N, d)`, with each
        range scaled to [-1, 1], and are clipped afterwards. Leave `actions` unchanged.
        """
        return actions

    def logs(self, step: int) -> dict[str, float]:
        """Returns values for an epoch's logs, with the same keys each time."""
        return {}

    def attach(self, traits: Traits) -> list["Strategy"]:
        """Checks that the agent suits this strategy, and returns the strategies to run."""
        self._require(self.needs, traits)
        return [self]

    def adapt(self, probe: Probe) -> None:
        """Called after the updates that were due, once for every 50 steps of a `fit`."""

    def config_for_worker(self, sharing: int) -> dict[str, Any]:
        """Returns the settings for a worker's copy, which sees `1 / sharing` of the steps."""
        return self.get_config()

    def _require(self, needs: Needs, traits: Traits) -> None:
        name, space = type(self).__name__, traits.actions.space
        missing = [key for key in needs.outputs if key not in traits.outputs]
        if needs.actions is not None and not issubclass(traits.actions.space_class, needs.actions):
            usual = {
                Box: "NAF agents, SAC, TD3 and others",
                Discrete: "Q-learning agents and others",
            }
            raise ValueError(
                f"{name} is for {usual.get(needs.actions, 'agents')} with {needs.actions.__name__} "
                f"actions, and this one has {space}. Pass `exploration=None` for one that suits it."
            )
        if missing:
            raise ValueError(
                f"{name} needs {missing} from the agent's `decide`, which gives "
                f"{list(traits.outputs)}. Pass `exploration=None` for one that suits it."
            )
        if needs.noisy_layers and not traits.noisy_layers:
            raise ValueError(
                f"{name} needs noisy layers, and the network has none. Add some with "
                "`kn.layers.add_noise(network)`, or pass `exploration=None`."
            )


def as_strategies(exploration: Any) -> list[Strategy] | None:
    if exploration is None:
        return None
    strategies = list(exploration) if isinstance(exploration, list | tuple) else [exploration]
    if not all(isinstance(strategy, Strategy) for strategy in strategies):
        raise TypeError(
            "`exploration` must be a strategy such as `kn.exploration.EpsilonGreedy(0.1)`, or a "
            f"list of them. Received: {exploration!r}"
        )
    return strategies
