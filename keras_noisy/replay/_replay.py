"""The base of every replay."""

import abc
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import Part, constructor_arguments
from keras_noisy.replay._n_step import StreamWriter
from keras_noisy.replay._own_loop import (
    OWN_LOOP,
    Origin,
    SampledTransition,
    StepReader,
    as_steps,
    read_batch,
)
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._transition import Columns, Transition, from_columns

if TYPE_CHECKING:
    from keras_noisy.replay._dataset import Dataset


class Batches(NamedTuple):
    """Minibatches for some updates.

    Attributes:
        columns: Each has the leading axes `(updates, batch_size)`.
        slots: Where the rows were drawn from, or `None` if their priorities are to stay.
    """

    columns: Columns
    slots: np.ndarray | None


class Replay(Part, abc.ABC):
    """The base of replays. A replay turns an agent's steps into rows, and draws batches of them.

    A row is one transition, of up to `n_step` steps. Rows travel as a dict of NumPy columns, which
    `setup.columns` lists. A slot is a row's position in the replay, from 0 to `len(replay) - 1`.

    To change what is drawn or what is added, subclass `Uniform`, and override `draw`,
    `update_priorities` or `add_steps`. To keep the rows in a way of your own, subclass `Replay`,
    and define `store`, `take`, `__len__`, `get_state` and `set_state`. Register the class with
    `keras.saving.register_keras_serializable`, so that an agent with it can be loaded.

    Args:
        capacity: The most rows that it holds.

    Examples:
        >>> class WithNewest(kn.replay.Uniform):
        ...     def draw(self, shape, step):
        ...         slots, weights = super().draw(shape, step)
        ...         slots[:, 0] = (self.written - 1) % self.capacity
        ...         return slots, weights
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = checks.integer("capacity", capacity)
        self._setup: Setup | None = None

    def __bool__(self) -> bool:
        return True

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return self._capacity

    @property
    def setup(self) -> Setup:
        """What `open` was given."""
        if self._setup is None:
            raise ValueError("Give the replay to an agent and call `agent.build_for(env)` first.")
        return self._setup

    # What a training loop of the user's own calls.

    def add_step(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        *,
        action_mask: Any = None,
        next_action_mask: Any = None,
    ) -> None:
        """Takes the next step of one environment, for a training loop of your own.

        The steps are joined by the agent's `n_step`, as in `fit`. So the last `n_step - 1` of them
        wait for more steps, or for `end_episodes`.
        """
        setup = self.setup
        steps = self._step_reader.read(
            observation=observation,
            action=action,
            reward=reward,
            next_observation=next_observation,
            terminated=terminated,
            truncated=truncated,
            action_mask=action_mask,
            next_action_mask=next_action_mask,
        )
        self.add_steps(steps, OWN_LOOP)
        setup.on_user_steps(steps)

    def add(self, batch: Transition) -> None:
        """Stores a batch of transitions just as they are, whatever the agent's `n_step` is."""
        setup = self.setup
        if setup.sequence_length:
            raise ValueError("A recurrent agent's replay is filled by `fit` or `interact`.")
        rows = read_batch(batch, setup)
        self.store(rows)
        setup.on_user_steps(as_steps(rows))

    def sample(self, batch_size: int) -> Transition:
        """Draws a batch for `agent.train_on_batch`, with replacement.

        Its priorities are written back, also after `batch._replace(...)` has changed its values.
        Here a `beta` schedule counts the transitions that were added.
        """
        spaces = self.setup.spaces
        if not len(self):
            raise ValueError("The replay is empty: `add` transitions first, or call `agent.fit`.")
        shape = (1, checks.integer("batch_size", batch_size))
        slots, weights = self._checked_draw(shape, self.written)
        batch = from_columns(self.take_to_learn(slots[0]), spaces)
        batch = batch._replace(action=spaces.actions.to_env(batch.action))
        if weights is not None:
            batch = batch._replace(weight=weights[0])
        sample = SampledTransition(*batch)
        sample.origin = Origin(id(self), slots, self.written)
        return sample

    # What a subclass overrides.

    def open(self, setup: Setup) -> None:
        """Makes the replay an agent's own, and empty. Call `super().open(setup)` first.

        Make new arrays here, since an earlier `get_state` may still point into the old ones.
        """
        if self._setup is not None and self._setup.rng is not setup.rng:
            raise ValueError("This replay belongs to another agent. Give each agent its own.")
        if setup.sequence_length and not self.reads_sequences:
            raise ValueError(
                f"A recurrent agent learns from sequences, which {type(self).__name__} cannot "
                "read. Use a `kn.replay.Uniform`, or a subclass that leaves `take` as it is."
            )
        self._setup = setup
        self._writer = StreamWriter(setup, self.steps_per_row)
        self._step_reader = StepReader(setup)

    def add_steps(self, steps: Columns, stream: Hashable) -> None:
        """Takes raw steps, joins them by `n_step`, and passes the finished rows to `store`.

        Args:
            steps: Columns of shape `(time, env, ...)`, which must stay unchanged. They are those of
                a row, with `terminated`, `truncated` and `valid` in place of `discount`. A step
                that only reset its environment is not `valid`. They may have `departs`, which
                marks the actions that a sum ends before.
            stream: Names a group of environments, such as a worker's. These steps follow the last
                ones of the same stream. Steps of your own making need a stream of their own.
        """
        for joined in self._writer.write(steps, stream):
            self.store(joined.rows)

    def end_episodes(self) -> None:
        """Counts the open episodes as truncated, and stores the steps that were waiting."""
        self._step_reader.end_episode()
        for joined in self._writer.flush():
            self.store(joined.rows)

    @abc.abstractmethod
    def store(self, rows: Columns) -> np.ndarray | None:
        """Keeps some rows, as many of them as it wants. `Uniform` returns their slots."""

    @abc.abstractmethod
    def take(self, slots: np.ndarray) -> Columns:
        """Returns a copy of the rows in a vector of slots."""

    def take_to_learn(self, slots: np.ndarray) -> Columns:
        """As `take`, for rows that were drawn for a batch. Override it to change them."""
        return self.take(slots)

    @property
    def steps_per_row(self) -> int:
        """The most steps that `add_steps` joins in a row. Sequences are made of single steps."""
        return 1 if self.setup.sequence_length else self.setup.n_step

    def meet_environment(self, find_method: Callable[[str], Any]) -> None:
        """Called as `fit` begins. `find_method(name)` is the environment's method, or `None`."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns how many rows it holds, which is 0 before `open`."""

    def draw(self, shape: tuple[int, int], step: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Chooses the rows of some minibatches. By default all rows are equally likely.

        Args:
            shape: The number of minibatches, and the size of each.
            step: The agent's count of environment steps, for schedules.

        Returns:
            The slots, and each row's weight in the loss or `None` for 1. Both have that `shape`.
        """
        return self.setup.rng.integers(len(self), size=shape), None

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Override it to get the `"priority"` that the loss gave each drawn row, as two vectors.

        It is called after each burst of updates. A slot may come more than once.
        """

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Returns all that it holds, as nested dicts and lists of JSON values and arrays.

        The arrays need not be copies.
        """

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` returned, into new arrays."""

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, from the attributes of the same names."""
        return constructor_arguments(self)

    def add_dataset(self, data: "Dataset") -> bool:
        """Stores `data` as single steps, and returns `True` unless it held all of them already.

        `fit_offline` needs this method and `sample_logged`. `Uniform` has both.
        """
        raise self._cannot_hold_logs()

    def sample_logged(self, shape: tuple[int, int]) -> Columns:
        """Returns minibatches from the last data set alone, whose rows are all equally likely."""
        raise self._cannot_hold_logs()

    @property
    def written(self) -> int:
        """How many rows were ever stored. A replay that does not count them gives its length."""
        return len(self)

    # What the agent calls.

    @property
    def prioritized(self) -> bool:
        return type(self).update_priorities is not Replay.update_priorities

    @property
    def reads_sequences(self) -> bool:
        return False

    def sample_batches(self, shape: tuple[int, int], step: int) -> Batches:
        slots, weights = self._checked_draw(shape, step)
        return Batches(self.read(slots, weights), slots)

    def draw_only_from(self, row: int) -> None:
        """Says that the rows before this number are in other units. `Uniform` then skips them."""

    def read(self, slots: np.ndarray, weights: np.ndarray | None) -> Columns:
        rows = self.take_to_learn(slots.ravel())
        columns = {}
        for name, spec in self.setup.columns.items():
            expected = (slots.size, *spec.shape)
            received = np.shape(rows[name]) if name in rows else "no such column"
            if received != expected:
                raise ValueError(
                    f"`{type(self).__name__}.take` must return a column {name!r} of shape "
                    f"{expected}. Received: {received}"
                )
            columns[name] = np.asarray(rows[name], spec.dtype).reshape(*slots.shape, *spec.shape)
        if weights is not None:
            columns["weight"] = weights
        return columns

    def describe(self) -> str:
        return f"{self}, {len(self):,} held"

    def _checked_draw(
        self, shape: tuple[int, int], step: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        drawn = self.draw(shape, step)
        method = f"`{type(self).__name__}.draw`"
        if not (isinstance(drawn, tuple) and np.shape(drawn[0]) == shape):
            raise ValueError(
                f"{method} must return `(slots, weights)`, with slots of shape {shape}. "
                f"Received: {drawn!r:.200}"
            )
        slots = np.asarray(drawn[0])
        weights = drawn[1]
        if slots.min() < 0 or slots.max() >= len(self):
            raise ValueError(
                f"{method} must return slots from 0 to {len(self) - 1}, since the others hold no "
                f"row. Received: slots from {slots.min()} to {slots.max()}"
            )
        if weights is None:
            return slots, None
        if np.shape(weights) != shape:
            raise ValueError(
                f"{method} must return weights of shape {shape}, or None. "
                f"Received: shape {np.shape(weights)}"
            )
        return slots, np.asarray(weights, np.float32)

    def _cannot_hold_logs(self) -> ValueError:
        return ValueError(
            f"{type(self).__name__} cannot hold logged data. Use a `kn.replay.Uniform` or a "
            "subclass of it, or define `add_dataset` and `sample_logged`."
        )
