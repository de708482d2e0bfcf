"""Feeds updates from a replay, at a fixed number for each step."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from keras_noisy import replay as replays
from keras_noisy.acting import Experience
from keras_noisy.envs import Spaces, View
from keras_noisy.feeds._feed import PROBE_ROWS, PROBE_STEPS, Feed, spread_rows
from keras_noisy.learning import Burst, Minibatch
from keras_noisy.replay import LINKS, Dataset, NStepWriter, SequenceReader, SequenceWriter, Uniform
from keras_noisy.runtime import Arrays, Tensors

# The default burst is long enough to amortise the call, and short enough to keep the policy fresh.
_BURST_UPDATES, _PRIORITIZED_BURST_UPDATES, _BURST_STEPS, _BURST_BYTES = 64, 32, 256, 32_000_000
# Spare capacity in a replay that was enlarged for a data set, so that `fit` evicts no row at once.
_ROOM_TO_GO_ON = 100_000


@dataclasses.dataclass
class ReplayFeed(Feed):
    """Stores n-step transitions, or sequences if `sequence_length` is given.

    `dtype` is that in which a loss gets the rewards, and `watch` gets the steps that a user's own
    loop adds. A replay that `grows` makes room for a data set. The other arguments are those of
    `DQN`.
    """

    replay: Uniform
    spaces: Spaces
    rng: np.random.Generator
    dtype: str
    watch: Callable[[Arrays], None]
    grows: bool
    gamma: float
    n_step: int
    batch_size: int
    learning_starts: int
    updates_per_step: float
    sequence_length: int | None
    burn_in: int

    may_lag = True

    def __post_init__(self) -> None:
        # An integer count of fractions of an update, so that rounding errors cannot accumulate.
        ratio = Fraction(self.updates_per_step).limit_denominator(10**9)
        self._earned, self._parts = ratio.as_integer_ratio()
        self._unprobed, self._lost_replay = 0, False
        self.prioritized = isinstance(self.replay, replays.Prioritized)
        self._links = LINKS if self.sequence_length else ()
        self._start_empty()

    def _start_empty(self) -> None:
        self.replay._open(self.spaces, self.rng, self._links)
        self.replay._on_add = self._added
        self.replay._gamma, self.replay._sums = self.gamma, self.n_step > 1 and not self._links
        # The checksum of the last data set, the number of its first row, and its length.
        self._logged: list[int] | None = None
        self._writers: dict[int, NStepWriter] = {}
        self._warm_up_left, self._owed = self.learning_starts, 0

    @property
    def _storage(self) -> Any:
        return self.replay._opened()

    def _added(self, rows: Arrays) -> None:
        self.watch(_as_steps(rows))

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None:
        if chosen == "auto":
            size = drawn_bytes + sum(rows.nbytes for rows in self.example().inputs.values())
            most = _PRIORITIZED_BURST_UPDATES if self.prioritized else _BURST_UPDATES
            chosen = min(most, _BURST_BYTES // size, int(_BURST_STEPS * self.updates_per_step))
        self.burst_length = max(1, int(chosen))

    def steps_until_due(self) -> int:
        missing = self.burst_length * self._parts - self._owed
        return max(1, self._warm_up_left + math.ceil(missing / self._earned))

    def add(self, experience: Experience) -> Arrays:
        if self._lost_replay:
            self._lost_replay = False
            warnings.warn(
                "This agent was saved or loaded without its replay. It collects "
                f"{self.learning_starts} steps before it learns again.",
                stacklevel=2,
            )
        steps, actions = experience.data, self.spaces.actions
        if actions.continuous:  # What the environment executed.
            steps = steps | {"action": np.clip(steps["action"], actions.low, actions.high)}
        if experience.stream not in self._writers:
            self._writers[experience.stream] = self._new_writer()
        self.replay._add(self._writers[experience.stream].write(steps))
        warming = min(self._warm_up_left, experience.steps)
        self._warm_up_left -= warming
        self._owed += (experience.steps - warming) * self._earned
        self._unprobed += experience.steps
        return steps

    def add_dataset(self, data: Dataset, watch: Callable[[Arrays], None]) -> None:
        """Stores `data`, unless it holds all of it already, and shows `watch` its steps."""
        if data._gamma not in (None, self.gamma) or (data._gamma and self.sequence_length):
            raise ValueError(
                f"This data set's rows span several steps, summed with gamma={data._gamma}, so "
                "only an agent with that `gamma` and no memory can learn from it. A replay with "
                "`n_step=1` gives rows for any."
            )
        checksum, first, _ = self._logged or (None, 0, 0)
        if checksum != data._checksum or first < self._storage.written - len(self.replay):
            self._make_room(len(data))
            self._logged, writer = None, self._new_writer()
            first = self._storage.written
            for steps in data._steps(self.spaces):
                cut, discount = steps.pop("cut"), steps.pop("discount", None)
                watch(steps)  # Shuffled rows still give returns of about the right size.
                if discount is None:
                    self.replay._add(writer.write(steps | {"truncated": cut}))
                else:
                    self.replay._add(
                        {k: x[:, 0] for k, x in (steps | {"discount": discount}).items()}
                    )
            if rows := writer.flush():
                self.replay._add(rows)
            self._logged = [data._checksum, first, len(data)]
        self._warm_up_left, self._lost_replay = 0, False

    def draw_logged(self, count: int) -> Burst:
        """Returns updates on the last data set alone, whose rows are all equally likely."""
        assert self._logged is not None
        _, first, size = self._logged
        rows = first + self.rng.integers(size, size=(count, self.batch_size))
        weight = np.ones(rows.shape, np.float32) if self.prioritized else None
        inputs = self._read(self._storage, rows % self.replay.capacity, weight, self.rng)
        return Burst(inputs, {}, self.burst_length)

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        length = self.burst_length
        while len(self.replay) and self._owed // self._parts >= (1 if flush else length):
            count = min(length, self._owed // self._parts)
            slots, weight = self.replay._draw(count, self.batch_size, step)
            yield Burst(self._read(self._storage, slots, weight, self.rng), {}, length, slots)
            self._owed -= count * self._parts

    def has_another(self) -> bool:
        return self._owed // self._parts >= 2 * self.burst_length

    def feedback(self, burst: Burst, results: Arrays) -> None:
        if self.prioritized and burst.slots is not None:
            slots = burst.slots[: len(results["priority"])]
            self.replay._set_priorities(slots[slots >= 0], results["priority"][slots >= 0])

    def probes(self) -> Iterator[Callable[[], View]]:
        def states() -> View:
            slots = self.rng.integers(len(self.replay), size=PROBE_ROWS)
            return list(self._storage.take(slots, self.spaces.fields).values())

        while len(self.replay) and self._unprobed >= PROBE_STEPS:
            self._unprobed -= PROBE_STEPS
            yield states

    def seen_states(self) -> View | None:
        if not len(self.replay):
            return None
        slots = spread_rows(len(self.replay))
        return list(self._storage.take(slots, self.spaces.fields).values())

    def end_episodes(self) -> None:
        while self._writers:
            if rows := self._writers.popitem()[1].flush():
                self.replay._add(rows)

    def from_batch(self, batch: Any, whole: bool) -> Burst:
        if self.sequence_length:
            raise ValueError(
                "A recurrent agent learns from sequences, which `fit` and `interact` make."
            )
        columns, slots = replays.to_columns(batch, self.spaces), self.replay._slots_of(batch)
        return Burst({name: column[None] for name, column in columns.items()}, {}, slots=slots)

    def unused_settings(self, burst: Burst) -> list[str]:
        discounts = burst.inputs["discount"][burst.inputs["discount"] > 0]
        are_single = len(discounts) > 3 and self.gamma < 1 and np.allclose(discounts, self.gamma)
        return [f"`n_step={self.n_step}`"] if self.n_step > 1 and are_single else []

    def new_steps(self, burst: Burst) -> Arrays | None:
        if len(self.replay):  # The statistics follow what goes into it.
            return None
        return _as_steps({name: column[0] for name, column in burst.inputs.items()})

    def example(self) -> Burst:
        slots = np.zeros((1, self.batch_size), int)
        weight = np.ones(slots.shape, np.float32) if self.prioritized else None
        return Burst(self._read(self._storage.blank(), slots, weight, np.random.default_rng(0)), {})

    def minibatch(self, tensors: Tensors) -> Minibatch:
        """Sequences stay columns, as `SequenceReader` gives them."""
        floats = {"reward", "discount", "weight"} & tensors.keys()
        tensors = tensors | {name: tf.cast(tensors[name], self.dtype) for name in sorted(floats)}
        size = tensors["reward"].shape[0]
        if self.sequence_length:
            return Minibatch(tensors, tf.fill((size,), 1 / size))
        weight = tensors.get("weight", tf.ones((size,))) / size
        return Minibatch(replays.from_columns(tensors, self.spaces), weight)

    def get_state(self, copy: bool) -> dict[str, Any]:
        contents = deepcopy(self.replay.get_state()) if copy else self.replay.get_state()
        due = [self._warm_up_left, [self._owed, self._parts], self._unprobed]
        contents |= {"logged": list(self._logged)} if self._logged else {}
        return {"replay": [type(self.replay).__name__, self.replay.capacity, contents], "due": due}

    def adopt(self, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        if "replay" not in state or (gamma := settings.get("gamma", self.gamma)) == self.gamma:
            return state
        *kind, contents = state["replay"]
        discount = contents["columns"]["discount"]
        has_single_steps = settings.get("n_step") == 1 or settings.get("sequence_length")
        if gamma and has_single_steps and np.isin(discount, np.float32([0, gamma])).all():  # type: ignore[arg-type]
            columns = contents["columns"] | {"discount": np.float32(self.gamma) * (discount > 0)}
            return state | {"replay": [*kind, contents | {"columns": columns}]}
        warnings.warn(
            f"The saved replay is dropped: its {len(discount):,} rows hold rewards that were "
            f"summed with gamma={gamma}, and this agent has gamma={self.gamma}.",
            stacklevel=2,
        )
        return {key: value for key, value in state.items() if key != "replay"}

    def set_state(self, state: dict[str, Any]) -> None:
        self.end_episodes()
        self.replay._on_add = self._added
        self._warm_up_left, (owed, parts), self._unprobed = state["due"]
        self._owed, self._lost_replay = owed * self._parts // parts, "replay" not in state
        if self._lost_replay:
            self._start_empty()
        else:
            _, capacity, contents = state["replay"]
            if self.grows and "logged" in contents and capacity > self.replay.capacity:
                self.replay._resize(capacity, self._links)
            self.replay.set_state(contents)
            is_renumbered = self._storage.written != contents.get("written")
            self._logged = None if is_renumbered else contents.get("logged")
            if len(self.replay) < (saved := len(contents.get("columns", {}).get("reward", ()))):
                message = f"{self.replay} keeps the newest {len(self.replay):,} of {saved:,} rows."
                warnings.warn(message, stacklevel=2)

    def describe(self) -> dict[str, str]:
        replay, full = self.replay, self.replay.capacity * self._storage.row_bytes
        return {"Replay": f"{replay}, {len(replay):,} held, {full / 1e6:,.1f} MB when full"}

    def _new_writer(self) -> NStepWriter:
        if self.sequence_length:
            return SequenceWriter(self.gamma, self._storage)
        return NStepWriter(self.n_step, self.gamma)

    def _make_room(self, rows: int) -> None:
        capacity = self.replay.capacity
        if self.grows and len(self.replay) + rows > capacity:
            self.replay._resize(
                len(self.replay) + rows + min(capacity, _ROOM_TO_GO_ON), self._links
            )
        elif rows > capacity:
            raise ValueError(
                f"The data set has {rows:,} rows, and {self.replay} cannot hold them all. "
                "Raise its `capacity`, or pass `replay=None` for one that makes room."
            )

    def _read(self, storage: Any, slots: np.ndarray, weight: Any, rng: Any) -> Arrays:
        if not self.sequence_length:
            return storage.take(slots) | ({} if weight is None else {"weight": weight})
        shape = self.sequence_length, self.burn_in, self.n_step
        columns = SequenceReader(storage, self.spaces, *shape).read(slots, rng)
        columns["weight"] *= 1 if weight is None else weight[..., None]
        return columns


def _as_steps(rows: Arrays) -> Arrays:
    """Returns transitions as the steps of one environment."""
    ended = rows["discount"] == 0
    steps = rows | {"terminated": ended, "truncated": ended & False, "valid": ended | True}
    return {name: column[:, None] for name, column in steps.items()}
