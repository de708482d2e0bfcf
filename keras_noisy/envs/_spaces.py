"""An environment's spaces, and its observations as flat lists of arrays."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from keras_noisy._common.tables import decode_categories, pick_column, read_numbers
from keras_noisy.actions import actions_for
from keras_noisy.envs._checks import LeafCheck, read_masks, require_legal
from keras_noisy.envs._space_config import space_from_config, space_to_config

#: A policy's input: a batch of each leaf of the observation, then of the action mask if any.
View = list[np.ndarray]
Path = tuple[str | int, ...]

MASK = "action_mask"


class Leaf(NamedTuple):
    """A part of an observation that is one array."""

    path: Path
    space: Any
    #: A suffix that keeps the name unique, as with the keys "a b" and "a_b".
    tail: str = ""

    @property
    def name(self) -> str:
        """A name that TensorFlow accepts, whatever the keys are."""
        keys = self.path
        if not (keys and isinstance(keys[0], str)):
            keys = ("observation", *keys)
        text = "_".join(map(str, keys)) + self.tail
        return re.sub(r"[^A-Za-z0-9_.-]", "_", text.encode("ascii", "backslashreplace").decode())

    @property
    def choices(self) -> list[int]:
        """The number of values of each discrete entry; empty for other spaces."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.nvec.ravel().tolist()
        return []

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class Spaces:
    """An environment's observation space, action space and action-mask key.

    Args:
        observation_space: The space of one environment's observations.
        action_space: The space of its actions.
        mask_key: The entry of the observation, or else of `info`, that holds the action mask.

    Attributes:
        fields: The name of each array of a view.
        specs: The shape and dtype of one row of each.
        view_bytes: The size of one row of all of them.
        text_parts: The names of the parts of a `Dict` that hold text. `observation_space` lacks
            those, since no network can read them.
        has_goals: Whether an environment was seen to follow Gymnasium's convention for goals.
        has_seats: Whether an environment was seen to be a game of several seats.
    """

    def __init__(
        self, observation_space: Any, action_space: spaces.Space, mask_key: str | None
    ) -> None:
        self.text_parts: list[str] = []
        self.has_goals = False
        self.has_seats = False
        observation_space = _without_text(observation_space, left_out=self.text_parts)
        self.observation_space = observation_space
        self.mask_key = mask_key
        self.actions = actions_for(action_space)
        self.leaves = list(_named_apart(_leaves(observation_space, ())))
        self.mask_leaf = next((leaf for leaf in self.leaves if leaf.path == (mask_key,)), None)
        self.fields = [f"observation_{index}" for index in range(len(self.leaves))]
        self.specs = [(leaf.space.shape, leaf.space.dtype) for leaf in self.leaves]
        if mask_key is not None:
            self.fields.append(MASK)
            self.specs.append(((self.actions.size,), np.dtype(bool)))
        self.view_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.specs)
        self.next_fields = [f"next_{field}" for field in self.fields]
        self._is_plain = mask_key is None and self.leaves[0].path == ()
        self._checks = [LeafCheck(leaf.name, leaf.space) for leaf in self.leaves]

    @classmethod
    def detect(
        cls,
        observation_space: Any,
        action_space: spaces.Space,
        info: Mapping[str, Any],
        mask_key: str | None,
    ) -> Self:
        """Looks for the mask, given the `info` of a reset and an agent's `mask_key`."""
        keys = list(info)
        if isinstance(observation_space, spaces.Dict):
            keys += observation_space.keys()
        if mask_key == "auto":
            is_masked = MASK in keys and actions_for(action_space).takes_masks
            mask_key = MASK if is_masked else None
        elif mask_key is not None and mask_key not in keys:
            raise ValueError(
                f"There is no action mask under mask_key={mask_key!r}. After a reset, `info` and "
                f"the observation have the keys {keys}."
            )
        found = cls(observation_space, action_space, mask_key)
        if found.mask_in_info and mask_key not in info:
            raise ValueError(
                "A mask in the observation must be one array, such as "
                f"MultiBinary({found.actions.size}). Join its parts, or give it in `info`. "
                f"Received: {observation_space[mask_key]}"
            )
        return found

    @property
    def mask_in_info(self) -> bool:
        return self.mask_key is not None and self.mask_leaf is None

    def stack(self, observations: Sequence[Any], masks: Any = None) -> View:
        """Makes a checked view of single observations, and of the masks that came with them."""
        if self._is_plain:
            return [self._checks[0].read(observations)]
        return self._view(observations, masks, is_list=True)

    def flatten(self, batch: Any, masks: Any = None) -> View:
        """Makes a checked view of a nested batch. With no `masks`, every action is legal."""
        return self._view(batch, masks, is_list=False)

    def _view(
        self, given: Any, masks: Any, is_list: bool, axes: int = 1, single: bool = True
    ) -> View:
        view = []
        for leaf, check in zip(self.leaves, self._checks, strict=True):
            try:
                part = [leaf.pick(each) for each in given] if is_list else leaf.pick(given)
            except (KeyError, IndexError, TypeError):
                raise _lacks_part(leaf, given) from None
            view.append(check.read(part, axes, single))
            if leaf is self.mask_leaf and masks is None:
                masks = self.newest_mask(view[-1])
        if self.mask_key is None or axes > 1:
            return view
        if masks is None:
            return [*view, np.ones((len(view[0]), self.actions.size), bool)]
        return [*view, read_masks(masks, self.actions)]

    def as_columns(self, batch: Any) -> Any:
        """Returns a nested batch of arrays, given any form of batch that a `Dataset` takes.

        A part that is not numeric or has a wrong shape stays as it is, for `flatten` to refuse.
        """
        parts = []
        for field, leaf in zip(self.fields, self.leaves, strict=False):
            try:
                part = pick_column(batch, self.observation_space, leaf.path)
            except (LookupError, TypeError):
                raise _lacks_part(leaf, batch) from None
            part = decode_categories(leaf.name, part, leaf.space)
            try:
                parts.append(read_numbers(field, part, leaf.space.shape))
            except ValueError:
                parts.append(part)
        return self.nest(parts)

    def newest_mask(self, values: Any) -> Any:
        """Returns the latest frame of a batch of `mask_leaf`, which may be frame-stacked."""
        assert self.mask_leaf is not None
        shape = self.mask_leaf.space.shape
        if shape[-1:] == (self.actions.size,):
            for _ in shape[:-1]:
                values = values[..., -1, :]
        return values

    def checked(
        self, batch: Any, masks: Any = None, *, single: bool = False, axes: int = 1
    ) -> View:
        """Like `flatten`, for a user's arrays with `axes` leading axes or a `single` observation.

        A mask is accepted even where the spaces have none. Sequences get no mask.
        """
        try:
            if single and masks is not None:
                masks = [masks]
            columns = batch
            if axes == 1:
                columns = self.as_columns([batch] if single else batch)
            view = self._view(columns, masks, is_list=False, axes=axes, single=single)
            if masks is not None and self.mask_key is None:
                view.append(read_masks(masks, self.actions))
            sizes = [len(part) for part in view]
            if len(set(sizes)) > 1:
                raise ValueError(
                    "each part of the observations, and any mask, must have as many rows as the "
                    f"others. Received: {sizes} rows"
                )
            if single and len(view) > len(self.leaves):
                require_legal(view[-1], self.actions)
        except (ValueError, FloatingPointError) as error:
            is_pair = type(batch) is tuple and len(batch) == 2 and isinstance(batch[1], dict)
            hint = " `env.reset()` returns (observation, info)." if is_pair else ""
            raise type(error)(f"{str(error)[0].upper()}{str(error)[1:]}{hint}") from None
        return view

    def checked_to_act(self, observation: Any, mask: Any, single: bool) -> View:
        """Makes a view of the observation for `act`, or of a batch for `act_batch`."""
        view = self.checked(observation, mask, single=single)
        if not single and len(view) > len(self.leaves):
            require_legal(view[-1], self.actions)
        if mask is None and self.mask_in_info:
            raise ValueError(
                "This agent learns with a mask, and without one it would choose illegal actions. "
                f"Pass `action_mask=info[{self.mask_key!r}]` or `action_mask=env.action_masks()`."
            )
        return view

    def example(self, rows: int) -> View:
        """Returns a dummy batch of each leaf, within its space."""
        rng = np.random.default_rng(0)
        view = []
        for leaf in self.leaves:
            space = leaf.space
            shape = (rows, *space.shape)
            uniform = rng.random(shape)
            if leaf is self.mask_leaf:
                values = np.ones(shape)
            elif leaf.choices:
                values = space.start + uniform * np.reshape(leaf.choices, space.shape) // 1
            else:
                values = np.clip(2 * uniform, getattr(space, "low", 0), getattr(space, "high", 1))
            view.append(values.astype(space.dtype))
        return view

    def nest(self, parts: Sequence[Any]) -> Any:
        """Arranges one value for each leaf as the space is nested."""
        remaining = iter(parts)

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(map(build, space))
            return next(remaining)

        return build(self.observation_space)

    def require_same(self, other: "Spaces") -> None:
        """Raises unless the same network and replay buffer would work for `other`."""
        if self._signature() != other._signature() or not all(
            np.can_cast(theirs, ours) or ours.kind == "f"
            for (_, ours), (_, theirs) in zip(self.specs, other.specs, strict=True)
        ):
            hint = ""
            if self.mask_key is None and other.mask_key is not None:
                hint = (
                    " This one has learned without a mask. To go on ignoring the mask, save the "
                    "agent, and call `load_weights` on one that has `mask_key=None`."
                )
            elif self.mask_key is not None and other.mask_key is None:
                hint = " To use this one, give it that mask."
            elif _differ_in_order([x.path for x in self.leaves], [x.path for x in other.leaves]):
                hint = " To use this one, give the keys of the `Dict` in the same order."
            raise ValueError(f"This agent is built for {self}. Make a new agent for {other}.{hint}")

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
        return leaves, self.actions.signature(), self.mask_key

    def __str__(self) -> str:
        mask = "" if self.mask_key is None else f", masked by {self.mask_key!r}"
        return f"observations {self.observation_space} and actions {self.actions.space}{mask}"

    def get_config(self) -> dict[str, Any]:
        return {
            "observation": space_to_config(self.observation_space),
            "action": space_to_config(self.actions.space),
            "mask_key": self.mask_key,
            **({"text_parts": self.text_parts} if self.text_parts else {}),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        observation_space = space_from_config(config["observation"])
        action_space = space_from_config(config["action"])
        found = cls(observation_space, action_space, config["mask_key"])
        found.text_parts = list(config.get("text_parts", ()))
        return found


def _without_text(space: Any, left_out: list[str]) -> Any:
    """Returns a `Dict` without its text, unless that is all it has. Adds the keys to `left_out`."""
    if not isinstance(space, spaces.Dict):
        return space
    # MiniGrid's mission is no `Text`, but it has the same dtype.
    text = [key for key, part in space.items() if getattr(part.dtype, "kind", None) == "U"]
    if len(text) == len(space):
        return space
    before = len(left_out)
    left_out += map(str, text)
    kept = [(key, _without_text(part, left_out)) for key, part in space.items() if key not in text]
    return spaces.Dict(kept) if len(left_out) > before else space


def _lacks_part(leaf: Leaf, given: Any) -> ValueError:
    is_ambiguous = isinstance(given, list) and any(isinstance(key, int) for key in leaf.path)
    hint = "A list holds rows, and a tuple holds a column for each part. " if is_ambiguous else ""
    return ValueError(
        f"an observation must have the part {list(leaf.path)}, as its space says. "
        f"{hint}Received: {given!r:.200}."
    )


def _named_apart(leaves: Iterator[Leaf]) -> Iterator[Leaf]:
    taken = set()
    for leaf in leaves:
        while leaf.name in taken:
            leaf = leaf._replace(tail=f"{leaf.tail}_")
        taken.add(leaf.name)
        yield leaf


def _leaves(space: spaces.Space, path: Path) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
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


def _differ_in_order(first: list[Any], second: list[Any]) -> bool:
    return first != second and set(first) == set(second)
