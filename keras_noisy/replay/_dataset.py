"""Logged steps as users give them, and their file."""

from typing import Any, Self

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.envs import MASK, Spaces, in_order_of
from keras_noisy.replay import _minari
from keras_noisy.replay._columns import read_actions, read_column, read_leaf, read_mask_column
from keras_noisy.replay._log import Log
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._single_steps import noted_rows, single_steps
from keras_noisy.saving import atomic_path, read_state, write_state

_KIND = "logged data set"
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
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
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
        next_leaves = read_leaves("next_observations", next_observations)
        self.observations = spaces.nest(leaves)
        self.next_observations = spaces.nest(next_leaves)
        self.actions = read_actions(actions, action_space)
        self.rewards = read_column("rewards", rewards, _NUMBER)
        self.terminations = read_column("terminations", terminations, _FLAG)
        if truncations is None:
            truncations = np.zeros(len(self), bool)
        self.truncations = read_column("truncations", truncations, _FLAG)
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
        return len(self.actions)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps, with {self.log.spaces!s:.300}>"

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

        The steps of each environment are together, oldest first.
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
        data = cls(
            spaces.observation_space,
            spaces.actions.space,
            observations=spaces.nest([rows[name] for name in spaces.fields]),
            actions=spaces.actions.to_env(rows["action"]),
            rewards=rows["reward"],
            next_observations=spaces.nest([rows[name] for name in spaces.next_fields]),
            terminations=discounts == 0,
            **masks,
        )
        may_be_summed = replay.setup.steps_per_row > 1 and not rows["steps"].all()
        if gamma and (may_be_summed or not np.allclose(discounts[discounts > 0], gamma)):
            data.log.discounts = discounts
            data.log.gamma = gamma
        return data

    def save(self, path: PathLike) -> None:
        """Writes one HDF5 file, which replaces an earlier one in a single step."""
        log = self.log
        leaves = {"observations": log.observations, "next_observations": log.next_observations}
        state = {
            "spaces": log.spaces.get_config(),
            "columns": log.columns() | leaves,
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
        columns = state["columns"]
        for name in ("observations", "next_observations"):
            columns[name] = spaces.nest(columns[name])
        data = cls(spaces.observation_space, spaces.actions.space, **columns)
        data.log.discounts = state["discounts"]
        data.log.gamma = state["gamma"]
        data.log.lacks_next_mask |= state["lacks_next_mask"]
        data.log.refused_row = state["refused_row"]
        return data
