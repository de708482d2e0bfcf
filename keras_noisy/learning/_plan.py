"""Finds out what a loss needs by running it once, and supplies that in the real updates.

Random numbers are inputs of a burst, so the host must know beforehand which ones a loss will ask
for. A dry run traces the loss with placeholders, and writes its requests into a `Plan`.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from keras_noisy.runtime import Arrays, Tensors

#: Takes a generator and a number of rows, and returns that many flat draws.
Sampler = Callable[[np.random.Generator, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Request:
    """What a loss asks for: `size` random numbers from `sampler`.

    Attributes:
        distribution: The name of a method of NumPy's generator, or "noise" for layers' noise.
        network: The network whose noise it is.
    """

    distribution: str
    size: int
    sampler: Sampler = dataclasses.field(compare=False)
    network: str | None = None


@dataclasses.dataclass(eq=False)
class Draw:
    """One random input of an update: `count` answers to equal requests of one loss."""

    request: Request
    count: int = 0

    def sample(self, rng: np.random.Generator, updates: int) -> np.ndarray:
        """Returns `(updates, count, size)` values."""
        return self.request.sampler(rng, updates * self.count).reshape(updates, self.count, -1)


@dataclasses.dataclass
class Plan:
    """What the dry run of one traced function found.

    Attributes:
        draws: The random inputs that it needs.
        has_gradient: For each pass that left `training` open, whether the gradient flows through.
        zeros: A stand-in for each of its results, for an update that skips it.
    """

    draws: dict[Request, Draw] = dataclasses.field(default_factory=dict)
    has_gradient: list[bool] = dataclasses.field(default_factory=list)
    zeros: Arrays = dataclasses.field(default_factory=dict)

    def sample(self, rng: np.random.Generator, updates: int) -> dict[Draw, np.ndarray]:
        return {draw: draw.sample(rng, updates) for draw in self.draws.values()}


@dataclasses.dataclass
class Plans:
    """The plans for one shape of data.

    Attributes:
        prepare: For what runs once a burst.
        add_ons: For what the add-ons do at the start of each update.
        objectives: For each loss, by its objective's name.
    """

    prepare: Plan = dataclasses.field(default_factory=Plan)
    add_ons: Plan = dataclasses.field(default_factory=Plan)
    objectives: dict[str, Plan] = dataclasses.field(default_factory=dict)

    @property
    def of_each_update(self) -> list[Plan]:
        return [self.add_ons, *self.objectives.values()]

    @property
    def result_names(self) -> list[str]:
        return [name for plan in self.of_each_update for name in plan.zeros]


class Supplier(Protocol):
    """Answers the questions of a `Step` while one function is traced."""

    def draw(self, request: Request) -> tf.Tensor:
        """Returns `(1, size)` random numbers."""

    def next_pass_trains(self) -> bool:
        """Returns `training` for the next pass that leaves it open."""

    def note_pass(self, outputs: Sequence[tf.Tensor]) -> None:
        """Takes the float outputs of that pass."""


class DryRun:
    """A `Supplier` that fills a plan.

    Attributes:
        tape: Must record the loss, so that `finish` can tell which passes it depends on.
    """

    def __init__(self, plan: Plan) -> None:
        self.tape = tf.GradientTape(watch_accessed_variables=False)
        self._plan = plan
        self._outputs: list[Sequence[tf.Tensor]] = []

    def draw(self, request: Request) -> tf.Tensor:
        self._plan.draws.setdefault(request, Draw(request)).count += 1
        return tf.fill((1, request.size), 0.5)

    def next_pass_trains(self) -> bool:
        return True

    def note_pass(self, outputs: Sequence[tf.Tensor]) -> None:
        self._outputs.append(outputs)
        self.tape.watch(outputs)

    def finish(self, results: Tensors, loss: tf.Tensor | None = None) -> None:
        """Completes the plan with what the function returned."""
        self._plan.zeros = {name: np.zeros(x.shape, x.dtype.name) for name, x in results.items()}
        if self._outputs:
            gradients = self.tape.gradient(loss, self._outputs)
            self._plan.has_gradient = [any(x is not None for x in own) for own in gradients]


class PlannedRun:
    """A `Supplier` that follows a plan, with the numbers that were drawn for one update."""

    def __init__(self, plan: Plan, drawn: Mapping[Draw, tf.Tensor]) -> None:
        self._plan = plan
        self._drawn = drawn
        self._taken: collections.Counter[Hashable] = collections.Counter()
        self._passes = 0

    def draw(self, request: Request) -> tf.Tensor:
        index = self._taken[request]
        self._taken[request] += 1
        return self._drawn[self._plan.draws[request]][index : index + 1]

    def next_pass_trains(self) -> bool:
        return self._plan.has_gradient[self._passes]

    def note_pass(self, outputs: Sequence[tf.Tensor]) -> None:
        self._passes += 1
