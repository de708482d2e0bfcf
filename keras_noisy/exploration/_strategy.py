"""The base of exploration strategies, and what their hooks are given."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box, Discrete

from keras_noisy._common.parts import Part
from keras_noisy.actions import Actions
from keras_noisy.envs import Leaf, Spaces
from keras_noisy.exploration._experience import Experience
from keras_noisy.layers import NoiseLayout

_USUAL_AGENTS: dict[type, str] = {
    Box: "NAF agents, SAC, TD3 and others",
    Discrete: "Q-learning agents and others",
}


class Needs(NamedTuple):
    """What a strategy needs of an agent. An agent that lacks any of it refuses the strategy.

    Attributes:
        actions: A class such as `gymnasium.spaces.Discrete` or `Box`, or several. `None` is any.
        outputs: The keys that it reads from `context.outputs`, which the agent's `decide` gives.
        noisy_layers: Whether the network must have noisy layers.
    """

    actions: type | tuple[type, ...] | None = None
    outputs: tuple[str, ...] = ()
    noisy_layers: bool = False


class Traits(NamedTuple):
    """What an agent provides, to check against a strategy's `Needs`."""

    actions: Actions
    outputs: Sequence[str]
    noisy_layers: bool
    leaves: Sequence[Leaf] = ()

    def require(self, needs: Needs, strategy_name: str) -> None:
        """Refuses a strategy that needs anything which the agent lacks."""
        wanted = needs.actions
        if wanted is not None and not issubclass(self.actions.space_class, wanted):
            wanted = wanted[0] if isinstance(wanted, tuple) else wanted
            raise ValueError(
                f"{strategy_name} is for {_USUAL_AGENTS.get(wanted, 'agents')} with "
                f"{wanted.__name__} actions, and this one has {self.actions.space}. "
                "Pass `exploration=None` for one that suits it."
            )
        missing = [key for key in needs.outputs if key not in self.outputs]
        if missing:
            raise ValueError(
                f"{strategy_name} needs {missing} from the agent's `decide`, which gives "
                f"{list(self.outputs)}. Pass `exploration=None` for one that suits it."
            )
        if needs.noisy_layers and not self.noisy_layers:
            raise ValueError(
                f"{strategy_name} needs noisy layers, and the network has none. Add some with "
                "`kn.layers.add_noise(network)`, or pass `exploration=None`."
            )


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


class Choice(NamedTuple):
    """Some steps at which strategies chose, a row for each. The fields are as in `Context`."""

    steps: np.ndarray
    mask: np.ndarray
    outputs: Mapping[str, np.ndarray]


class Context:
    """One group of environments that an agent is exploring. The agent makes it.

    Attributes:
        num_envs: The number of environments, `N`.
        action_size: The number of discrete actions `A`, or the dimension of a continuous one.
        choices: The number of choices of each discrete entry of an action.
        step: The agent's count of environment steps, for schedules.
        rng: Draw from this generator alone, so that a run repeats and resumes exactly.
        observation: What the environments show at this step: an array of `N` rows for each part
            of the observation, in the space's order, and then any mask.
        mask: The legal actions at this step, `(N, A)`, or `None`.
        outputs: What the network gave at this step. `"values"` holds the Q-values `(N, A)`, and
            NAF gives `"cholesky"`.
        has_guide: A strategy sets it while it takes long stretches of the episodes. An n-step sum
            then ends before each action that is not the network's.
    """

    def __init__(
        self,
        num_envs: int,
        actions: Actions,
        rng: np.random.Generator,
        noise_layout: NoiseLayout,
        perturbation_size: int = 0,
    ) -> None:
        self.num_envs = num_envs
        self.action_size = actions.size
        self.choices = actions.choices
        self.step = 0
        self.rng = rng
        self.observation: list[np.ndarray] = []
        self.mask: np.ndarray | None = None
        self.outputs: dict[str, np.ndarray] = {}
        self.has_guide = False
        # The next two are inputs of the network, with a row for each environment. The collector
        # keeps each step's arrays, so a strategy replaces them and never edits them in place.
        self.noise: Any = None
        self.perturbation: Any = None
        self.noise_layout = noise_layout
        self.perturbation_size = perturbation_size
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
    #: Whether the strategy sets `context.noise`.
    sets_noise = False
    #: Whether the strategy sets `context.perturbation`.
    sets_perturbation = False
    #: Whether `adapt` changes how the strategy explores.
    adapts = False

    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        strategy = super().__new__(cls)
        strategy._call = args, kwargs
        return strategy

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        """Called before the first step of an episode, with the environments that start one."""

    def on_step_begin(self, context: Context) -> None:
        """Called before the network runs."""

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        """Returns the actions to take, given those of the network or of the strategy before.

        Discrete actions are `(N,)` or `(N, entries)`, and count from 0. Continuous ones are
        `(N, d)`, with each range scaled to [-1, 1], and are clipped afterwards. Leave `actions`
        unchanged.
        """
        return actions

    def chances(self, before: np.ndarray, choice: Choice) -> np.ndarray:
        """Returns the probability `(B, A)` of each `Discrete` action after `choose`.

        `before` has them for the action that `choose` gets. If a subclass defines `choose` and not
        this method, its agent logs no probabilities.
        """
        return before

    def observe(self, steps: Experience) -> None:
        """Called with the steps of training, from every environment and worker, some at a time."""

    def logs(self, step: int) -> dict[str, float]:
        """Returns values for an epoch's logs, with the same keys each time."""
        return {}

    def attach(self, traits: Traits) -> list["Strategy"]:
        """Checks that the agent suits this strategy, and returns the strategies to run."""
        traits.require(self.needs, type(self).__name__)
        return [self]

    def adapt(self, probe: Probe) -> None:
        """Called after the updates that were due, once for every 50 steps of a `fit`."""

    def config_for_worker(self, sharing: int) -> dict[str, Any]:
        """Returns the settings for a worker's copy, which sees `1 / sharing` of the steps."""
        return self.get_config()

    def state_for_worker(self) -> dict[str, Any]:
        """Returns what a worker's copy gets in `set_state`. That copy only acts."""
        return self.get_state()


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


def require_savable(strategy: Strategy) -> None:
    """Refuses a strategy that a file would bring back without an argument that it was given."""
    kind = type(strategy)
    if kind.get_config is not Strategy.get_config:
        return
    args, kwargs = strategy._call
    named = inspect.signature(kind.__init__).bind_partial(strategy, *args).arguments
    lost = [name for name in (*list(named)[1:], *kwargs) if name not in strategy.get_config()]
    if lost:
        raise ValueError(
            f"Nothing was saved, since {kind.__name__} would be loaded without its arguments "
            f"{lost}. Return them from its `get_config`. Or else use `save_weights`, and load "
            "into an agent that you make with the same strategy."
        )


def knows_chances(strategy: Strategy) -> bool:
    """Whether `chances` describes its `choose`, and not that of a class which it derives from."""
    for kind in type(strategy).__mro__:
        if "chances" in vars(kind):
            return True
        if "choose" in vars(kind):
            break
    return False


def show_steps(
    strategies: Sequence[Strategy], columns: Mapping[str, np.ndarray], spaces: Spaces
) -> None:
    """Calls each `observe` that does something, with `(time, env, ...)` columns as `Experience`."""
    watching = [each for each in strategies if type(each).observe is not Strategy.observe]
    if watching and columns["valid"].any():
        steps = Experience(columns, spaces)
        for strategy in watching:
            strategy.observe(steps)
