"""The checked columns of a data set, and which of its rows an agent can learn from."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_noisy.envs import Spaces, View
from keras_noisy.replay._columns import pieces, require
from keras_noisy.replay._transition import Columns

_ROUNDING_STEPS = 8
_ROWS_FOR_SIZE = 100


@dataclasses.dataclass(eq=False, repr=False)
class Log:
    """What agents read of a `Dataset`. It checks that the columns fit together, and locks them.

    The arguments are those of `Dataset`, with the observations as one array for each leaf.

    Attributes:
        stretch_ends: Which rows are not followed by the next step of their episode.
        lacks_next_mask: Which rows need the mask after them for a target, and lack it.
        refused_row: A row of those for which the data set is refused. The last row never is.
        discounts, gamma: Set if the rows sum several rewards, and that could not be undone.
    """

    spaces: Spaces
    observations: list[np.ndarray]
    next_observations: list[np.ndarray]
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None
    next_action_masks: np.ndarray | None

    def __post_init__(self) -> None:
        self._require_equal_lengths()
        self.stretch_ends = self._find_stretch_ends()
        self.lacks_next_mask = np.zeros(len(self), bool)
        self.refused_row: int | None = None
        self.discounts: np.ndarray | None = None
        self.gamma: float | None = None
        if self.action_masks is not None:
            if self.next_action_masks is None:
                self.next_action_masks = self._masks_of_next_rows(self.action_masks)
                self.lacks_next_mask = self.stretch_ends & ~self.terminations
            self._check_masks(self.action_masks, self.next_action_masks)
        elif self.next_action_masks is not None:
            raise ValueError("`next_action_masks` needs `action_masks` too.")
        for column in self._arrays():
            column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.rewards)

    def network_actions(self, rows: slice | np.ndarray) -> np.ndarray:
        """Returns the actions of some rows in the network's form."""
        kind = self.spaces.actions
        return kind.from_env(kind.nest([column[rows] for column in kind.split(self.actions)]))

    def columns(self) -> dict[str, Any]:
        """Returns the arguments that make the same `Dataset`."""
        return {
            "observations": self.spaces.nest(self.observations),
            "actions": self.actions,
            "rewards": self.rewards,
            "next_observations": self.spaces.nest(self.next_observations),
            "terminations": self.terminations,
            "truncations": self.truncations,
            "action_masks": self.action_masks,
            "next_action_masks": self.next_action_masks,
        }

    @functools.cached_property
    def checksum(self) -> int:
        """Tells data sets apart. Saved agents hold it, so the way it is computed is file format."""
        total = 0
        for column in self._arrays():
            total = zlib.crc32(column.data, total)
        return total

    def require_targets(self, spaces: Spaces) -> None:
        """Refuses data from which an agent for `spaces` would learn wrong values."""
        if self.gamma is not None:
            raise ValueError(
                f"This data set's rows span several steps, summed with gamma={self.gamma}, so "
                "their rewards count the logger's later actions as the agent's own. They come from "
                "a replay that kept no record of its single steps, such as one that `replay.add` "
                "filled. Make a data set of single steps, or clone this one with "
                "`Imitation.fit(dataset=...)`."
            )
        row = self.refused_row
        if row is None and self.lacks_next_mask.all():
            row = 0
        if spaces.mask_in_info and row is not None:
            raise ValueError(
                f"The episode is cut at row {row}, and no action is known to be legal after it, "
                "which its target needs. Give the data set `next_action_masks` that allow one, or "
                "mark the row in `terminations` if nothing more can be earned."
            )

    def view(self, spaces: Spaces) -> View:
        """Returns all the observations and masks, as a policy for `spaces` takes them."""
        return _view(spaces, self.observations, self.action_masks, slice(None))

    def next_view(self, spaces: Spaces) -> View:
        return _view(spaces, self.next_observations, self.next_action_masks, slice(None))

    def steps(self, spaces: Spaces) -> Iterator[Columns]:
        """Yields all rows in `(time, 1, ...)` pieces, as a collector for `spaces` would."""
        return self._pieces(spaces, valid=np.ones(len(self), bool), truncated=self.truncations)

    def steps_with_targets(self, spaces: Spaces) -> Iterator[Columns]:
        """As `steps`, but a row with no target is not `valid`, and each stretch is truncated."""
        has_target = np.ones(len(self), bool)
        if spaces.mask_in_info:
            has_target = ~self.lacks_next_mask
        is_cut = self.stretch_ends | np.append(~has_target[1:], False)
        return self._pieces(spaces, valid=has_target, truncated=is_cut)

    def _pieces(
        self, spaces: Spaces, valid: np.ndarray, truncated: np.ndarray
    ) -> Iterator[Columns]:
        row_size = sum(leaf[0].size for leaf in self.observations)
        for rows in pieces(len(self), row_size):
            steps = {
                "action": self.network_actions(rows),
                "reward": self.rewards[rows],
                "terminated": self.terminations[rows],
                "truncated": truncated[rows],
                "valid": valid[rows],
            }
            view = _view(spaces, self.observations, self.action_masks, rows)
            next_view = _view(spaces, self.next_observations, self.next_action_masks, rows)
            steps.update(zip(spaces.fields, view, strict=True))
            steps.update(zip(spaces.next_fields, next_view, strict=True))
            yield {name: column[:, None] for name, column in steps.items()}

    def _arrays(self) -> list[np.ndarray]:
        return [column for column in keras.tree.flatten(self.columns()) if column is not None]

    def _require_equal_lengths(self) -> None:
        columns = keras.tree.flatten_with_path(self.columns())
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
        return ends | breaks(self.observations, self.next_observations)

    def _masks_of_next_rows(self, masks: np.ndarray) -> np.ndarray:
        """Returns each following row's mask, and at the end of a stretch one that allows all."""
        has_ended = self.terminations | self.truncations
        is_unknown = (self.stretch_ends & ~has_ended)[:-1]
        if is_unknown.any():
            raise ValueError(
                f"Row {is_unknown.argmax()} is not followed by its next step, so the mask after "
                "it is unknown. Pass `next_action_masks`."
            )
        return np.roll(masks, -1, 0) | self.stretch_ends[:, None]

    def _check_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Refuses illegal actions, and notes the rows after which no action is legal."""
        actions = self.spaces.actions
        has_ended = self.terminations | self.truncations
        for rows in pieces(len(self), actions.size):
            taken = self.network_actions(rows)
            is_legal = actions.are_legal(taken, masks[rows])
            if not is_legal.all():
                shown = actions.to_list(taken)
                require("actions", is_legal, shown, rows, "legal by its `action_masks`")
            following = next_masks[rows]
            is_playable = np.logical_or.reduceat(following, actions.starts, 1).all(1)
            wanted = "a mask that allows an action"
            require("next_action_masks", is_playable | has_ended[rows], following, rows, wanted)
            self.lacks_next_mask[rows] |= ~(is_playable | self.terminations[rows])
        if self.lacks_next_mask[:-1].any():
            self.refused_row = int(self.lacks_next_mask.argmax())


def breaks(observations: list[np.ndarray], next_observations: list[np.ndarray]) -> np.ndarray:
    """Returns which rows' next observation is not that of the row after, given each leaf."""
    found = np.zeros(len(observations[0]), bool)
    for now, following in zip(observations, next_observations, strict=True):
        slack = _rounding_of(now)
        for rows in pieces(len(found) - 1, now[0].size):
            if slack is None:
                differs = following[rows] != now[1:][rows]
            else:
                differs = np.abs(following[rows] - now[1:][rows]) > slack
            found[rows] |= differs.reshape(len(differs), -1).any(1)
    return found


def _rounding_of(column: np.ndarray) -> np.ndarray | None:
    """Returns how far two ways of computing each entry may differ, or `None` for integers."""
    if column.dtype.kind != "f":
        return None
    usual_size = np.median(np.abs(column[:_ROWS_FOR_SIZE]), axis=0)
    return _ROUNDING_STEPS * np.finfo(column.dtype).eps * usual_size


def _view(spaces: Spaces, leaves: list[np.ndarray], masks: np.ndarray | None, rows: slice) -> View:
    observations = spaces.nest([leaf[rows] for leaf in leaves])
    if masks is not None and spaces.mask_in_info:
        return spaces.flatten(observations, masks[rows])
    return spaces.flatten(observations)
