"""Turns the episodes of a Minari data set into the columns of a `Dataset`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy.envs import MASK

# How Minari's HDF5 files name the parts of a tuple in `infos`.
_TUPLE_KEY = "_index_{}"


def numeric_space(space: spaces.Space, observations: Sequence[Any]) -> spaces.Space:
    """Returns `space` without `Text`, given the observations of every episode.

    An entry of a `Dict` that always holds the same text tells nothing, and is left out. Any other
    text becomes its code points.
    """
    if isinstance(space, spaces.Text):
        return spaces.Box(0, sys.maxunicode, (space.max_length,), np.int32)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(
            numeric_space(part, [each[index] for each in observations])
            for index, part in enumerate(space)
        )
    if not isinstance(space, spaces.Dict):
        return space
    kept = []
    for key, part in space.items():
        values = [each[key] for each in observations if key in each]
        if not (isinstance(part, spaces.Text) and len(set().union(*values)) == 1):
            kept.append((key, numeric_space(part, values)))
    if not kept:
        kept = [(key, numeric_space(part, [])) for key, part in space.items()]
    return spaces.Dict(kept)


def episode_columns(episode: Any, space: spaces.Space) -> dict[str, Any]:
    """Returns the arguments of a `Dataset` of one episode, given what `numeric_space` returned."""
    steps = len(episode.rewards)
    observations, next_observations = _split("observations", episode.observations, space, steps)
    truncations = np.array(episode.truncations)
    if not np.any(episode.terminations[-1:]):
        truncations[-1:] = True
    columns = {
        "observations": observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": next_observations,
        "terminations": episode.terminations,
        "truncations": truncations,
    }
    if MASK in (episode.infos or {}):
        parts = list(_mask_parts(episode.infos[MASK]))
        for part in parts:
            _require_one_more(f"infos[{MASK!r}]", part, steps)
        masks = np.concatenate(parts, axis=1)
        columns["action_masks"] = masks[:-1]
        columns["next_action_masks"] = masks[1:]
    return columns


def _split(name: str, values: Any, space: spaces.Space, steps: int) -> tuple[Any, Any]:
    """Returns the observations before each step, and those after it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        before = {}
        after = {}
        for key in keys:
            label = f"{name}[{key!r}]"
            try:
                part = values[key]
            except LookupError:
                raise ValueError(f"`{label}` is missing.") from None
            before[key], after[key] = _split(label, part, space[key], steps)  # type: ignore[index]
        return before, after
    _require_one_more(name, values, steps)
    if isinstance(values[0], str) and space.shape:
        values = _code_points(name, values, space.shape[0])
    return values[:-1], values[1:]


def _require_one_more(name: str, values: Any, steps: int) -> None:
    if len(values) != steps + 1:
        raise ValueError(
            f"It has {steps} steps, so `{name}` needs {steps + 1} rows: one from the reset, and "
            f"one after each step. Received: {len(values)} rows"
        )


def _code_points(name: str, texts: Sequence[str], length: int) -> np.ndarray:
    codes = np.zeros((len(texts), length), np.int32)
    for row, text in enumerate(texts):
        if len(text) > length:
            raise ValueError(
                f"Row {row} of `{name}` must have at most {length} characters, as its space says. "
                f"Received: {text!r:.200}"
            )
        codes[row, : len(text)] = [ord(character) for character in text]
    return codes


def _mask_parts(masks: Any) -> Iterator[np.ndarray]:
    """Yields `(time, choices)` arrays. A `MultiDiscrete` may have one for each of its entries."""
    if isinstance(masks, Mapping):
        keys = [_TUPLE_KEY.format(index) for index in range(len(masks))]
        if set(keys) != set(masks):
            raise ValueError(
                f"`infos[{MASK!r}]` must be an array or a tuple. Received: keys {list(masks)}"
            )
        masks = tuple(masks[key] for key in keys)
    if isinstance(masks, tuple):
        for part in masks:
            yield from _mask_parts(part)
    else:
        array = np.atleast_1d(masks)
        yield array.reshape(len(array), -1)
