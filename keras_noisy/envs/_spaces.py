"""An environment's spaces, and its observations as flat lists of arrays."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from keras_noisy.envs._actions import Actions
from keras_noisy.envs._space_config import space_from_config, space_to_config

#: What a policy sees: a batch of each leaf of the observation, then of the mask if there is one.
View = list[np.ndarray]
Path = tuple[str | int, ...]

MASK = "action_mask"


class Leaf(NamedTuple):
    """A part of an observation that is one array."""

    path: Path
    space: Any
    #: Tells its name from that of an earlier leaf, as with the keys "a b" and "a_b".
    tail: str = ""

    @property
    def name(self) -> str:
        """A name that TensorFlow accepts, whatever the keys are."""
        named = self.path and isinstance(self.path[0], str)
        text = "_".join(map(str, self.path if named else ("observation", *self.path))) + self.tail
        return re.sub(r"[^A-Za-z0-9_.-]", "_", text.encode("ascii", "backslashreplace").decode())

    @property
    def choices(self) -> list[int]:
        """The number of values of each discrete entry; empty for other spaces."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        is_discrete = isinstance(self.space, spaces.MultiDiscrete)
        return self.space.nvec.ravel().tolist() if is_discrete else []

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class Spaces:
    """What an agent knows of an environment.

    Args:
        observation_space: The space of one environment's observations.
        action_space: The space of its actions.
        mask_key: The entry of the observation, or else of `info`, that holds the action mask.

    Attributes:
        fields: The name of each array of a view.
        specs: The shape and dtype of one row of each.
    """

    def __init__(self, observation_space: Any, action_space: Any, mask_key: str | None) -> None:
        self.observation_space, self.mask_key = observation_space, mask_key
        self.actions = Actions(action_space)
        self.leaves = list(_named_apart(_leaves(observation_space, ())))
        self.mask_leaf = next((leaf for leaf in self.leaves if leaf.path == (mask_key,)), None)
        self.fields = [f"observation_{index}" for index in range(len(self.leaves))]
        self.specs = [(leaf.space.shape, leaf.space.dtype) for leaf in self.leaves]
        if mask_key is not None:
            self.fields.append(MASK)
            self.specs.append(((self.actions.size,), np.dtype(bool)))
        self.next_fields = [f"next_{field}" for field in self.fields]
        self._is_plain = mask_key is None and self.leaves[0].path == ()

    @classmethod
    def detect(cls, observation_space: Any, action_space: Any, info: Any, mask_key: Any) -> Self:
        """Looks for the mask, given the `info` of a reset and an agent's `mask_key`."""
        keys = [*info, *(observation_space if isinstance(observation_space, spaces.Dict) else ())]
        if mask_key == "auto":
            mask_key = MASK if MASK in keys and not isinstance(action_space, spaces.Box) else None
        elif mask_key is not None and mask_key not in keys:
            raise ValueError(
                f"There is no action mask under mask_key={mask_key!r}. After a reset, `info` and "
                f"the observation have the keys {keys}."
            )
        return cls(observation_space, action_space, mask_key)

    @property
    def mask_in_info(self) -> bool:
        return self.mask_key is not None and self.mask_leaf is None

    def stack(self, observations: Sequence[Any], masks: Sequence[Any] | None = None) -> View:
        """Makes a view of single observations, and of the masks that `info` gave with them."""
        if self._is_plain:
            return [np.array(observations, self.specs[0][1])]
        return self._view([[leaf.pick(o) for o in observations] for leaf in self.leaves], masks)

    def flatten(self, batch: Any, masks: Any = None) -> View:
        """Makes a view of a batch, nested as the space is. With no `masks`, all is legal."""
        return self._view([leaf.pick(batch) for leaf in self.leaves], masks)

    def _view(self, parts: list[Any], masks: Any) -> View:
        if self.mask_leaf is not None and masks is None:
            masks = parts[self.leaves.index(self.mask_leaf)]
        if self.mask_key is not None:
            parts.append(np.ones((len(parts[0]), self.actions.size)) if masks is None else masks)
        # A copy, since an environment may reuse its buffer.
        return [np.array(part, dtype) for part, (_, dtype) in zip(parts, self.specs, strict=True)]

    def checked(
        self, batch: Any, masks: Any = None, *, single: bool = False, axes: int = 1
    ) -> View:
        """As `flatten`, for a user's arrays with `axes` leading axes, or a `single` one."""
        what = "one observation" if single else "a batch of observations"
        try:
            if single:
                view = self.stack([batch], None if masks is None else [masks])
            else:
                view = self.flatten(batch, masks)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            hint = "`env.reset()` returns (observation, info). " if type(batch) is tuple else ""
            raise ValueError(
                f"Expected {what} of {self.observation_space}. {hint}Received: {batch!r:.200}"
            ) from error
        self.check(view, what, single, axes)
        return view

    def checked_one(self, observation: Any, mask: Any) -> View:
        """Makes a view of one observation. A mask is taken even where the spaces have none."""
        view = self.checked(observation, mask, single=True)
        if mask is not None and self.mask_key is None:
            view.append(np.array([mask], bool))
            self.check_mask(view[-1])
        if not all(np.isfinite(array).all() for array in view):
            raise FloatingPointError(f"The observation is not finite: {observation!r:.200}")
        if mask is None and self.mask_in_info:
            message = f"Pass `action_mask=info[{self.mask_key!r}]`, or the action may be illegal."
            warnings.warn(message, stacklevel=3)
        if len(view) > len(self.leaves) and not view[-1].any():
            raise ValueError("The action mask allows no action.")
        return view

    def check(self, view: View, what: str, single: bool = True, axes: int = 1) -> None:
        for array, leaf in zip(view, self.leaves, strict=False):
            if array.ndim < axes or array.shape[axes:] != leaf.space.shape:
                leading = () if single else ("batch", "time")[:axes]
                raise ValueError(
                    f"Expected {what} with '{leaf.name}' of shape {(*leading, *leaf.space.shape)}, "
                    f"as its space says. Received: shape {array.shape[single:]}"
                )
            if leaf.choices:
                values = (array - leaf.space.start).reshape(-1, len(leaf.choices))
                if ((values < 0) | (values >= leaf.choices)).any():
                    raise ValueError(f"'{leaf.name}' must lie in {leaf.space}. Received: {array}")
        if self.mask_key is not None and axes == 1:
            self.check_mask(view[-1])

    def check_mask(self, masks: np.ndarray) -> None:
        if self.actions.continuous:
            raise ValueError(f"An action mask needs discrete actions, not {self.actions.space}.")
        if masks.shape[1:] != (self.actions.size,):
            raise ValueError(
                f"An action mask must have shape ({self.actions.size},), with 1 for each legal "
                f"action. Received: shape {masks.shape[1:]}"
            )

    def example(self, rows: int) -> View:
        """Returns a made-up batch of each leaf, within its space."""
        rng, view = np.random.default_rng(0), []
        for leaf in self.leaves:
            space, shape = leaf.space, (rows, *leaf.space.shape)
            if leaf.choices:
                values = space.start + rng.random(shape) * np.reshape(leaf.choices, shape[1:]) // 1
            else:
                low, high = getattr(space, "low", 0), getattr(space, "high", 1)
                values = np.clip(2 * rng.random(shape), low, high)
            view.append(values.astype(space.dtype))
        return view

    def nest(self, parts: Sequence[Any]) -> Any:
        """Arranges one value for each leaf as the space is nested."""
        remaining = iter(parts)

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.items()}
            return tuple(map(build, space)) if isinstance(space, spaces.Tuple) else next(remaining)

        return build(self.observation_space)

    def require_same(self, other: "Spaces") -> None:
        """Refuses spaces that the same network and replay could not serve."""
        if self._signature() != other._signature() or not all(
            np.can_cast(theirs, ours) or ours.kind == "f"
            for (_, ours), (_, theirs) in zip(self.specs, other.specs, strict=True)
        ):
            raise ValueError(f"This agent is built for {self}. Make a new agent for {other}.")

    def _signature(self) -> Any:
        leaves = [
            (
                leaf.path,
                leaf.space.shape,
                leaf.choices,
                np.ravel(getattr(leaf.space, "start", 0)).tolist(),
            )
            for leaf in self.leaves
        ]
        return leaves, self.actions.space, self.mask_key

    def __str__(self) -> str:
        mask = "" if self.mask_key is None else f", masked by {self.mask_key!r}"
        return f"observations {self.observation_space} and actions {self.actions.space}{mask}"

    def get_config(self) -> dict[str, Any]:
        return {
            "observation": space_to_config(self.observation_space),
            "action": space_to_config(self.actions.space),
            "mask_key": self.mask_key,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        observation, action = (space_from_config(config[key]) for key in ("observation", "action"))
        return cls(observation, action, config["mask_key"])


def _named_apart(leaves: Iterator[Leaf]) -> Iterator[Leaf]:
    taken = set()
    for leaf in leaves:
        while leaf.name in taken:
            leaf = leaf._replace(tail=f"{leaf.tail}_")
        taken.add(leaf.name)
        yield leaf


def _leaves(space: Any, path: Path) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield Leaf(path, space)
    else:
        raise ValueError(
            "Observations must be Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a "
            f"Dict or Tuple of those: wrap the environment in an ObservationWrapper. "
            f"Received: {space!r}"
        )
