"""Logged steps, checked once."""

import collections
import functools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.envs import MASK, UNKNOWN_MASK, Spaces
from keras_noisy.replay._columns import in_order_of, pieces, read_column, read_leaf, require
from keras_noisy.replay._transition import Columns
from keras_noisy.replay._uniform import Uniform
from keras_noisy.runtime import atomic_path, read_state, write_state

_KIND, _VERSION = "logged data set", 1
_NUMBER = gym_spaces.Box(-np.inf, np.inf, (), np.float32)
_FLAG = gym_spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]


class Dataset:
    """Logged steps in time order, for `fit_offline` and `Imitation.fit`.

    A column may be an array, a list or a pandas column, with a row for each step. For a `Dict`
    space, observations are a dict of columns, a `DataFrame` with those names, or a list of dicts.
    The data is copied, and each argument becomes a read-only attribute.

    A row whose `next_observations` is not the next row's observation ends a stretch, and no target
    sums rewards across that. So shuffled rows are fine, and give one-step targets.

    Args:
        observation_space, action_space: The Gymnasium spaces of one environment.
        observations: What was seen before each action.
        actions: What was executed.
        rewards: What each action earned.
        next_observations: What followed it, before any reset.
        terminations: Whether that was an end, after which nothing is earned.
        truncations: Whether the episode was only cut short there.
        action_masks: 1 for each action that was legal, `(rows, A)`.
        next_action_masks: Likewise for `next_observations`. `None` takes the next row's.

    Raises:
        ValueError: For a wrong length, shape or action, or a value that is not finite. It names
            the column and the row, which counts from 0.

    Examples:
        >>> from gymnasium.spaces import Box, Discrete
        >>> data = kn.Dataset(
        ...     Box(0, 9, (1,)), Discrete(2), observations=[0, 1], actions=[1, 0],
        ...     rewards=[0, 1], next_observations=[1, 2], terminations=[False, True],
        ... )
        >>> len(data)
        2
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminations: Any,
        truncations: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        spaces = self._spaces = Spaces(observation_space, action_space, None)
        next_observations = in_order_of(observations, next_observations)
        nested = {"observations": observations, "next_observations": next_observations}
        leaves = {k: [read_leaf(k, x, leaf) for leaf in spaces.leaves] for k, x in nested.items()}
        self._leaves, self._next_leaves = leaves.values()
        self.observations, self.next_observations = map(spaces.nest, leaves.values())
        self.actions = read_column("actions", actions, action_space, bounded=True)
        self.rewards = read_column("rewards", rewards, _NUMBER)
        self.terminations = read_column("terminations", terminations, _FLAG)
        truncations = np.zeros(len(self), bool) if truncations is None else truncations
        self.truncations = read_column("truncations", truncations, _FLAG)
        self.action_masks = self._read_masks("action_masks", action_masks)
        self.next_action_masks = self._read_masks(
            "next_action_masks", in_order_of(action_masks, next_action_masks)
        )
        # Set where the rows come from a replay that has summed several rewards into each.
        self._discounts: np.ndarray | None = None
        self._gamma: float | None = None
        self._require_equal_lengths()
        self._stretch_ends = self._find_stretch_ends()
        self._complete_masks()
        for column in keras.tree.flatten(self._given()):
            if column is not None:
                column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps, with {self._spaces!s:.300}>"

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """Takes a Minari data set, or the id of a local one. It needs the `minari` extra."""
        if isinstance(dataset, str):
            dataset = checks.import_extra("minari", "minari").load_dataset(dataset)
        if not hasattr(dataset, "iterate_episodes"):
            raise TypeError(f"Expected a Minari data set or its id. Received: {dataset!r:.200}")
        episodes = [_from_episode(episode) for episode in dataset.iterate_episodes()]
        if not episodes:
            raise ValueError("The Minari data set has no episode.")
        columns = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *episodes)
        return cls(dataset.observation_space, dataset.action_space, **columns)

    @classmethod
    def from_replay(cls, replay: Any) -> Self:
        """Takes what a replay, or an agent's replay, holds, oldest first.

        With an `n_step` above 1, a row spans several steps. Its reward is their discounted sum, so
        only an agent with the same `gamma` takes it.
        """
        replay = getattr(replay, "replay", replay)
        if not (isinstance(replay, Uniform) and len(replay)):
            raise ValueError(
                "Expected a replay with steps in it, or its agent. Those of an open `interact` "
                f"arrive with its next burst, or at `close()`. Received: {replay}"
            )
        storage, spaces = replay._opened(), replay._spaces
        rows = storage.take(
            np.arange(storage.written - len(replay), storage.written) % replay.capacity
        )
        masks = {f"{name}s": rows[name] for name in (MASK, f"next_{MASK}") if spaces.mask_in_info}
        data = cls(
            spaces.observation_space,
            spaces.actions.space,
            observations=spaces.nest([rows[name] for name in spaces.fields]),
            actions=spaces.actions.to_env(rows["action"]),
            rewards=rows["reward"],
            next_observations=spaces.nest([rows[name] for name in spaces.next_fields]),
            terminations=rows["discount"] == 0,
            **masks,
        )
        discounts, gamma = rows["discount"], replay._gamma
        # A one-step agent may have loaded a replay whose rows span several steps.
        if gamma and (replay._sums or not np.allclose(discounts[discounts > 0], gamma)):
            data._discounts, data._gamma = discounts, gamma
        return data

    def save(self, path: PathLike) -> None:
        """Writes one HDF5 file, which replaces an earlier one in a single step."""
        columns = self._given() | {"observations": self._leaves}
        columns["next_observations"] = self._next_leaves
        summed = {"discounts": self._discounts, "gamma": self._gamma}
        state = {"spaces": self._spaces.get_config(), "columns": columns} | summed
        with atomic_path(path) as partial:
            write_state(partial, _KIND, _VERSION, state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads what `save` wrote."""
        state = read_state(path, _KIND, _VERSION)
        spaces, columns = Spaces.from_config(state["spaces"]), state["columns"]
        columns |= {
            name: spaces.nest(columns[name]) for name in ("observations", "next_observations")
        }
        data = cls(spaces.observation_space, spaces.actions.space, **columns)
        data._discounts, data._gamma = state["discounts"], state["gamma"]
        return data

    def _steps(self, spaces: Spaces) -> Iterator[Columns]:
        """Yields pieces of it as `(time, 1, ...)` columns, as a collector for `spaces` would.

        `cut` marks the ends of the stretches. Summed rows have a `discount`.
        """
        for rows in pieces(len(self), sum(leaf[0].size for leaf in self._leaves)):
            steps = {"action": spaces.actions.from_env(self.actions[rows])}
            for names, leaves, masks in (
                (spaces.fields, self._leaves, self.action_masks),
                (spaces.next_fields, self._next_leaves, self.next_action_masks),
            ):
                masks = masks[rows] if masks is not None and spaces.mask_in_info else None
                view = spaces.flatten(spaces.nest([leaf[rows] for leaf in leaves]), masks)
                steps |= dict(zip(names, view, strict=True))
            own = {
                "reward": self.rewards,
                "terminated": self.terminations,
                "cut": self._stretch_ends,
            }
            own |= {"truncated": self.truncations, "discount": self._discounts}  # type: ignore[dict-item]
            steps |= {name: column[rows] for name, column in own.items() if column is not None}
            steps["valid"] = np.ones(len(steps["action"]), bool)
            yield {name: column[:, None] for name, column in steps.items()}

    @functools.cached_property
    def _checksum(self) -> int:
        columns = [x for x in keras.tree.flatten(self._given()) if x is not None]
        return functools.reduce(lambda total, column: zlib.crc32(column.data, total), columns, 0)

    def _given(self) -> dict[str, Any]:
        names = "observations actions rewards next_observations terminations truncations"
        return {x: getattr(self, x) for x in (*names.split(), f"{MASK}s", f"next_{MASK}s")}

    def _read_masks(self, name: str, masks: Any) -> np.ndarray | None:
        if masks is None:
            return None
        if self._spaces.actions.continuous:
            raise ValueError(f"`{name}` needs discrete actions, not {self.action_space}.")
        return read_column(name, masks, gym_spaces.MultiBinary(self._spaces.actions.size)).view(
            bool
        )

    def _require_equal_lengths(self) -> None:
        columns = keras.tree.flatten_with_path(self._given())
        lengths = {path: len(column) for path, column in columns if column is not None}
        [(usual, _)] = collections.Counter(lengths.values()).most_common(1)
        for (name, *keys), length in lengths.items():
            if length != usual:
                label = name + "".join(f"[{key!r}]" for key in keys)
                raise ValueError(
                    f"`{label}` has {length} rows and the other columns have {usual}, so row "
                    f"{min(length, usual)} is incomplete. Each column needs one for each step."
                )
        if not usual:
            raise ValueError("The columns have no rows.")

    def _find_stretch_ends(self) -> np.ndarray:
        ends = self.terminations | self.truncations
        ends[-1] = True
        for now, following in zip(self._leaves, self._next_leaves, strict=True):
            for rows in pieces(len(self) - 1, now[0].size):
                differs = following[rows] != now[1:][rows]
                ends[rows] |= differs.reshape(len(differs), -1).any(1)
        return ends

    def _complete_masks(self) -> None:
        masks, actions, ends = self.action_masks, self._spaces.actions, self._stretch_ends
        if masks is None:
            if self.next_action_masks is not None:
                raise ValueError("`next_action_masks` needs `action_masks` too.")
            return
        has_ended = self.terminations | self.truncations
        if self.next_action_masks is None:
            if (unknown := (ends & ~has_ended)[:-1]).any():
                raise ValueError(
                    f"Row {unknown.argmax()} is not followed by its next step, so the mask after "
                    "it is unknown. Pass `next_action_masks`."
                )
            if (self.truncations & ~self.terminations).any():
                warnings.warn(f"{UNKNOWN_MASK} Pass `next_action_masks`.", stacklevel=3)
            self.next_action_masks = np.roll(masks, -1, 0)
            self.next_action_masks[ends] = True
        for rows in pieces(len(self), actions.size):
            taken = actions.from_env(self.actions[rows]).reshape(len(masks[rows]), -1)
            legal = np.take_along_axis(masks[rows], taken + actions.starts, 1)
            require("actions", legal, self.actions[rows], rows, "legal by its `action_masks`")
            following = self.next_action_masks[rows]
            playable = np.logical_or.reduceat(following, actions.starts, 1) | has_ended[rows, None]
            require("next_action_masks", playable, following, rows, "a mask that allows an action")


def _from_episode(episode: Any) -> dict[str, Any]:
    """Minari gives one more observation and `info` than there are steps."""

    def before_and_after(name: str, values: Any) -> dict[str, Any]:
        parts = {name: slice(-1), f"next_{name}": slice(1, None)}
        return {k: keras.tree.map_structure(lambda x, s=s: x[s], values) for k, s in parts.items()}

    columns = {name: getattr(episode, name) for name in ("actions", "rewards", "terminations")}
    columns["truncations"] = np.append(episode.truncations[:-1], not episode.terminations[-1])
    if MASK in (episode.infos or {}):
        columns |= before_and_after(f"{MASK}s", np.asarray(episode.infos[MASK]))
    return columns | before_and_after("observations", episode.observations)
