"""The inputs on which an export is tried: states like those the agent saw, and invalid ones."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium.spaces import Box, Space

from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy.actions import Actions
from keras_noisy.envs import Spaces, View, discrete_range
from keras_noisy.networks import Network
from keras_noisy.scaling import input_moments

# With fewer stored states than the first number, states are drawn, up to the second.
_FEWEST_ROWS = 32
_MOST_ROWS = 256
# Fewer rows are drawn of large observations, such as screens.
_MOST_DRAWN_VALUES = 8_000_000
# Bounds further apart than this only say that there are none.
_WIDEST_RANGE = 1e6


def typical_states(network: Network, seen: View | None) -> View:
    """Returns the states in `seen` that `act` would take, and drawn ones if those are few."""
    spaces = network.spaces
    if seen is not None and spaces.mask_key is not None:
        # The last state of an episode may have no legal action.
        can_act = np.logical_or.reduceat(seen[-1], spaces.actions.starts, axis=1).all(axis=1)
        seen = [column[can_act] for column in seen]
    if seen is not None and len(seen[0]) >= _FEWEST_ROWS:
        return seen
    drawn = _draw_states(network)
    if seen is None:
        return drawn
    return [np.concatenate(pair)[:_MOST_ROWS] for pair in zip(seen, drawn, strict=True)]


def invalid_rows(
    spaces: Spaces, valid: Sequence[np.ndarray]
) -> Iterator[tuple[int, np.ndarray, str]]:
    """Yields each way to spoil one row of inputs, as far as their dtypes can express it.

    Args:
        spaces: The agent's.
        valid: One row of each input: the leaves, any mask from `info`, and any state.

    Yields:
        The index of an input, a row for it that `act` would refuse, and what is wrong with that.
    """
    mask_index = None
    if spaces.mask_in_info:  # That of the last discrete part is spoiled.
        masks = sum(kind.takes_masks for _, kind in spaces.actions.parts)
        mask_index = len(spaces.leaves) + masks - 1
    if spaces.mask_leaf is not None:
        mask_index = spaces.leaves.index(spaces.mask_leaf)
    for index, row in enumerate(valid):
        values: list[float] = []
        if row.dtype.kind == "f":
            values += [math.nan, -math.inf, 2 * LARGEST_VALUE]
        if index < len(spaces.leaves) and row.size:
            values += _values_outside(spaces.leaves[index].space)
        if index == mask_index:
            yield index, _without_legal_action(row, spaces.actions), "no legal action"
            values.append(2)
        for value in dict.fromkeys(values):
            if row.size and _can_hold(row.dtype, value):
                spoiled = row.copy()
                spoiled.flat[-1] = value
                yield index, spoiled, f"the value {value}"


def _values_outside(space: Space) -> list[int]:
    """Returns values just outside the range of the last entry of a discrete space."""
    bounds = discrete_range(space)
    if bounds is None:
        return []
    low, high = (int(np.ravel(bound)[-1]) for bound in bounds)
    return [low - 1, high + 1]


def _without_legal_action(mask: np.ndarray, actions: Actions) -> np.ndarray:
    empty = mask.copy()
    empty.flat[mask.size - actions.choices[-1] :] = 0
    return empty


def _can_hold(dtype: np.dtype, value: float) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            held = float(dtype.type(value))
        return not math.isfinite(value) or dtype.itemsize > 2 or held == value
    return dtype.kind != "b" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _draw_states(network: Network) -> View:
    spaces = network.spaces
    rng = np.random.default_rng(0)
    width = sum(math.prod(leaf.space.shape) for leaf in spaces.leaves)
    rows = min(_MOST_ROWS, max(2, _MOST_DRAWN_VALUES // max(1, width)))
    moments = input_moments(network)
    masks = _draw_masks(spaces.actions, rows, rng) if spaces.mask_key is not None else None
    view = []
    for index, leaf in enumerate(spaces.leaves):
        space = leaf.space
        shape = (rows, *space.shape)
        bounds = discrete_range(space)
        if leaf is spaces.mask_leaf and masks is not None:
            frames = math.prod(space.shape) // spaces.actions.size
            values = np.tile(masks, frames).reshape(shape)
        elif bounds is None:
            values = _draw_from_box(space, moments.get(index), rows, rng)
        else:
            low, high = bounds
            values = rng.integers(low, high, shape, dtype=space.dtype, endpoint=True)
        view.append(values.astype(space.dtype))
    if masks is not None:
        view.append(masks)
    return view


def _draw_from_box(
    space: Box, moments: tuple[np.ndarray, np.ndarray] | None, rows: int, rng: np.random.Generator
) -> np.ndarray:
    low = np.maximum(space.low.astype(np.float64).ravel(), -LARGEST_VALUE / 2)
    high = np.minimum(space.high.astype(np.float64).ravel(), LARGEST_VALUE / 2)
    normal = rng.standard_normal((rows, len(low)))
    if moments is not None:
        mean, deviation = moments
        values = mean + deviation * normal
    else:
        uniform = low + (high - low) * rng.random(normal.shape)
        values = np.where(high - low <= _WIDEST_RANGE, uniform, np.clip(0, low, high) + normal)
    values = np.clip(values, low, high)
    return (values if space.dtype.kind == "f" else values.round()).reshape(rows, *space.shape)


def _draw_masks(actions: Actions, rows: int, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((rows, actions.size)) < 0.5
    surely_legal = actions.starts + rng.integers(actions.choices, size=(rows, len(actions.choices)))
    np.put_along_axis(masks, surely_legal, True, axis=1)
    return masks
