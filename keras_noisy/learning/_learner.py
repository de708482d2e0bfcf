"""Compiles an update into bursts, and gives them their random draws."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy import runtime
from keras_noisy.learning._update import PREPARE, Plans, Update
from keras_noisy.runtime import Arrays, BurstRunner, Snapshot, Tensors, as_tensors, trace


class Burst(NamedTuple):
    """The data of some updates. The learner adds inputs of its own, whose names start with "@".

    Attributes:
        inputs: A row for each update.
        shared: What is the same for all of them. It is prepared once.
        length: The most updates that such a burst can have.
        slots: Where a replay drew the rows from.
        observed: Steps for the statistics to take in after these updates.
    """

    inputs: Arrays
    shared: Arrays
    length: int = 1
    slots: Any = None
    observed: Arrays | None = None


class Gradients(NamedTuple):
    """One update, computed and not yet applied. `observed` is as in `Burst`."""

    values: list[Any]
    results: Arrays
    observed: Arrays | None


class Learner:
    """Holds everything that was traced for one optimizer and one set of settings.

    Args:
        update: What a burst repeats.
        snapshot: Says which weights a burst hands back.
        rng: The stream of the losses' draws.
        mode: "auto", or one of `BurstRunner`'s.

    Attributes:
        log_keys: The results whose means go into the logs.
        drawn_bytes: The size of one update's random draws.
    """

    def __init__(self, update: Update, snapshot: Snapshot, rng: Any, mode: str) -> None:
        self._update, self._snapshot, self._rng, self._mode = update, snapshot, rng, mode
        self._plans: dict[Any, Plans] = {}
        self._compiled: dict[Any, Any] = {}
        self._op_types: set[str] = set()
        self._written: set[int] = set()
        self._on_cpu = all("CPU" in v.value.device for v in update.variables)
        example = update.feed.example()
        keys = dict.fromkeys(["loss", *(k for x in self._plan(example).values() for k in x.zeros)])
        self.log_keys = [key for key in keys if key not in ("priority", "stop") and key[0] != "_"]
        drawn = self._with_draws(example, np.random.default_rng(0)).inputs
        self.drawn_bytes = sum(rows.nbytes for name, rows in drawn.items() if name[0] == "@")

    def forget_traces(self) -> None:
        self._compiled.clear()

    def mode(self, length: int) -> str:
        """Returns "xla", "graph" or "eager", for bursts of `length` updates."""
        if self._mode != "auto":
            return self._mode
        return "xla" if runtime.suits_xla(self._op_types, self._on_cpu and length > 1) else "graph"

    def load(self, burst: Burst, updates: int) -> tuple[Callable[[], Any], bool]:
        """Draws for a burst that follows `updates` earlier ones, and returns what runs it.

        That returns as `BurstRunner.run`, and an objective's results have a row only for the
        updates in which it ran. The flag says whether it is compiled, so that another thread may
        call it.
        """
        plans, burst = self._plan(burst), self._with_draws(burst, self._rng)
        schedules, runner = (
            self._update.schedules(updates, _count(burst)),
            self._runner(burst, plans),
        )

        def run() -> tuple[Arrays, np.ndarray]:
            results, weights = runner.run(burst.inputs | schedules, burst.shared)
            for name, plan in plans.items():
                if (due := schedules.get(f"@due/{name}")) is not None:
                    own = plan.zeros.keys() - {"loss", "stop"}
                    results |= {key: results[key][due[: len(results[key])]] for key in own}
            return results, weights

        return run, runner.is_compiled

    def compute_gradients(self, burst: Burst) -> Gradients:
        """Returns the gradients of every objective, for a burst of one update."""
        function, arrays = self._single(self._update.gradients, burst, self._rng)
        key, mode = ("gradients", _signature(burst)), self.mode(1)
        if key not in self._compiled:
            jit = mode == "xla"
            self._compiled[key] = function if mode == "eager" else trace(function, arrays, jit)
        values, results = self._compiled[key](*as_tensors(arrays))
        return Gradients(values, {k: x.numpy()[None] for k, x in results.items()}, burst.observed)

    def apply_gradients(self, gradients: Sequence[Any], updates: int) -> np.ndarray:
        """Makes one update from what `compute_gradients` gave, and returns the new weights."""
        variables = [variable for _, variable in self._update.gradient_order]
        shapes, received = [tuple(v.shape) for v in variables], list(map(np.shape, gradients))
        if received != shapes:
            raise ValueError(
                "Expected a gradient for each of `agent.trainable_variables`, of shapes "
                f"{shapes}. Received: {received}"
            )
        inputs = {str(i): np.asarray(gradients[i], v.dtype)[None] for i, v in enumerate(variables)}
        runner = self._runner(Burst(inputs, {}), None)
        return runner.run(inputs | self._update.schedules(updates, 1), {})[1]

    def graph(self) -> tuple[Callable[..., Any], list[np.ndarray]]:
        """Returns one update as a function of tensors, and typical arguments for it."""
        burst = self._update.feed.example()
        burst = burst._replace(inputs=burst.inputs | self._update.schedules(0, 1))
        return self._single(self._update.run, burst, np.random.default_rng(0))

    def finish(self) -> None:
        """Ends a `fit`: an optimizer that averages the weights puts the average in their place."""
        self._update.optimizers.assign_averages()
        self._snapshot.expire()

    def _runner(self, burst: Burst, plans: Plans | None) -> BurstRunner:
        """With no `plans`, the burst holds gradients."""
        key, update = (burst.length, _signature(burst)), self._update
        if key not in self._compiled:
            mode = self.mode(burst.length)
            is_loop = mode == "xla" and burst.length > 1
            flat = update.flat_weights(self._written) if is_loop else None
            self._compiled[key] = BurstRunner(
                update.apply if plans is None else partial(update.run, plans, flat=flat),
                length=burst.length,
                guard=partial(update.guard, flat),
                snapshot=self._snapshot,
                mode=mode,
                prepare=dict if plans is None else partial(update.prepare, plans),
                prefetched=[key for plan in (plans or {}).values() for key in plan.noise_keys],
            )
        return self._compiled[key]

    def _single(self, function: Any, burst: Burst, rng: np.random.Generator) -> tuple[Any, Any]:
        plans, burst = self._plan(burst), self._with_draws(burst, rng)
        prepare = partial(self._update.prepare, plans)
        return _positional(lambda shared, row: function(plans, prepare(shared) | row), burst)

    def _with_draws(self, burst: Burst, rng: np.random.Generator) -> Burst:
        inputs, shared, count = dict(burst.inputs), dict(burst.shared), _count(burst)
        for name, plan in self._plan(burst).items():
            if name == PREPARE:
                shared |= {key: rows[0] for key, rows in plan.draw(rng, 1).items()}
            else:
                inputs |= plan.draw(rng, count)
        return burst._replace(inputs=inputs, shared=shared)

    def _plan(self, burst: Burst) -> Plans:
        """Runs the losses once for each shape of data, to no effect."""
        key = _signature(burst)
        if key not in self._plans:
            plans: Plans = {}
            function, arrays = _positional(partial(self._update.dry_run, plans), burst)
            if self._mode == "eager":
                before = [variable.numpy() for variable in self._update.variables]
                function(*as_tensors(arrays))
                for variable, value in zip(self._update.variables, before, strict=True):
                    variable.assign(value)
            else:
                concrete = trace(function, arrays)
                self._op_types |= runtime.op_types(concrete.graph)
                self._written |= runtime.written(concrete)
            self._plans[key] = plans
        return self._plans[key]


def _count(burst: Burst) -> int:
    return len(next(iter(burst.inputs.values())))


def _signature(burst: Burst) -> frozenset[Any]:
    """Returns all that a trace depends on in the feed's data."""
    rows = [(name, x.shape[1:], x.dtype) for name, x in burst.inputs.items() if name[0] != "@"]
    return frozenset(rows + [(k, x.shape, x.dtype) for k, x in burst.shared.items() if k[0] != "@"])


def _positional(function: Callable[[Tensors, Tensors], Any], burst: Burst) -> tuple[Any, Any]:
    """Wraps a function of the shared inputs and the first row to take a list, and returns that."""
    arrays = {name: rows[0] for name, rows in burst.inputs.items()} | burst.shared
    names = sorted(arrays)

    def positional(*tensors: tf.Tensor) -> Any:
        named = dict(zip(names, tensors, strict=True))
        return function({name: named.pop(name) for name in burst.shared}, named)

    return positional, [np.asarray(arrays[name]) for name in names]
