"""Feeds updates from the teachers' labels, with an equal share for every problem."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.acting import Experience
from keras_noisy.envs import MASK, View
from keras_noisy.feeds import Feed, spread_rows
from keras_noisy.imitation._dataset import Examples, Labels, from_state, sizes_of, to_state
from keras_noisy.imitation._ownership import reassigned
from keras_noisy.imitation._policies import Policies
from keras_noisy.imitation._source import Lesson
from keras_noisy.learning import Burst, Minibatch
from keras_noisy.runtime import Arrays, Tensors

# Limits of an automatic burst: enough updates to amortise the call, few enough for a quick Ctrl-C.
_BURST_UPDATES, _BURST_BYTES = 50, 32_000_000
# The most that `seen_states` returns: a planning problem repeats its wiring in every state.
_SEEN_BYTES = 32_000_000


class Labelled(NamedTuple):
    """The examples of the problems of one layout, which go through the network in one pass.

    For a `Box` they have an `action`, and no costs.
    """

    inputs: Any
    costs: Any
    action_mask: Any
    dead_end_cost: Any
    action: Any = None


@dataclasses.dataclass
class LabelFeed(Feed):
    """Requests one round of rollouts at the start of each epoch, then supplies the minibatches.

    Attributes:
        watch: Gets a sample of the data at each epoch's start, for a network's statistics.
        data: All the labels so far.
    """

    policies: Policies
    rng: np.random.Generator
    batch_size: int
    per_epoch: int
    watch: Callable[[Arrays], None] | None
    data: Labels = dataclasses.field(default_factory=dict)

    def begin_fit(self, played: Labels, by_name: Collection[str], given: Labels | None) -> None:
        """Puts each problem's examples under its name. Calling it twice changes nothing more.

        Args:
            played: An empty `Examples` for each problem.
            by_name: The problems that go on with whatever is stored under their name.
            given: Data to train on in place of the collected data.
        """
        if given is None:
            self.data = reassigned(self.data, played, by_name)
        else:
            self.data = reassigned(self.data, given)
            for name, examples in given.items():
                self._stored(name, examples).include(examples)
        self._played = played
        self._given = given
        self._names = list(played | (given or {}))
        self._asked: set[str] = set()

    def begin_epoch(self) -> None:
        self._left = self.per_epoch

    def sizes(self) -> dict[str, int]:
        """Returns how many examples this `fit` has of each problem."""
        return {name: len((self._given or self.data).get(name, ())) for name in self._names}

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None:
        self._is_auto, self._drawn_bytes = chosen == "auto", drawn_bytes
        self.burst_length = min(_BURST_UPDATES if self._is_auto else int(chosen), self.per_epoch)

    def steps_until_due(self) -> int:
        return int(self._left == self.per_epoch)

    def add(self, experience: Experience) -> None:
        lesson: Lesson = experience.data
        if self._given is None:
            self._stored(lesson.name, self._played[lesson.name]).add(lesson.rows)
            if lesson.was_asked:
                self._asked.add(lesson.name)

    def seen_states(self) -> View | None:
        """Returns states of the problems that have the first policy's sizes, as an export has."""
        sizes = next(iter(self.policies.by_sizes))
        suited = [x for x in self.data.values() if x and sizes_of(x.spaces) == sizes]
        if not suited:
            return None
        counts = np.array([len(examples) for examples in suited])
        starts = np.cumsum(counts) - counts
        chosen = spread_rows(counts.sum())
        row_bytes = suited[0].row.itemsize + sum(x.nbytes for x in suited[0].fixed.values())
        chosen = chosen[:: math.ceil(len(chosen) * row_bytes / _SEEN_BYTES)]
        views = []
        for examples, start in zip(suited, starts, strict=True):
            is_own = (start <= chosen) & (chosen < start + len(examples))
            views.append(examples.view(chosen[is_own] - start))
        return [np.concatenate(parts) for parts in zip(*views, strict=True)]

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        if self._left and not flush:
            data = self._with_data()
            if self.watch is not None and self._left == self.per_epoch:
                self.watch(_sample(data))
            burst = self.draw(data, self.rng, self._left)
            yield burst
            self._left -= min(self._left, burst.length)

    def draw(self, data: list[Examples], rng: np.random.Generator, most: int) -> Burst:
        """Inputs are named `GROUP.POLICY/FIELD`. The fixed parts of observations are shared."""
        share, groups = math.ceil(self.batch_size / len(data)), {}  # type: ignore[var-annotated]
        for examples in data:
            groups.setdefault(examples.layout, []).append(examples)
        size = share * sum(examples.row.itemsize for examples in data) + self._drawn_bytes
        fitting = max(1, _BURST_BYTES // size) if self._is_auto else self.burst_length
        length = min(self.burst_length, fitting)
        inputs: Arrays = {}
        shared: Arrays = {}
        for index, group in enumerate(groups.values()):
            policy = self.policies.of(group[0].spaces)
            prefix = f"{index}.{list(self.policies.by_sizes.values()).index(policy)}"
            rows = np.concatenate([x.draw(rng, (min(most, length), share)) for x in group], axis=1)
            inputs |= {f"{prefix}/{name}": rows[name] for name in rows.dtype.names or ()}
            shared |= {f"{prefix}/{field}": x[None] for field, x in group[0].fixed.items()}
        return Burst(inputs, shared, length)

    def from_batch(self, batch: Any, whole: bool) -> Burst:
        raise TypeError(
            "Imitation learns in `fit`, from problems or a data set. For a loop of your own, "
            "apply `kn.losses.any_good_action_loss` or another objective to `agent.network`."
        )

    def example(self) -> Burst:
        examples = Examples(next(iter(self.policies.by_sizes.values())).spaces)
        rows = np.zeros((1, self.batch_size), examples.row)
        inputs = {f"0.0/{name}": rows[name] for name in rows.dtype.names or ()}
        return Burst(inputs, {f"0.0/{field}": x[None] for field, x in examples.fixed.items()})

    def minibatch(self, tensors: Tensors) -> Minibatch:
        groups: dict[tuple[int, ...], Tensors] = {}
        for name, tensor in tensors.items():
            prefix, field = name.split("/")
            groups.setdefault(tuple(map(int, prefix.split("."))), {})[field] = tensor
        batch, policies = [], list(self.policies.by_sizes.values())
        for (_, number), own in sorted(groups.items()):
            network, rows = policies[number].network, own.get("costs", own.get("action")).shape[0]  # type: ignore[union-attr]
            leaves = [own[name] for name in network.spaces.fields[: len(network.spaces.leaves)]]
            leaves = [tf.broadcast_to(x, (rows, *x.shape[1:])) for x in leaves]
            inputs = network.encode(leaves)
            batch.append(
                Labelled(inputs, *map(own.get, ("costs", MASK, "dead_end_cost", "action")))
            )
        return Minibatch(batch)

    def get_state(self, copy: bool) -> dict[str, Any]:
        return {"replay": to_state(self.data)}  # `include_replay=False` leaves this key out.

    def set_state(self, state: dict[str, Any]) -> None:
        self.data = from_state(state.get("replay", []))

    def describe(self) -> dict[str, str]:
        count = sum(map(len, self.data.values()))
        size = sum(len(examples) * examples.row.itemsize for examples in self.data.values())
        text = f"{count:,} examples of {len(self.data)} problems, {size / 1e6:,.1f} MB"
        return {"Data set": text}

    def _stored(self, name: str, like: Examples) -> Examples:
        return self.data.setdefault(name, Examples(like.spaces, like.owner))

    def _with_data(self) -> list[Examples]:
        """Leaves out only the problems that have nothing to teach: no teacher, or no choice."""
        sizes = self.sizes()
        unanswered = [name for name in self._names if name in self._asked and not sizes[name]]
        if unanswered:
            raise ValueError(
                f"There is no data to train on for {unanswered}: in every state, the teacher had "
                "no answer, ran out of time, or found that every action is a dead end. Give it "
                "more time or a higher `dead_end_cost`, or leave such a problem out. "
                "`kn.Problem(env, None)` measures success without training on it."
            )
        if not any(sizes.values()):
            reason = "The data set is empty."
            if self._given is None:
                reason = "A problem needs a teacher, and a state with more than one legal action."
            raise ValueError(f"There is no data to train on for any of {self._names}. {reason}")
        return [(self._given or self.data)[name] for name in self._names if sizes[name]]


def _sample(data: list[Examples], size: int = 1024) -> Arrays:
    """Returns examples of problems of one size as `(time, env, ...)` columns."""
    rng, columns = np.random.default_rng(0), []
    for examples in data:
        rows = examples.draw(rng, (size, 1))
        fixed = {k: np.broadcast_to(x, (size, 1, *x.shape)) for k, x in examples.fixed.items()}
        columns.append({name: rows[name] for name in rows.dtype.names or ()} | fixed)
    joined = {name: np.concatenate([own[name] for own in columns], 1) for name in columns[0]}
    return joined | {"valid": np.ones((size, len(data)), bool)}
