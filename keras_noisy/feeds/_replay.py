"""Feeds updates from a replay, at a fixed number for each step."""

import dataclasses
import math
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

    `dtype` is that in which a loss gets the rewards, and `watch` gets the steps of a data set or of
    `replay.add`. A replay that `grows` makes room for a data set. The other arguments are those of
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
        self._unprobed = 0
        self.prioritized = isinstance(self.replay, replays.Prioritized)
        self._links = LINKS if self.sequence_length else ()
        self._start_empty()

    def _start_empty(self) -> None:
        self.replay._open(self.spaces, self.rng, self._links)
        self.replay._on_add = self._added
        self.replay._gamma, self.replay._sums = self.gamma, self.n_step > 1 and not self._links
        # The checksum of the last data set, the number of its first row, and its length.
        self._logged: list[int] | None = None
        # Sequences give one-step targets below this row number, where logged rows may lie.
        self._logged_until = 0
        self._writers: dict[int, NStepWriter] = {}
        self._warm_up_left, self._owed = self.learning_starts, 0

    @property
    def _storage(self) -> Any:
        return self.replay._opened()

    def _added(self, rows: Arrays) -> None:
        self.watch(_as_steps(rows))
        self._unprobed += len(rows["reward"])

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
        executed = self.spaces.actions.clip(experience.data["action"])
        steps = experience.data | {"action": executed}
        if experience.stream not in self._writers:
            self._writers[experience.stream] = self._new_writer(self.n_step)
        self.replay._add(self._writers[experience.stream].write(steps))
        warming = min(self._warm_up_left, experience.steps)
        self._warm_up_left -= warming
        self._owed += (experience.steps - warming) * self._earned
        self._unprobed += experience.steps
        return steps

    def add_dataset(self, data: Dataset) -> None:
        """Stores `data` as single steps, unless it holds all of it already.

        A longer target would count the logger's later actions as the agent's own.
        """
        checksum, first, _ = self._logged or (None, 0, 0)
        if checksum != data._checksum or first < self._storage.written - len(self.replay):
            self._make_room(len(data))
            self._logged = None
            writer = self._new_writer(n_step=1)
            first = self._storage.written
            for steps in data._steps(self.spaces):
                stored = {"truncated": steps.pop("cut"), "valid": steps.pop("has_target")}
                self.watch(steps)  # Shuffled rows still give returns of about the right size.
                self.replay._add(writer.write(steps | stored))
            self._logged = [data._checksum, first, self._storage.written - first]
            self._logged_until = self._storage.written
        self._warm_up_left = 0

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
        columns = replays.to_target_columns(batch, self.spaces)
        slots = self.replay._slots_of(batch)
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
        if self._logged_until:
            contents["logged_until"] = self._logged_until
        return {"replay": [type(self.replay).__name__, self.replay.capacity, contents], "due": due}

    def adopt(self, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        if "replay" not in state or (gamma := settings.get("gamma", self.gamma)) == self.gamma:
            return state
        *kind, contents = state["replay"]
        discount = contents["columns"]["discount"]
        steps = contents.get("steps", {}).get("steps", np.zeros(len(discount)))
        never_sums = settings.get("n_step") == 1 or settings.get("sequence_length")
        has_single_steps = np.isin(steps, (0, 1) if never_sums else 1).all()
        if not len(discount):
            return state
        if gamma and has_single_steps and np.isin(discount, np.float32([0, gamma])).all():  # type: ignore[arg-type]
            columns = contents["columns"] | {"discount": np.float32(self.gamma) * (discount > 0)}
            return state | {"replay": [*kind, contents | {"columns": columns}]}
        raise ValueError(
            f"The {len(discount):,} rows of its replay hold rewards that were summed with "
            f"gamma={gamma}, and this agent has gamma={self.gamma}. Pass `include_replay=False` to "
            "load it without them, or give the agent the file's `gamma`."
        )

    def set_state(self, state: dict[str, Any]) -> None:
        self.end_episodes()
        self.replay._on_add = self._added
        self._warm_up_left, (owed, parts), self._unprobed = state["due"]
        self._owed = owed * self._parts // parts
        if "replay" not in state:
            self._start_empty()
            return
        _, capacity, contents = state["replay"]
        if self.grows and capacity > self.replay.capacity:
            held = len(contents["columns"]["reward"])
            if "logged" in contents or held > self.replay.capacity:
                self.replay._resize(capacity, self._links)
        self.replay.set_state(contents)
        shift = contents.get("written", self._storage.written) - self._storage.written
        self._logged = None if shift else contents.get("logged")
        logged_until = contents.get("logged_until", 0)
        if "logged" in contents and not logged_until:  # The state is from 0.2.0.
            _, first, size = contents["logged"]
            logged_until = first + size
            if self.replay._sums:  # The data set has to be stored again, as single steps.
                self._logged = None
        self._logged_until = max(0, logged_until - shift)

    def describe(self) -> dict[str, str]:
        replay, full = self.replay, self.replay.capacity * self._storage.row_bytes
        return {"Replay": f"{replay}, {len(replay):,} held, {full / 1e6:,.1f} MB when full"}

    def _new_writer(self, n_step: int) -> NStepWriter:
        used = [writer.last_source for writer in self._writers.values()]
        used.append(int(self._storage.steps["source"][: len(self.replay)].max(initial=0)))
        if self.sequence_length:
            return SequenceWriter(self.gamma, self._storage, first_source=max(used) + 1)
        return NStepWriter(n_step, self.gamma, first_source=max(used) + 1)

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
        columns = SequenceReader(storage, self.spaces, *shape).read(slots, rng, self._logged_until)
        columns["weight"] *= 1 if weight is None else weight[..., None]
        return columns


def _as_steps(rows: Arrays) -> Arrays:
    """Returns transitions as the steps of one environment."""
    ended = rows["discount"] == 0
    steps = rows | {"terminated": ended, "truncated": ended & False, "valid": ended | True}
    return {name: column[:, None] for name, column in steps.items()}
