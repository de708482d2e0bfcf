"""A batch of transitions, as users see it and as flat columns."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.envs import MASK, Spaces, in_order_of, read_numbers, read_reward, require_legal

Columns = dict[str, np.ndarray]


class Transition(NamedTuple):
    """A batch of transitions of one step or several.

    Attributes:
        observation: As the environment gives them, with a leading batch axis.
        action: As the environment takes them. Within a loss, discrete actions count from 0.
        reward: The discounted sum of the rewards, `(B,)`.
        discount: The weight of the next state's value: `gamma**n`, or 0 at a terminal state.
        next_observation: The observation after the last step.
        action_mask: Which actions were legal, `(B, A)`, or `None` for all.
        next_action_mask: Which are legal next. An agent that learns with masks needs it, unless
            every discount is 0.
        weight: The importance of each example in the loss, or `None` for 1.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    action_mask: Any = None
    next_action_mask: Any = None
    weight: Any = None


def from_columns(columns: Mapping[str, Any], spaces: Spaces) -> Transition:
    """Nests flat columns. The actions stay as a network counts them."""
    return Transition(
        observation=spaces.nest([columns[name] for name in spaces.fields]),
        action=columns["action"],
        reward=columns["reward"],
        discount=columns["discount"],
        next_observation=spaces.nest([columns[name] for name in spaces.next_fields]),
        action_mask=columns.get(MASK),
        next_action_mask=columns.get(f"next_{MASK}"),
        weight=columns.get("weight"),
    )


def to_columns(batch: Transition, spaces: Spaces) -> Columns:
    """Flattens a user's batch, and checks it."""
    if not isinstance(batch, Transition):
        raise TypeError(f"Expected a `kn.Transition`. Received: {type(batch).__name__}")
    read_column = functools.partial(read_numbers, "action")
    columns = {"action": spaces.actions.from_columns(batch.action, read_column)}
    next_observation = in_order_of(batch.observation, batch.next_observation)
    next_mask = in_order_of(batch.action_mask, batch.next_action_mask)
    # A view ends with a mask if the batch has one, even where the spaces have none.
    names = [*spaces.fields[: len(spaces.leaves)], MASK]
    view = spaces.checked(batch.observation, batch.action_mask)
    columns.update(zip(names, view, strict=False))
    next_view = spaces.checked(next_observation, next_mask)
    columns.update(zip([f"next_{name}" for name in names], next_view, strict=False))
    size = len(columns["action"])
    numbers = {"reward": batch.reward, "discount": batch.discount}
    if batch.weight is not None:
        numbers["weight"] = batch.weight
    for name, given in numbers.items():
        columns[name] = read_numbers(name, given, ()).astype(np.float32)
        if columns[name].shape != (size,):
            raise ValueError(
                f"`{name}` must have shape ({size},), one value for each action. "
                f"Received: shape {columns[name].shape}"
            )
    for name, column in columns.items():
        if len(column) != size or not size:
            raise ValueError(f"The batch has {size} actions and {len(column)} rows of `{name}`.")
        if not np.isfinite(column).all():
            raise FloatingPointError(f"The batch's `{name}` is not finite.")
    try:
        read_reward(columns["reward"][np.abs(columns["reward"]).argmax()])
    except ValueError as error:
        raise ValueError(f"Cannot take this batch: {error}") from None
    return columns


def to_target_columns(batch: Transition, spaces: Spaces) -> Columns:
    """As `to_columns`, for a batch whose targets take the best legal action in the next state."""
    columns = to_columns(batch, spaces)
    goes_on = columns["discount"] != 0
    if spaces.mask_in_info and batch.next_action_mask is None and goes_on.any():
        raise ValueError(
            f"This agent learns with masks, and row {goes_on.argmax()} of the batch does not "
            "terminate, so its target needs the next mask. Pass it as `next_action_mask`."
        )
    if f"next_{MASK}" in columns:
        try:
            require_legal(columns[f"next_{MASK}"][goes_on], spaces.actions)
        except ValueError as error:
            raise ValueError(f"Cannot take this batch's `next_action_mask`: {error}") from None
    return columns
