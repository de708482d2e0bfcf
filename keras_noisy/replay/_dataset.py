"""Logged steps as users give them, and their file."""

from typing import Any, Self

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy._common.seeds import fresh_seed
from keras_noisy.envs import MASK, Spaces, in_order_of
from keras_noisy.replay import _minari
from keras_noisy.replay._columns import (
    read_actions,
    read_column,
    read_leaf,
    read_mask_column,
    require,
)
from keras_noisy.replay._log import Log, breaks
from keras_noisy.replay._n_step import PROBABILITY
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._single_steps import noted_rows, single_steps
from keras_noisy.saving import atomic_path, read_state, write_state

_KIND = "logged data set"
_FEWEST_TO_SPLIT = 10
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
        next_observations: What followed it, before any reset. If every row terminates, as a
            bandit's does, it may be left out.
        terminations: Whether that was an end, after which nothing is earned. One value stands for
            all rows.
        truncations: Whether the episode was only cut short there.
        action_masks: 1 for each action that was legal, `(rows, A)`.
        next_action_masks: Likewise for `next_observations`. `None` takes the next row's. After a
            truncation that row is another episode's, so `fit_offline` then needs this column.
        action_probabilities: The probability with which the logging policy took each row's action.
            `evaluate_offline` uses them for a bandit's discrete actions, and fits them otherwise.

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
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        *,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any = None,
        terminations: Any,
        truncations: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
        action_probabilities: Any = None,
    ) -> None:
        spaces = Spaces(observation_space, action_space, None)

        def read_leaves(name: str, given: Any) -> list[np.ndarray]:
            return [read_leaf(name, given, observation_space, leaf) for leaf in spaces.leaves]

        def read_masks(name: str, given: Any) -> np.ndarray | None:
            return None if given is None else read_mask_column(name, given, spaces.actions)

        next_observations = in_order_of(observations, next_observations)
        next_action_masks = in_order_of(action_masks, next_action_masks)
        self.observation_space = observation_space
        self.action_space = action_space
        leaves = read_leaves("observations", observations)
        self.rewards = read_column("rewards", rewards, _NUMBER)
        self.terminations = _read_flags("terminations", terminations, rows=len(self))
        self.truncations = _read_flags("truncations", truncations, rows=len(self))
        next_leaves = leaves
        if next_observations is not None:
            next_leaves = read_leaves("next_observations", next_observations)
        elif not self.terminations.all():
            raise ValueError(
                f"Row {self.terminations.argmin()} does not terminate, so its target needs "
                "`next_observations`. If each row is a whole episode, pass `terminations=True`."
            )
        self.action_probabilities = _read_probabilities(action_probabilities, spaces, len(self))
        self.observations = spaces.nest(leaves)
        self.next_observations = spaces.nest(next_leaves)
        self.actions = read_actions(actions, spaces.actions)
        self.action_masks = read_masks("action_masks", action_masks)
        self.log = Log(
            spaces=spaces,
            observations=leaves,
            next_observations=next_leaves,
            actions=self.actions,
            rewards=self.rewards,
            terminations=self.terminations,
            truncations=self.truncations,
            action_masks=self.action_masks,
            next_action_masks=read_masks("next_action_masks", next_action_masks),
        )
        self.next_action_masks = self.log.next_action_masks

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps, with {self.log.spaces!s:.300}>"

    def split(self, share: float, *, seed: int | None = None) -> tuple[Self, Self]:
        """Returns two data sets of whole episodes. The second has about `share` of the rows.

        A log of fewer than ten episodes is cut into tenths first. `None` as `seed` follows
        `keras.utils.set_random_seed`.
        """
        share = checks.number("share", share, 0, 1)
        seed = checks.optional_integer("seed", seed, 0)
        rng = np.random.default_rng(fresh_seed() if seed is None else seed)
        is_first = np.roll(self.log.stretch_ends, 1)
        if is_first.sum() < _FEWEST_TO_SPLIT:
            is_first[:: max(1, len(self) // _FEWEST_TO_SPLIT)] = True
        episode = is_first.cumsum() - 1
        order = rng.permutation(episode[-1] + 1)
        lengths = np.bincount(episode)[order]
        is_held = np.isin(episode, order[lengths.cumsum() - lengths / 2 < share * len(self)])
        if is_held.all() or not is_held.any():
            raise ValueError(f"A `share` of {share} leaves one part of {self} with no episode.")
        return self._rows(~is_held), self._rows(is_held)

    def _rows(self, is_kept: np.ndarray) -> Self:
        log = self.log
        columns = log.columns() | {"action_probabilities": self.action_probabilities}
        is_cut_here = ~log.stretch_ends & ~np.roll(is_kept, -1)
        columns["truncations"] = log.truncations | is_cut_here
        kept = keras.tree.map_structure(lambda x: None if x is None else x[is_kept], columns)
        data = type(self)(self.observation_space, self.action_space, **kept)
        data.log.gamma = log.gamma
        data.log.discounts = None if log.discounts is None else log.discounts[is_kept]
        data.log.lacks_next_mask |= log.lacks_next_mask[is_kept]
        if log.refused_row is not None and data.log.lacks_next_mask[:-1].any():
            data.log.refused_row = int(data.log.lacks_next_mask.argmax())
        return data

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
        # No episode is to blame for a wrong space.
        kind = Spaces(observation_space, action_space, None).actions
        has_masks = any(MASK in (episode.infos or {}) for episode in episodes)
        checked = []
        for episode in episodes:
            try:
                columns = _minari.episode_columns(episode, observation_space)
                if has_masks and "action_masks" not in columns:
                    raise ValueError(f"Its `infos` lack {MASK!r}, which other episodes have.")
                columns["actions"] = read_actions(columns["actions"], kind, clip_actions)
                given = cls(observation_space, action_space, **columns).log.columns()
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

        The steps of each environment are together, oldest first. They have `action_probabilities`
        if every step's is known, as with `EpsilonGreedy` or `Boltzmann` on `Discrete` actions.
        """
        replay = getattr(replay, "replay", replay)
        if not (isinstance(replay, Replay) and len(replay)):
            raise ValueError(
                "Expected a replay with steps in it, or its agent. Those of an open `interact` "
                f"arrive with its next burst, or at `close()`. Received: {replay}"
            )
        spaces = replay.setup.spaces
        gamma = replay.setup.gamma
        rows = single_steps(noted_rows(replay), gamma)
        masks = {}
        if spaces.mask_in_info:
            masks = {"action_masks": rows[MASK], "next_action_masks": rows[f"next_{MASK}"]}
        discounts = rows["discount"]
        # A replay keeps no mark of a truncation, which shows as a break between two rows.
        is_cut = breaks(
            observations=[rows[name] for name in spaces.fields],
            next_observations=[rows[name] for name in spaces.next_fields],
        )
        data = cls(
            spaces.observation_space,
            spaces.actions.space,
            observations=spaces.nest([rows[name] for name in spaces.fields]),
            actions=spaces.actions.to_env(rows["action"]),
            rewards=rows["reward"],
            next_observations=spaces.nest([rows[name] for name in spaces.next_fields]),
            terminations=discounts == 0,
            truncations=is_cut & (discounts > 0),
            action_probabilities=rows[PROBABILITY] if rows[PROBABILITY].all() else None,
            **masks,
        )
        may_be_summed = replay.steps_per_row > 1 and not rows["steps"].all()
        if gamma and (may_be_summed or not np.allclose(discounts[discounts > 0], gamma)):
            data.log.discounts = discounts
            data.log.gamma = gamma
        return data

    def save(self, path: PathLike) -> None:
        """Writes one HDF5 file, which replaces an earlier one in a single step."""
        log = self.log
        leaves = {"observations": log.observations, "next_observations": log.next_observations}
        if log.spaces.actions.is_nested:
            leaves["actions"] = log.spaces.actions.split(log.actions)
        state = {
            "spaces": log.spaces.get_config(),
            "columns": log.columns() | leaves,
            "action_probabilities": self.action_probabilities,
            "discounts": log.discounts,
            "gamma": log.gamma,
            "lacks_next_mask": log.lacks_next_mask,
            "refused_row": log.refused_row,
        }
        with atomic_path(path) as partial:
            write_state(partial, _KIND, state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads what `save` wrote."""
        state = read_state(path, _KIND)
        spaces = Spaces.from_config(state["spaces"])
        columns = state["columns"] | {"action_probabilities": state.get("action_probabilities")}
        for name in ("observations", "next_observations"):
            columns[name] = spaces.nest(columns[name])
        if spaces.actions.is_nested:
            columns["actions"] = spaces.actions.nest(columns["actions"])
        data = cls(spaces.observation_space, spaces.actions.space, **columns)
        data.log.discounts = state["discounts"]
        data.log.gamma = state["gamma"]
        data.log.lacks_next_mask |= state["lacks_next_mask"]
        data.log.refused_row = state["refused_row"]
        return data


def _read_flags(name: str, given: Any, rows: int) -> np.ndarray:
    if given is None or isinstance(given, bool | np.bool_):
        return np.full(rows, bool(given))
    return read_column(name, given, _FLAG)


def _read_probabilities(given: Any, spaces: Spaces, rows: int) -> np.ndarray | None:
    if given is None:
        return None
    name = "action_probabilities"
    column = read_column(name, np.full(rows, given) if np.isscalar(given) else given, _NUMBER)
    if len(column) != rows:
        raise ValueError(f"`{name}` has {len(column)} rows, and `rewards` has {rows}.")
    is_density = spaces.actions.dtype.kind == "f"
    is_good = (column > 0) & (is_density | (column <= 1))
    require(name, is_good, column, slice(0, rows), "above 0, and for a choice at most 1")
    column.flags.writeable = False
    return column
