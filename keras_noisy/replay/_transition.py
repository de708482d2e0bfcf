"""A batch of transitions, as users see it and as flat columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.envs import MASK, Spaces, read_reward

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
        next_action_mask: Which are legal next.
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
    observation = spaces.nest([columns[name] for name in spaces.fields])
    next_observation = spaces.nest([columns[name] for name in spaces.next_fields])
    action, reward, discount = columns["action"], columns["reward"], columns["discount"]
    optional = map(columns.get, (MASK, f"next_{MASK}", "weight"))
    return Transition(observation, action, reward, discount, next_observation, *optional)


def to_columns(batch: Transition, spaces: Spaces) -> Columns:
    """Flattens a user's batch, and checks it."""
    if not isinstance(batch, Transition):
        raise TypeError(f"Expected a `kn.Transition`. Received: {type(batch).__name__}")
    columns = {"action": spaces.actions.from_env(batch.action)}
    for names, observation, mask, mask_name in (
        (spaces.fields, batch.observation, batch.action_mask, MASK),
        (spaces.next_fields, batch.next_observation, batch.next_action_mask, f"next_{MASK}"),
    ):
        columns.update(zip([*names, mask_name], spaces.checked(observation, mask), strict=False))
    size = len(columns["action"])
    for name in ("reward", "discount") + ("weight",) * (batch.weight is not None):
        columns[name] = np.asarray(getattr(batch, name), np.float32)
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
