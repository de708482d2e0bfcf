"""The rollouts of a user's own loop, and their flat rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_noisy.envs import MASK, Spaces
from keras_noisy.layers import NoiseLayout
from keras_noisy.replay import Columns, Transition, to_columns


class Rollout(NamedTuple):
    """`T` steps in the order in which they were taken, by the policy as it is now.

    It may span episodes. For several environments, put one's steps after another's, and mark the
    last step of each as `truncated`.

    Attributes:
        observation: As the environment gives them, with a leading axis of `T`.
        action: As the environment takes them.
        reward: `(T,)`.
        terminated: Whether the step reached a terminal state, `(T,)`.
        truncated: Whether the episode was cut after it, `(T,)`. The last step counts as cut.
        next_observation: What the step returned, before any reset.
        action_mask: Which actions were legal, `(T, A)`, or `None` for all.
        noise: For an agent with `LayerNoise`, the sample that chose the actions: a list of each
            step's `agent.last_noise`, or one sample as `kn.layers.sample_noise` gives it.
        episode_step: For the linear baseline, each step's place in its episode, `(T,)`. `None`
            counts from the rollout's start and from each episode's end.
    """

    observation: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Any
    action_mask: Any = None
    noise: Any = None
    episode_step: Any = None


def to_rows(rollout: object, spaces: Spaces, layout: NoiseLayout, needs_noise: bool) -> Columns:
    """Flattens a user's rollout, and checks it. An agent that acts with noise `needs_noise`."""
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"A policy-gradient agent takes a `kn.Rollout`. Received: {type(rollout).__name__}"
        )
    batch = Transition(
        observation=rollout.observation,
        action=rollout.action,
        reward=rollout.reward,
        discount=rollout.reward,  # A rollout has no discounts, and this column is dropped below.
        next_observation=rollout.next_observation,
        action_mask=rollout.action_mask,
    )
    rows = to_columns(batch, spaces)
    del rows["discount"]
    size = len(rows["action"])
    rows["terminated"] = _per_step("terminated", rollout.terminated, bool, size)
    rows["truncated"] = _per_step("truncated", rollout.truncated, bool, size)
    rows["truncated"][-1] = True
    ended = rows["terminated"] | rows["truncated"]
    if rollout.episode_step is None:
        rows["episode_step"] = episode_steps(ended, np.zeros(size))
    else:
        rows["episode_step"] = _per_step("episode_step", rollout.episode_step, np.float32, size)
    if MASK in rows:
        _check_legal(rows, spaces)
        if spaces.mask_leaf is None:  # The mask after an episode's last step is not known.
            rows[f"next_{MASK}"] = np.roll(rows[MASK], -1, 0) | ended[:, None]
    if rollout.noise is not None and layout.size:
        rows["noise"] = _packed(rollout.noise, layout, size)
    elif needs_noise:
        raise ValueError(
            "This agent explores with noisy layers, so an update needs the noise that chose each "
            "action. Append `agent.last_noise` to a list after each `act`, and pass it as `noise`."
        )
    return rows


def episode_steps(ended: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Returns each step's place in its episode. `ages` has that of each step after an end."""
    index = np.arange(len(ended))
    starts = np.maximum.accumulate(np.where(np.roll(ended, 1), index, 0))
    return (index - starts + ages[starts]).astype(np.float32)


def _per_step(name: str, values: ArrayLike, dtype: DTypeLike, size: int) -> np.ndarray:
    array = np.array(values, dtype)
    if array.shape != (size,):
        raise ValueError(
            f"`{name}` must have shape ({size},), one value for each action. "
            f"Received: shape {array.shape}"
        )
    return array


def _check_legal(rows: Columns, spaces: Spaces) -> None:
    illegal = ~spaces.actions.are_legal(rows["action"], rows[MASK])
    if illegal.any():
        raise ValueError(
            f"The action of step {illegal.argmax()} is illegal by its mask. Give each step the "
            "mask of its `observation`, not that of its `next_observation`."
        )


def _packed(noise: Any, layout: NoiseLayout, size: int) -> np.ndarray:
    """Returns `(size, layout.size)`. A layer whose path is missing gets zeros: its means."""
    samples = [noise] if isinstance(noise, Mapping) else list(noise)
    rows = size if len(samples) == 1 else 1
    if len(samples) not in (1, size):
        raise ValueError(f"The rollout has {size} actions and {len(samples)} samples of `noise`.")
    places = layout.unpack(np.arange(layout.size)[None], np)
    packed = np.zeros((len(samples), rows, layout.size), np.float32)
    for block, sample in zip(packed, samples, strict=True):
        for path, arrays in (sample or {}).items():
            wanted = {name: place.shape[1:] for name, place in places.get(path, {}).items()}
            shapes = {name: np.shape(array) for name, array in arrays.items()}
            leading = {shape[:1] for shape in shapes.values()}
            received = {name: shape[1:] for name, shape in shapes.items()}
            if received != wanted or not leading <= {(1,), (rows,)}:
                raise ValueError(
                    f"`noise` must be as `kn.layers.sample_noise(agent.network)` gives it, with "
                    f"the paths {list(places)}. Received: {path!r} with the shapes {shapes}"
                )
            for name, array in arrays.items():
                block[:, places[path][name].ravel()] = np.reshape(array, (len(array), -1))
    return packed.reshape(size, -1)
