"""An action that is a `Dict` or a `Tuple` of parts.

Its network's form is flat: the entries of all discrete parts, and then those of all `Box` parts.
So a nest of choices is a `MultiDiscrete` to an algorithm, and a nest of `Box`es is one `Box`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy._common.tables import pick_column, read_numbers
from keras_noisy.actions._actions import Actions, Part, Reference, actions_for
from keras_noisy.actions._box import BoxActions
from keras_noisy.actions._multi_discrete import MultiDiscreteActions

Tensor = Any


class Nested(Actions):
    """Converts between the flat form and the nest. A subclass says what the flat form means."""

    def __init__(self, space: spaces.Dict | spaces.Tuple) -> None:
        parts = list(find_parts(space))
        self._set_up_flat_form(parts)
        self.space = space
        self._parts = parts
        # Where each part lies in a flat action, and in a flat mask.
        self._part_columns: list[slice] = []
        self._mask_columns: list[slice] = []
        starts = {True: 0, False: len(self.choices)}
        first_choice = 0
        for _, kind in parts:
            start = starts[kind.takes_masks]
            starts[kind.takes_masks] += math.prod(kind.shape)
            self._part_columns.append(slice(start, starts[kind.takes_masks]))
            self._mask_columns.append(slice(first_choice, first_choice + sum(kind.choices)))
            first_choice += sum(kind.choices)

    def _set_up_flat_form(self, parts: list[Part]) -> None:
        raise NotImplementedError

    @property
    def parts(self) -> list[Part]:
        return self._parts

    def signature(self) -> object:
        return [(path, kind.signature()) for path, kind in self.parts]

    def require_finite_bounds(self) -> None:
        for _, kind in self.parts:
            kind.require_finite_bounds()

    def nest(self, values: Sequence[Any]) -> Any:
        return _arranged(self.space, iter(values), keeps=lambda space: True)

    def nest_masks(self, masks: Sequence[Any]) -> Any:
        return _arranged(self.space, iter(masks), keeps=_has_choices)

    def split(self, actions: Any) -> list[Any]:
        columns = []
        for part in self.parts:
            try:
                columns.append(pick_column(actions, self.space, part.path))
            except (LookupError, TypeError):
                raise ValueError(
                    f"An action must have the part {list(part.path)}, as {self.space} says. "
                    f"Received: {actions!r:.200}"
                ) from None
        return columns

    def split_mask(self, mask: Any) -> list[Any]:
        return list(_mask_parts(self.space, mask))

    def to_env(self, actions: np.ndarray) -> Any:
        return self.nest([kind.to_env(flat) for kind, flat in self._flat_parts(actions)])

    def to_list(self, actions: np.ndarray) -> list[Any]:
        columns = [kind.to_list(flat) for kind, flat in self._flat_parts(actions)]
        return [self.nest(row) for row in zip(*columns, strict=True)]

    def from_env(self, actions: Any) -> np.ndarray:
        given = []
        for (path, kind), column in zip(self.parts, self.split(actions), strict=True):
            numbers = read_numbers(f"action{list(path)}", column, kind.space.shape)
            try:
                given.append(kind.from_env(numbers))
            except ValueError as error:
                raise ValueError(f"{error} That is the part {list(path)}.") from None
        counts = [len(column) for column in given]
        if len(set(counts)) > 1:
            raise ValueError(f"Each part of the actions needs as many rows. Received: {counts}")
        flat = np.empty((counts[0], *self.shape), self.dtype)
        for column, columns in zip(given, self._part_columns, strict=True):
            flat[:, columns] = column.reshape(flat[:, columns].shape)
        return flat

    def from_columns(
        self, actions: Any, read_column: Callable[[Any, tuple[int, ...]], np.ndarray]
    ) -> np.ndarray:
        return self.from_env(actions)

    def to_env_tensor(self, actions: Tensor, is_valid: Tensor | None, has_float64: bool) -> Any:
        return self.nest(
            [
                part.actions.to_env_tensor(actions[:, columns], is_valid, has_float64)
                for part, columns in zip(self.parts, self._part_columns, strict=True)
            ]
        )

    def no_action(self) -> Any:
        return self.nest([kind.no_action() for _, kind in self.parts])

    def contains(self, actions: Any) -> np.ndarray:
        pairs = zip(self.parts, self.split(actions), strict=True)
        flags = [part.actions.contains(given).reshape(len(given), -1) for part, given in pairs]
        return np.concatenate(flags, axis=1)

    def differences(self, found: Any, reference: Reference) -> np.ndarray:
        """A `Box` follows from the choices, so it is left out where a near tie went another way."""
        entries = len(self.choices)
        chosen = self.from_env(found)[:, :entries]
        chose_alike = (chosen == self.from_env(reference.actions)[:, :entries]).all(axis=1)
        differences = []
        for (_, kind), own, wanted, columns in zip(
            self.parts,
            self.split(found),
            self.split(reference.actions),
            self._mask_columns,
            strict=True,
        ):
            own_reference = reference._replace(
                actions=wanted,
                scores=None if reference.scores is None else reference.scores[:, columns],
                masks=None if reference.masks is None else reference.masks[:, columns],
            )
            counts = chose_alike | kind.takes_masks
            differences.append(kind.differences(own, own_reference) * counts[:, None])
        return np.concatenate(differences, axis=1)

    def _flat_parts(self, actions: np.ndarray) -> Iterator[tuple[Actions, np.ndarray]]:
        for (_, kind), columns in zip(self.parts, self._part_columns, strict=True):
            flat = actions[:, columns].astype(kind.dtype, copy=False)
            yield kind, flat.reshape(len(flat), *kind.shape)


class NestedChoices(Nested, MultiDiscreteActions):
    """A nest whose parts are all discrete."""

    description = "a nest of discrete actions"

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return sorts_of_parts(space) == {"choice"}

    def _set_up_flat_form(self, parts: list[Part]) -> None:
        MultiDiscreteActions.__init__(self, joined_choices(parts))


class NestedBoxes(Nested, BoxActions):
    """A nest whose parts are all `Box`es."""

    description = "a nest of Box actions"

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return sorts_of_parts(space) == {"box"}

    def _set_up_flat_form(self, parts: list[Part]) -> None:
        BoxActions.__init__(self, joined_box(parts))


def find_parts(space: spaces.Space, path: tuple[str | int, ...] = ()) -> Iterator[Part]:
    if not _is_nest(space):
        yield Part(path, actions_for(space))
        return
    for key, part in _items(space):
        yield from find_parts(part, (*path, key))


def sorts_of_parts(space: spaces.Space) -> set[str]:
    """Returns which of "choice" and "box" a nest has, and nothing for any other space."""
    if not _is_nest(space):
        return set()
    return {"choice" if kind.takes_masks else "box" for _, kind in find_parts(space)}


def joined_choices(parts: list[Part]) -> spaces.MultiDiscrete:
    return spaces.MultiDiscrete([count for _, kind in parts for count in kind.choices])


def joined_box(parts: list[Part]) -> spaces.Box:
    boxes = [kind.space for _, kind in parts if not kind.takes_masks]
    low = np.concatenate([box.low.ravel() for box in boxes], dtype=np.float64)
    high = np.concatenate([box.high.ravel() for box in boxes], dtype=np.float64)
    return spaces.Box(low, high, dtype=np.float64)


def _is_nest(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple) and len(space) > 0


def _items(space: Any) -> list[tuple[str | int, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def _has_choices(space: spaces.Space) -> bool:
    if _is_nest(space):
        return any(_has_choices(part) for _, part in _items(space))
    return not BoxActions.takes(space)


def _arranged(space: spaces.Space, values: Iterator[Any], keeps: Callable[..., bool]) -> Any:
    if not _is_nest(space):
        return next(values)
    kept = {key: _arranged(part, values, keeps) for key, part in _items(space) if keeps(part)}
    return kept if isinstance(space, spaces.Dict) else tuple(kept.values())


def _mask_parts(space: spaces.Space, mask: Any) -> Iterator[Any]:
    """Yields the mask of each discrete part. A `Box` part may be left out, or be `None`."""
    if not _is_nest(space):
        yield mask
        return
    masked = [(key, part) for key, part in _items(space) if _has_choices(part)]
    keys = [key for key, _ in masked]
    if mask is None:
        given = [None] * len(keys)
    elif isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim == 1:
        # A `VectorEnv` keeps the tuples of its rows as they are.
        yield from map(list, zip(*(_mask_parts(space, row) for row in mask), strict=True))
        return
    elif isinstance(space, spaces.Dict) and isinstance(mask, Mapping) and set(keys) <= set(mask):
        # A `VectorEnv` adds an entry that says which of its rows have the key.
        known = {*space.keys(), *(f"_{key}" for key in space.spaces)}
        for key in mask.keys() - known:
            raise ValueError(f"an action mask has the key {key!r}, which {space} lacks.")
        given = [mask[key] for key in keys]
    elif _is_sequence_for(space, mask, length=len(keys)):
        given = list(mask)
    elif _is_sequence_for(space, mask, length=len(_items(space))):
        given = [mask[key] for key in keys]
    else:
        raise ValueError(
            f"an action mask must be nested as {space} is, with a mask or None under each of "
            f"{keys}. Received: {mask!r:.200}."
        )
    for (_, part), own in zip(masked, given, strict=True):
        yield from _mask_parts(part, own)


def _is_sequence_for(space: spaces.Space, mask: Any, length: int) -> bool:
    is_sequence = isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list)
    return is_sequence and len(mask) == length
