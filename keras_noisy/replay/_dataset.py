"""Logged steps, checked once."""

import collections
import functools
import zlib
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.envs import MASK, Spaces, in_order_of
from keras_noisy.replay import _minari
from keras_noisy.replay._columns import (
    pieces,
    read_actions,
    read_column,
    read_leaf,
    read_mask_column,
    require,
)
from keras_noisy.replay._single_steps import single_steps
from keras_noisy.replay._transition import Columns
from keras_noisy.replay._uniform import Uniform
from keras_noisy.saving import atomic_path, read_state, write_state

_KIND, _VERSION = "logged data set", 1
_NUMBER = gym_spaces.Box(-np.inf, np.inf, (), np.float32)
_FLAG = gym_spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]


class Dataset:
    """Logged steps in time order, for `fit_offline` and `Imitation.fit`.

    A column may be an array, a list or a pandas column, with a row for each step. For a `Dict`
    space, observations are a dict of columns, a `DataFrame` with those names, or a list of dicts.
    The data is copied, and each argument becomes a read-only attribute.

    A row whose `next_observations` is not the next row's observation ends a stretch, and no
    recurrent sequence crosses that. So an agent without memory takes shuffled rows too.

    Args:
        observation_space, action_space: The Gymnasium spaces of one environment.
        observations: What was seen before each action.
        actions: What was executed.
        rewards: What each action earned.
        next_observations: What followed it, before any reset.
        terminations: Whether that was an end, after which nothing is earned.
        truncations: Whether the episode was only cut short there.
        action_masks: 1 for each action that was legal, `(rows, A)`.
        next_action_masks: Likewise for `next_observations`. `None` takes the next row's. After a
            truncation that row is another episode's, so `fit_offline` then needs this column.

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
        leaves = {
            name: [read_leaf(name, given, observation_space, leaf) for leaf in spaces.leaves]
            for name, given in nested.items()
        }
        self._leaves, self._next_leaves = leaves.values()
        self.observations, self.next_observations = map(spaces.nest, leaves.values())
        self.actions = read_actions(actions, action_space)
        self.rewards = read_column("rewards", rewards, _NUMBER)
        self.terminations = read_column("terminations", terminations, _FLAG)
        truncations = np.zeros(len(self), bool) if truncations is None else truncations
        self.truncations = read_column("truncations", truncations, _FLAG)
        self.action_masks = self._read_masks("action_masks", action_masks)
        self.next_action_masks = self._read_masks(
            "next_action_masks", in_order_of(action_masks, next_action_masks)
        )
        # Set where the rows of a replay sum several rewards, and that could not be undone.
        self._discounts: np.ndarray | None = None
        self._gamma: float | None = None
        self._require_equal_lengths()
        self._stretch_ends = self._find_stretch_ends()
        # Which rows need the mask after them for a target, and lack it.
        self._lacks_next_mask = np.zeros(len(self), bool)
        # Such a row is refused, unless it is the last or was read from a file of 0.2.0.
        self._refused_row: int | None = None
        self._complete_masks()
        for column in keras.tree.flatten(self._given()):
            if column is not None:
                column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps, with {self._spaces!s:.300}>"

    @classmethod
    def from_minari(cls, dataset: Any, *, clip_actions: bool = False) -> Self:
        """Takes a Minari data set, or the id of a local one. It needs the `minari` extra.

        A `Text` entry of a `Dict` is left out if it never changes. Any other text becomes a `Box`
        of its code points, padded with zeros.

        Args:
            dataset: The data set or its id.
            clip_actions: Whether the environment clipped `Box` actions to its bounds, so that a
                logged action outside them stands for the nearest one inside.

        Raises:
            ValueError: For an incomplete episode or a bad value. It names the episode.
        """
        clip_actions = checks.flag("clip_actions", clip_actions)
        if isinstance(dataset, str):
            dataset = checks.import_extra("minari", "minari").load_dataset(dataset)
        if not hasattr(dataset, "iterate_episodes"):
            raise TypeError(f"Expected a Minari data set or its id. Received: {dataset!r:.200}")
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
        if not episodes:
            raise ValueError("The Minari data set has no episode.")
        observations = [episode.observations for episode in episodes]
        observation_space = _minari.numeric_space(dataset.observation_space, observations)
        action_space = dataset.action_space
        Spaces(observation_space, action_space, None)  # No episode is to blame for a wrong space.
        has_masks = any(MASK in (episode.infos or {}) for episode in episodes)
        checked = []
        for episode in episodes:
            try:
                columns = _minari.episode_columns(episode, observation_space)
                if has_masks and "action_masks" not in columns:
                    raise ValueError(f"Its `infos` lack {MASK!r}, which other episodes have.")
                columns["actions"] = read_actions(columns["actions"], action_space, clip_actions)
                given = cls(observation_space, action_space, **columns)._given()
            except ValueError as error:
                raise ValueError(
                    f"Episode {episode.id} of the Minari data set is invalid. {error}\nTo leave it "
                    f"out, pass `dataset.filter_episodes(lambda e: e.id != {episode.id})`."
                ) from None
            checked.append({name: given[name] for name in columns})
        columns = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *checked)
        return cls(observation_space, action_space, **columns)

    @classmethod
    def from_replay(cls, replay: Any) -> Self:
        """Takes the single steps that a replay, or an agent's replay, holds, whatever its `n_step`.

        The steps of each environment are together, oldest first.
        """
        replay = getattr(replay, "replay", replay)
        if not (isinstance(replay, Uniform) and len(replay)):
            raise ValueError(
                "Expected a replay with steps in it, or its agent. Those of an open `interact` "
                f"arrive with its next burst, or at `close()`. Received: {replay}"
            )
        storage, spaces = replay._opened(), replay._spaces
        slots = np.arange(storage.written - len(replay), storage.written) % replay.capacity
        gamma = replay._gamma
        rows = single_steps(storage.take(slots) | storage.take_steps(slots), gamma or 0.0)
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
        discounts = rows["discount"]
        may_be_summed = replay._sums and not rows["steps"].all()
        if gamma and (may_be_summed or not np.allclose(discounts[discounts > 0], gamma)):
            data._discounts = discounts
            data._gamma = gamma
        return data

    def save(self, path: PathLike) -> None:
        """Writes one HDF5 file, which replaces an earlier one in a single step."""
        columns = self._given() | {"observations": self._leaves}
        columns["next_observations"] = self._next_leaves
        summed = {"discounts": self._discounts, "gamma": self._gamma}
        state = {"spaces": self._spaces.get_config(), "columns": columns} | summed
        state["lacks_next_mask"] = self._lacks_next_mask
        state["refused_row"] = self._refused_row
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
        if "lacks_next_mask" in state:
            data._lacks_next_mask = state["lacks_next_mask"]
            data._refused_row = state["refused_row"]
        elif data.next_action_masks is not None:
            data._refused_row = None
            # 0.2.0 saved the masks that it had filled in as if they had been given.
            if np.array_equal(data.next_action_masks, data._masks_of_next_rows()):
                data._lacks_next_mask = data._stretch_ends & ~data.terminations
        return data

    def _require_targets(self, uses_masks: bool) -> None:
        """Refuses data from which an agent would learn wrong values."""
        if self._gamma is not None:
            raise ValueError(
                f"This data set's rows span several steps, summed with gamma={self._gamma}, so "
                "their rewards count the logger's later actions as the agent's own. They come from "
                "a replay that an older version saved, or that `replay.add` filled. Make a data "
                "set of single steps, or clone this one with `Imitation.fit(dataset=...)`."
            )
        row = self._refused_row
        if row is None and self._lacks_next_mask.all():
            row = 0
        if uses_masks and row is not None:
            raise ValueError(
                f"The episode is cut at row {row}, and no action is known to be legal after it, "
                "which its target needs. Give the data set `next_action_masks` that allow one, or "
                "mark the row in `terminations` if nothing more can be earned."
            )

    def _steps(self, spaces: Spaces) -> Iterator[Columns]:
        """Yields pieces of it as `(time, 1, ...)` columns, as a collector for `spaces` would.

        `has_target` is false for a row to leave out of a replay, and `cut` marks the end of each
        stretch of the other rows.
        """
        has_target = ~self._lacks_next_mask if spaces.mask_in_info else np.ones(len(self), bool)
        cut = self._stretch_ends | np.append(~has_target[1:], False)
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
                "truncated": self.truncations,
                "has_target": has_target,
                "cut": cut,
            }
            steps |= {name: column[rows] for name, column in own.items()}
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
        return None if masks is None else read_mask_column(name, masks, self._spaces.actions)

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
            self._lacks_next_mask = ends & ~self.terminations
            self.next_action_masks = self._masks_of_next_rows()
        for rows in pieces(len(self), actions.size):
            taken = actions.from_env(self.actions[rows]).reshape(len(masks[rows]), -1)
            legal = np.take_along_axis(masks[rows], taken + actions.starts, 1)
            require("actions", legal, self.actions[rows], rows, "legal by its `action_masks`")
            following = self.next_action_masks[rows]
            playable = np.logical_or.reduceat(following, actions.starts, 1).all(1)
            wanted = "a mask that allows an action"
            require("next_action_masks", playable | has_ended[rows], following, rows, wanted)
            self._lacks_next_mask[rows] |= ~(playable | self.terminations[rows])
        if self._lacks_next_mask[:-1].any():
            self._refused_row = int(self._lacks_next_mask.argmax())

    def _masks_of_next_rows(self) -> np.ndarray:
        """Returns each following row's mask, and at the end of a stretch one that allows all."""
        assert self.action_masks is not None
        return np.roll(self.action_masks, -1, 0) | self._stretch_ends[:, None]
