"""The uniform replay buffer, which the others build on."""

from typing import Any, NoReturn

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import Part, register
from keras_noisy.envs import MASK, Spaces
from keras_noisy.replay._storage import Storage
from keras_noisy.replay._transition import Columns, Transition, from_columns, to_target_columns

_UNBUILT = "The replay does not know the spaces yet. Call `agent.build_for(env)` first."


class _Sample(Transition):
    """A `Transition` that knows where it was drawn. That is no field, as users unpack those."""

    _origin: Any = None

    def _replace(self, **fields: Any) -> "_Sample":  # type: ignore[override]
        changed = _Sample(*Transition(*self)._replace(**fields))
        changed._origin = self._origin
        return changed


class Unbuilt:
    """Stands for a default replay until its agent is built, to say so to whoever uses it."""

    def add(self, batch: Transition) -> NoReturn:
        raise ValueError(_UNBUILT)

    def sample(self, batch_size: int) -> NoReturn:
        raise ValueError(_UNBUILT)

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<a default replay, which exists once the agent is built>"


@register
class Uniform(Part):
    """Holds the latest transitions, and draws each with equal probability.

    `len(replay)` is the number that it holds. Stacked uint8 frames are stored once each.

    Args:
        capacity: The most transitions that it holds.

    Examples:
        >>> agent = kn.agents.DQN(replay=kn.replay.Uniform(10_000))
        >>> len(agent.replay)
        0
    """

    _rng: np.random.Generator
    _on_add: Any = None
    #: Its agent's gamma, and whether that agent sums several rewards into a row.
    _gamma: float | None = None
    _sums = False

    def __init__(self, capacity: int) -> None:
        self._capacity = checks.integer("capacity", capacity)
        self._storage: Storage | None = None

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._capacity

    def __len__(self) -> int:
        return 0 if self._storage is None else len(self._storage)

    def __bool__(self) -> bool:
        return True

    def add(self, batch: Transition) -> None:
        """Stores a batch of transitions, for a training loop of your own."""
        storage = self._opened()
        if "previous" in storage.columns:
            raise ValueError("A recurrent agent's replay is filled by `fit` or `interact`.")
        rows = to_target_columns(batch, self._spaces)
        unstored = {MASK, f"next_{MASK}"} & (rows.keys() - storage.columns.keys())
        if not all(rows[name].all() for name in unstored):
            raise ValueError(
                "This agent was built without masks, so its replay would lose those of the batch. "
                "Call `build_for` with an environment that gives a mask, or with the spaces of an "
                f"agent that has `mask_key={MASK!r}`."
            )
        self._add(rows | {"steps": np.ones(len(rows["reward"]), int)})
        if self._on_add is not None:
            self._on_add(rows)

    def sample(self, batch_size: int) -> Transition:
        """Draws a batch for `agent.train_on_batch`, with replacement.

        Its priorities are written back, also after `batch._replace(...)` has changed its values.
        Here a `beta` schedule counts the transitions that were added.
        """
        storage = self._opened()
        if not len(self):
            raise ValueError("The replay is empty: `add` transitions first, or call `agent.fit`.")
        slots, weight = self._draw(1, checks.integer("batch_size", batch_size), storage.written)
        batch = from_columns(storage.take(slots[0]), self._spaces)
        action = self._spaces.actions.to_env(batch.action)
        sample = _Sample(
            *batch._replace(action=action, weight=None if weight is None else weight[0])
        )
        sample._origin = id(self), slots, storage.written
        return sample

    def _slots_of(self, batch: Transition) -> np.ndarray | None:
        """Returns where `sample` drew a batch from, with -1 for a slot overwritten since."""
        owner, slots, written = getattr(batch, "_origin", None) or (0, np.zeros(0), 0)
        if owner != id(self) or slots.size != len(batch.reward):
            return None
        overwritten = (slots - written) % self._capacity < self._opened().written - written
        return np.where(overwritten, -1, slots)

    def _open(self, spaces: Spaces, rng: np.random.Generator, links: tuple[str, ...]) -> None:
        """Makes it an agent's own."""
        if self._storage is not None and self._rng is not rng:
            raise ValueError("This replay belongs to another agent. Give each agent its own.")
        storage = Storage(self._capacity, spaces, links)
        storage.allocate()
        self._spaces, self._rng, self._storage = spaces, rng, storage

    def _resize(self, capacity: int, links: tuple[str, ...]) -> None:
        state, self._capacity = self.get_state(), capacity
        self._open(self._spaces, self._rng, links)
        self.set_state(state)

    def _opened(self) -> Storage:
        if self._storage is None:
            raise ValueError("Give the replay to an agent and call `agent.build_for(env)` first.")
        return self._storage

    def _add(self, rows: Columns) -> np.ndarray:
        return self._opened().add(rows)

    def _draw(self, batches: int, size: int, step: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the slots `(batches, size)` of some minibatches, and their weights."""
        return self._rng.integers(len(self), size=(batches, size)), None

    def _set_priorities(self, slots: np.ndarray, errors: Any) -> None:
        """Takes the errors of drawn transitions."""

    def get_config(self) -> dict[str, Any]:
        return {"capacity": self._capacity}

    def get_state(self) -> dict[str, Any]:
        return self._opened().get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._opened().set_state(state)
