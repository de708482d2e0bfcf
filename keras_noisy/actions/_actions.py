"""What every kind of action can do, and which kind an action space gets."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import keras
import numpy as np
from gymnasium import spaces

from keras_noisy.actions._distribution import Distribution

Tensor = Any
Kind = TypeVar("Kind", bound="Actions")

# Every subclass of `Actions`, in the order of definition.
_KINDS: list[type["Actions"]] = []


class Reference(NamedTuple):
    """What `act` does on a batch, to compare an export with.

    Attributes:
        actions: In the environment's form.
        scores: The `(B, A)` Q-values or logits behind discrete actions, if the agent shows them.
        masks: Booleans `(B, A)`, if the agent has masks.
        rounding: The relative error that the agent's own arithmetic leaves in a score.
    """

    actions: Any
    scores: np.ndarray | None
    masks: np.ndarray | None
    rounding: float


class Part(NamedTuple):
    """A part of an action that is one array, and the keys that lead to it."""

    path: tuple[str | int, ...]
    actions: "Actions"


class Actions(abc.ABC):
    """An action space as the library uses it. A subclass holds all that is special to one kind.

    An action has two forms. The environment's form is a member of the space. The network's form is
    one flat array, in which choices count from 0 and each finite range is scaled to [-1, 1].
    Replays, losses and exploration see only the network's form.

    Attributes:
        space: The Gymnasium space.
        shape, dtype: Those of one action in the network's form.
        size: The number of choices of all entries together, or a continuous action's dimension.
        policy_size: The number of outputs of a policy network.
        choices: The number of choices of each discrete entry.
        starts: The column of a mask at which each discrete entry's choices begin.
    """

    #: The Gymnasium class that algorithms and strategies name when they want this kind.
    space_class: ClassVar[type[spaces.Space]]
    #: Whether an action is one choice among several.
    discrete: ClassVar[bool] = False
    #: Whether an action is a vector of real numbers.
    continuous: ClassVar[bool] = False
    #: For error messages: the kind, the agents that take it, and a policy network's outputs.
    description: ClassVar[str]
    suitable_agents: ClassVar[str]
    output_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS.append(cls)

    def __init__(
        self, space: Any, *, shape: tuple[int, ...], dtype: type, size: int, choices: list[int]
    ) -> None:
        self.space = space
        self.shape = shape
        self.dtype: np.dtype = np.dtype(dtype)
        self.size = size
        self.policy_size = size
        self.choices = choices
        self.starts = np.cumsum([0, *choices])[:-1]

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        """Whether this class is the kind for `space`."""
        return False

    @property
    def takes_masks(self) -> bool:
        """Whether the action has choices that a mask could forbid."""
        return bool(self.choices)

    def signature(self) -> object:
        """Returns a value that is equal for spaces in which the same agent can act."""
        return self.space

    def require_kind(self, *kinds: type[Kind], algorithm: str) -> Kind:
        """Returns these actions if they are of a kind that `algorithm` takes, and else raises."""
        if not isinstance(self, kinds):
            wanted = " or ".join(kind.description for kind in kinds)
            raise ValueError(
                f"{algorithm} needs {wanted}. Use {self.suitable_agents} for {self.description}. "
                f"Received: {self.space}"
            )
        return self

    def require_finite_bounds(self) -> None:  # noqa: B027
        """Refuses a range that gives an agent no scale to explore on."""

    # The parts of an action in the environment's form. Only a nest has several.

    @property
    def parts(self) -> list[Part]:
        return [Part((), self)]

    @property
    def is_nested(self) -> bool:
        return bool(self.parts[0].path)

    def nest(self, values: Sequence[Any]) -> Any:
        """Arranges a value for each part as the space is nested."""
        return values[0]

    def nest_masks(self, masks: Sequence[Any]) -> Any:
        """As `nest`, for the discrete parts alone."""
        return masks[0]

    def split(self, actions: Any) -> list[Any]:
        """Returns each part's column of a batch, which may be a nest or a list of rows."""
        return [actions]

    def split_mask(self, mask: Any) -> list[Any]:
        """Undoes `nest_masks`. A part's mask may be `None`, which allows every choice."""
        return [mask]

    # The two forms of an action.

    @abc.abstractmethod
    def to_env(self, actions: np.ndarray) -> Any:
        """Converts a batch to the environment's form."""

    def to_list(self, actions: np.ndarray) -> Any:
        """Converts a batch to a sequence with one action for each environment's `step`."""
        return self.to_env(actions)

    @abc.abstractmethod
    def from_env(self, actions: Any) -> np.ndarray:
        """Converts a user's batch to the network's form, and refuses one of another shape."""

    def from_columns(
        self, actions: Any, read_column: Callable[[Any, tuple[int, ...]], np.ndarray]
    ) -> np.ndarray:
        """As `from_env`, for a batch that may be a table or a list of rows.

        `read_column(given, shape)` turns one array's worth of it into numbers `(B, *shape)`.
        """
        return self.from_env(read_column(actions, self.space.shape))

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """Returns the actions that the environment executes, in the network's form."""
        return actions

    def chosen(self, actions: Tensor) -> Tensor:
        """Returns the discrete entries of a batch in the network's form."""
        return actions

    def are_legal(self, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Returns for each row whether its mask allows its action, in the network's form."""
        return np.ones(len(actions), bool)

    # Policies.

    def adopt_network(self, network: keras.Model) -> None:  # noqa: B027
        """Accepts `network` as a policy for these actions, or refuses outputs it would misread."""

    @abc.abstractmethod
    def policy_distribution(self, log_stddev: float, dtype: str) -> Distribution:
        """Returns the distribution of a policy that learns from rewards.

        Args:
            log_stddev: Where the learned log-deviation of continuous entries starts.
            dtype: That of the policy network's weights.
        """

    @abc.abstractmethod
    def imitation_distribution(self) -> Distribution:
        """Returns the distribution of a policy that copies a teacher. It has no weights."""

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns what `predict_probabilities` gives, for the "logits" of `decide`."""
        raise ValueError(f"The actions {self.space} have no choices to give probabilities for.")

    # Imitation.

    def leaves_a_choice(self, legal: np.ndarray) -> bool:
        """Whether a state with this mask has more than one action to choose from."""
        return True

    def labels(self, taken: np.ndarray, legal: Any, illegal_cost: float) -> dict[str, np.ndarray]:
        """Returns the float columns that mark each action in `taken` as the only right one."""
        return {"action": taken}

    # Exports. These methods take and return actions in the environment's form.

    @abc.abstractmethod
    def to_env_tensor(self, actions: Tensor, is_valid: Tensor | None, has_float64: bool) -> Tensor:
        """As `to_env`, on a symbolic tensor, with ops and dtypes that every runtime has.

        Args:
            actions: A batch in the network's form.
            is_valid: Booleans `(B, 1)`. An invalid row gets `no_action`.
            has_float64: Whether the runtime can compute in float64.
        """

    @abc.abstractmethod
    def no_action(self) -> Any:
        """Returns what an export gives for an invalid row: a value outside the space."""

    @abc.abstractmethod
    def contains(self, actions: np.ndarray) -> np.ndarray:
        """Returns for each entry of each action whether it lies in the space."""

    @abc.abstractmethod
    def differences(self, found: np.ndarray, reference: Reference) -> np.ndarray:
        """Returns how far each entry is from the reference, as a share of that entry's range."""

    def _flat_rows(self, actions: Any) -> np.ndarray:
        """Returns a user's batch in the network's shape, as float64."""
        given = np.asarray(actions)
        if given.shape[1:] != self.space.shape or not given.ndim:
            raise ValueError(
                f"A batch of actions of {self.space} has shape {('B', *self.space.shape)}. "
                f"Received: shape {given.shape}"
            )
        return given.reshape(-1, *self.shape).astype(np.float64)


def actions_for(space: spaces.Space) -> Actions:
    """Returns `space` as an instance of the last defined kind that takes it."""
    for kind in reversed(_KINDS):
        if kind.takes(space):
            return kind(space)  # type: ignore[call-arg]
    raise ValueError(
        "Actions must be Discrete, MultiDiscrete, MultiBinary, a Box of floats, or a Dict or Tuple "
        f"of those: wrap the environment in an ActionWrapper. Received: {space}"
    )


def share_of(gaps: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Divides gaps by their ranges. A negative gap counts as 0, and an empty range as 1."""
    return np.maximum(gaps, 0) / np.where(ranges > 0, ranges, 1)
