"""Feeds updates from the teachers' labels, with an equal share for every problem."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.acting import Experience
from keras_noisy.envs import MASK, Spaces, View
from keras_noisy.feeds import ChangeObservations, Feed, change_observations, spread_rows
from keras_noisy.imitation._dataset import (
    Examples,
    Labels,
    columns_of,
    from_state,
    sizes_of,
    to_state,
)
from keras_noisy.imitation._ownership import reassigned
from keras_noisy.imitation._player import NewLabels
from keras_noisy.imitation._policies import PoliciesBySize
from keras_noisy.learning import Burst, Minibatch
from keras_noisy.networks import Network
from keras_noisy.replay import Transition
from keras_noisy.runtime import Arrays, Tensors
from keras_noisy.scaling import BATCHES, Scaling

# Limits of an automatic burst: enough updates to amortise the call, few enough for a quick Ctrl-C.
_BURST_UPDATES = 50
_BURST_BYTES = 32_000_000
# The most that `seen_states` returns: a planning problem repeats its wiring in every state.
_SEEN_BYTES = 32_000_000
# The examples of each problem that a network's statistics are shown in an epoch.
_SAMPLE_SIZE = 1024


class Labelled(NamedTuple):
    """The examples of the problems of one form, which go through the network in one pass.

    For a `Box` they have an `action`, and no costs.
    """

    inputs: Any
    costs: tf.Tensor | None
    action_mask: tf.Tensor | None
    dead_end_cost: tf.Tensor | None
    action: tf.Tensor | None


class _GroupKey(NamedTuple):
    """Numbers a group of problems of one form within a burst, and the policy of that form."""

    group: int
    policy: int

    def label(self, columns: Arrays) -> Arrays:
        """Puts the key into each column's name, since a burst's inputs are one flat dict."""
        return {f"{self.group}.{self.policy}/{name}": x for name, x in columns.items()}


@dataclasses.dataclass
class LabelFeed(Feed):
    """Requests one round of rollouts at the start of each epoch, then supplies the minibatches.

    Attributes:
        scaling: Gets a sample of the data at each epoch's start.
        per_epoch: The updates of an epoch.
        data: All the labels so far.
    """

    policies: PoliciesBySize
    scaling: Scaling
    rng: np.random.Generator
    batch_size: int
    per_epoch: int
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
        self._updates_left = self.per_epoch

    def sizes(self) -> dict[str, int]:
        """Returns how many examples this `fit` has of each problem."""
        return {name: len((self._given or self.data).get(name, ())) for name in self._names}

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None:
        self._is_auto = chosen == "auto"
        self._drawn_bytes = drawn_bytes
        wanted = _BURST_UPDATES if self._is_auto else int(chosen)
        self.burst_length = min(wanted, self.per_epoch)

    def steps_until_due(self) -> int:
        """Returns 1 at an epoch's start, which asks the source for one round, and else 0."""
        return int(self._updates_left == self.per_epoch)

    def add(self, experience: Experience) -> None:
        labels: NewLabels = experience.data
        if self._given is None:
            self._stored(labels.name, self._played[labels.name]).add(labels.rows)
            if labels.was_asked:
                self._asked.add(labels.name)

    def seen_states(self) -> View | None:
        """Returns states of the problems that have the first policy's sizes, as an export has."""
        sizes = sizes_of(self.policies.first.spaces)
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
        if self._updates_left and not flush:
            data = self._with_data()
            if self.scaling.scales_observations and self._updates_left == self.per_epoch:
                self._show_sample(data)
            burst = self.draw(data, self.rng, self._updates_left)
            yield burst
            self._updates_left -= min(self._updates_left, burst.length)

    def draw(self, data: list[Examples], rng: np.random.Generator, most: int) -> Burst:
        """Returns up to `most` updates. The fixed parts of observations are shared by all."""
        groups: dict[Hashable, list[Examples]] = {}
        for examples in data:
            groups.setdefault(examples.form, []).append(examples)
        share = math.ceil(self.batch_size / len(data))
        length = self.burst_length
        if self._is_auto:
            row_bytes = sum(examples.row.itemsize for examples in data)
            update_bytes = share * row_bytes + self._drawn_bytes
            length = min(length, max(1, _BURST_BYTES // update_bytes))
        shape = (min(most, length), share)
        inputs: Arrays = {}
        shared: Arrays = {}
        for number, group in enumerate(groups.values()):
            policy = self.policies.of(group[0].spaces)
            key = _GroupKey(number, list(self.policies.by_sizes.values()).index(policy))
            rows = np.concatenate([examples.draw(rng, shape) for examples in group], axis=1)
            inputs |= key.label(columns_of(rows))
            shared |= key.label(_fixed_batch(group[0]))
        return Burst(inputs, shared, length)

    def from_batch(self, batch: object) -> Burst:
        raise TypeError(
            "Imitation learns in `fit`, from problems or a data set. For a loop of your own, "
            "apply `kn.losses.any_good_action_loss` or another objective to `agent.network`."
        )

    def example(self) -> Burst:
        examples = Examples(self.policies.first.spaces)
        rows = np.zeros((1, self.batch_size), examples.row)
        key = _GroupKey(group=0, policy=0)
        return Burst(key.label(columns_of(rows)), key.label(_fixed_batch(examples)))

    def minibatch(self, tensors: Tensors) -> Minibatch:
        policies = list(self.policies.by_sizes.values())
        batch = []
        for key, columns in sorted(_by_group(tensors).items()):
            batch.append(_labelled(policies[key.policy].network, columns))
        return Minibatch(batch)

    def transitions(self, tensors: Tensors) -> Minibatch:
        groups = sorted(_by_group(tensors).items())
        if any(key.policy for key, _ in groups):
            raise ValueError(
                "An add-on's objectives and logs take observations of one size, and these problems "
                "have several. Train on problems of the first size alone, or leave the add-on out."
            )
        spaces = next(iter(self.policies.by_sizes.values())).spaces
        parts = [_with_full_leaves(columns, spaces) for _, columns in groups]
        view = [tf.concat([part[name] for part in parts], 0) for name in spaces.fields]
        batch = Transition(
            observation=spaces.nest(view),
            action=None,
            reward=None,
            discount=None,
            next_observation=None,
            action_mask=None if spaces.mask_key is None else view[-1],
        )
        size = view[0].shape[0]
        return Minibatch(batch, tf.fill((size,), 1 / size))

    def with_observations(self, tensors: Tensors, change: ChangeObservations) -> Tensors:
        policies = list(self.policies.by_sizes.values())
        changed: Tensors = {}
        for key, columns in sorted(_by_group(tensors).items()):
            spaces = policies[key.policy].spaces
            columns = _with_full_leaves(columns, spaces)
            changed |= key.label(change_observations(columns, spaces.fields, spaces, change))
        return changed

    def get_state(self, copy: bool) -> dict[str, Any]:
        return {"replay": to_state(self.data)}  # `include_replay=False` leaves this key out.

    def set_state(self, state: dict[str, Any]) -> None:
        self.data = from_state(state.get("replay", []))

    def describe(self) -> dict[str, str]:
        count = sum(map(len, self.data.values()))
        size = sum(len(examples) * examples.row.itemsize for examples in self.data.values())
        text = f"{count:,} examples of {len(self.data)} problems, {size / 1e6:,.1f} MB"
        return {"Data set": text}

    def _show_sample(self, data: list[Examples]) -> None:
        sizes = sizes_of(self.policies.first.spaces)
        suited = [examples for examples in data if sizes_of(examples.spaces) == sizes]
        if suited:
            self.scaling.add(_sample(suited), BATCHES)
            self.scaling.flush()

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


def _by_group(tensors: Tensors) -> dict[_GroupKey, Tensors]:
    """Undoes `_GroupKey.label`."""
    groups: dict[_GroupKey, Tensors] = {}
    for name, tensor in tensors.items():
        prefix, field = name.split("/")
        group, policy = prefix.split(".")
        groups.setdefault(_GroupKey(int(group), int(policy)), {})[field] = tensor
    return groups


def _with_full_leaves(columns: Tensors, spaces: Spaces) -> Tensors:
    """Repeats each fixed part of the observation, which has one row, for every example."""
    labels = columns["costs"] if "costs" in columns else columns["action"]
    return columns | {
        field: tf.broadcast_to(columns[field], (labels.shape[0], *columns[field].shape[1:]))
        for field in spaces.fields[: len(spaces.leaves)]
    }


def _labelled(network: Network, columns: Tensors) -> Labelled:
    spaces = network.spaces
    columns = _with_full_leaves(columns, spaces)
    leaves = [columns[field] for field in spaces.fields[: len(spaces.leaves)]]
    return Labelled(
        inputs=network.encode(leaves),
        costs=columns.get("costs"),
        action_mask=columns.get(MASK),
        dead_end_cost=columns.get("dead_end_cost"),
        action=columns.get("action"),
    )


def _fixed_batch(examples: Examples) -> Arrays:
    """Returns each fixed part of the observation as a batch of one."""
    return {field: part[None] for field, part in examples.fixed.items()}


def _sample(data: list[Examples]) -> Arrays:
    """Returns examples of problems of one size as `(time, env, ...)` columns."""
    rng = np.random.default_rng(0)
    shape = (_SAMPLE_SIZE, 1)
    samples = []
    for examples in data:
        columns = columns_of(examples.draw(rng, shape))
        for field, part in examples.fixed.items():
            columns[field] = np.broadcast_to(part, (*shape, *part.shape))
        samples.append(columns)
    joined = {name: np.concatenate([x[name] for x in samples], axis=1) for name in samples[0]}
    return joined | {"valid": np.ones((_SAMPLE_SIZE, len(data)), bool)}
