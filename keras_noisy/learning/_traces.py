"""Traces and compiles the learner's functions when they are first needed, and keeps the results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy import runtime
from keras_noisy.learning._flat import FlatWeights
from keras_noisy.learning._inputs import Burst, Inputs
from keras_noisy.learning._optimizers import Optimizers
from keras_noisy.learning._plan import PlannedRun, Plans, Supplier
from keras_noisy.networks import Networks
from keras_noisy.runtime import Arrays, BurstRunner, CompileOptions, Keyed, Mode, Snapshot, Tensors
from keras_noisy.scaling import Scaling


class UpdateFunctions(NamedTuple):
    """The learner's methods of these names. All but `schedules` are traced."""

    schedules: Callable[[int, int], Inputs[np.ndarray]]
    dry_run: Callable[[Plans, Tensors, Tensors], None]
    prepare: Callable[[Tensors, Supplier], Tensors]
    update: Callable[[Plans, Inputs[tf.Tensor], FlatWeights | None], Tensors]
    compute_gradients: Callable[[Plans, Inputs[tf.Tensor]], tuple[list[tf.Tensor], Tensors]]
    apply_gradients: Callable[[Inputs[tf.Tensor]], None]


class LoadedBurst(NamedTuple):
    """A burst whose random numbers have been drawn, so that it can run on any thread."""

    runner: BurstRunner
    plans: Plans
    rows: Inputs[np.ndarray]
    shared: Inputs[np.ndarray]

    @property
    def is_compiled(self) -> bool:
        return self.runner.is_compiled

    def run(self, on_begin: Callable[[], None] = lambda: None) -> tuple[Arrays, np.ndarray]:
        """As `BurstRunner.run`. A result has rows only for the updates that computed it."""
        results, weights = self.runner.run(self.rows.keyed(), self.shared.keyed(), on_begin)
        for name, due in self.rows.due.items():
            for key in self.plans.objectives[name].zeros.keys() - {"loss", "stop"}:
                results[key] = results[key][due[: len(results[key])]]
        return results, weights


class Traces:
    """Makes one trace of each function for each shape of data.

    Args:
        functions: What to trace.
        variables: Every variable that an update may change: the agent's, and its optimizers'.
        snapshot: Says which weights a burst hands back.
    """

    def __init__(
        self,
        functions: UpdateFunctions,
        *,
        networks: Networks,
        scaling: Scaling,
        optimizers: Optimizers,
        variables: Sequence[keras.Variable],
        snapshot: Snapshot,
        options: CompileOptions,
    ) -> None:
        self._functions = functions
        self._networks = networks
        self._scaling = scaling
        self._optimizers = optimizers
        self._variables = variables
        self._snapshot = snapshot
        self._options = dataclasses.replace(options)
        self._plans: dict[Hashable, Plans] = {}
        self._runners: dict[Hashable, BurstRunner] = {}
        self._gradient_functions: dict[Hashable, tuple[runtime.PlacedFunction, Any]] = {}
        # The dry runs find the types of the losses' ops, and the variables that they write.
        self._op_types: set[str] = set()
        self._written: set[int] = set()

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process makes its own traces."""
        state = {name: value for name, value in vars(self).items() if name != "is_on_cpu"}
        return state | {
            "_plans": {},
            "_runners": {},
            "_gradient_functions": {},
            "_written": set(),
        }

    def forget(self) -> None:
        """Drops what was compiled. The plans stay, since they hold no values."""
        self._runners.clear()
        self._gradient_functions.clear()

    @functools.cached_property
    def is_on_cpu(self) -> bool:
        return runtime.is_cpu(runtime.device_of(self._variables))

    def mode(self, length: int) -> Mode:
        """Returns how bursts of `length` updates run."""
        mode = self._options.mode
        if mode == "xla" and runtime.uses_cudnn(self._op_types):
            return "graph"
        if mode == "xla" and self._options.jit_compile == "auto":
            in_cpu_loop = self.is_on_cpu and length > 1
            return "xla" if runtime.suits_xla(self._op_types, in_cpu_loop) else "graph"
        return mode

    def plans(self, burst: Burst) -> Plans:
        """Returns the plans for a burst's shape of data. The first call makes a dry run."""
        signature = burst.signature
        if signature not in self._plans:
            self._plans[signature] = self._dry_run(burst)
        return self._plans[signature]

    def drawn_bytes(self, burst: Burst) -> int:
        """Returns the size of the random numbers of one update."""
        rng = np.random.default_rng(0)
        plans = self.plans(burst).of_each_update
        return sum(rows.nbytes for plan in plans for rows in plan.sample(rng, 1).values())

    def load(self, burst: Burst, rng: np.random.Generator, updates: int) -> LoadedBurst:
        """Adds the random numbers and the schedules to a burst that follows `updates` updates."""
        plans = self.plans(burst)
        rows, shared = self._inputs(burst, plans, rng, updates)
        key = burst.length, burst.signature
        if key not in self._runners:
            self._runners[key] = self._make_runner(plans, burst.length)
        return LoadedBurst(self._runners[key], plans, rows, shared)

    def compute_gradients(
        self, burst: Burst, rng: np.random.Generator
    ) -> tuple[list[tf.Tensor], Tensors]:
        """Calls the function of this name on a burst of one update."""
        function, arrays = self._of_one_update(
            self._functions.compute_gradients, burst, rng, around=self._scaling.trying
        )
        mode = self.mode(length=1)
        if mode == "eager":
            return function(*runtime.as_tensors(arrays))
        if burst.signature not in self._gradient_functions:
            traced = runtime.trace(function, arrays, jit=mode == "xla")
            placed = runtime.PlacedFunction(traced)
            self._gradient_functions[burst.signature] = placed, traced.structured_outputs
        placed, structure = self._gradient_functions[burst.signature]
        return tf.nest.pack_sequence_as(structure, list(placed(*arrays)))

    def apply_gradients(self, columns: Arrays, updates: int) -> np.ndarray:
        """Calls the function of this name, and returns the new weights for the snapshot."""

        def update(keyed: Keyed) -> Tensors:
            self._functions.apply_gradients(Inputs.from_keyed(keyed))
            return {"loss": tf.zeros(())}

        if "apply_gradients" not in self._runners:
            self._runners["apply_gradients"] = BurstRunner(
                update,
                length=1,
                guard=functools.partial(self._guard, None),
                snapshot=self._snapshot,
                mode=self.mode(length=1),
            )
        rows = self._functions.schedules(updates, 1)._replace(data=columns)
        _, weights = self._runners["apply_gradients"].run(rows.keyed(), {})
        return weights

    def graph(self, example: Burst) -> tuple[Callable[..., Tensors], list[np.ndarray]]:
        """Returns one update as a function of tensors, and typical arguments for it."""

        def update(plans: Plans, inputs: Inputs[tf.Tensor]) -> Tensors:
            return self._functions.update(plans, inputs, None)

        return self._of_one_update(update, example, np.random.default_rng(0))

    def _inputs(
        self, burst: Burst, plans: Plans, rng: np.random.Generator, updates: int
    ) -> tuple[Inputs[np.ndarray], Inputs[np.ndarray]]:
        """Returns the inputs that have a row for each update, and the shared ones."""
        shared_draws = {draw: rows[0] for draw, rows in plans.prepare.sample(rng, 1).items()}
        scale_rewards = self._scaling.returns.scale_rewards
        shared = Inputs(
            data=scale_rewards(burst.shared), draws=shared_draws, due={}, target_rates={}
        )
        rows = self._functions.schedules(updates, burst.updates)
        # A network joins the parts of one observation, which is quickest if they are neighbours.
        columns = sorted(burst.inputs.items(), key=lambda item: item[0].startswith("next_"))
        rows = rows._replace(data=scale_rewards(dict(columns)))
        for plan in plans.of_each_update:
            rows.draws.update(plan.sample(rng, burst.updates))
        return rows, shared

    def _make_runner(self, plans: Plans, length: int) -> BurstRunner:
        mode = self.mode(length)
        flat = None
        if mode == "xla" and length > 1 and FlatWeights.suits(self._optimizers, self._written):
            with runtime.beside(self._variables):
                flat = FlatWeights(self._networks, self._optimizers)
        draws = [draw for plan in plans.of_each_update for draw in plan.draws.values()]
        noise = {draw: None for draw in draws if draw.request.network is not None}
        return BurstRunner(
            lambda keyed: self._functions.update(plans, Inputs.from_keyed(keyed), flat),
            length=length,
            guard=functools.partial(self._guard, flat),
            snapshot=self._snapshot,
            mode=mode,
            prepare=functools.partial(self._prepare, plans),
            prefetched=Inputs(data={}, draws=noise, due={}, target_rates={}).keyed(),
        )

    def _prepare(self, plans: Plans, keyed: Keyed) -> Keyed:
        shared = Inputs.from_keyed(keyed)
        data = self._functions.prepare(shared.data, PlannedRun(plans.prepare, shared.draws))
        return shared._replace(data=data, draws={}).keyed()

    @contextlib.contextmanager
    def _guard(self, flat: FlatWeights | None) -> Iterator[list[keras.Variable]]:
        """Stands around a burst, and gives the variables that its updates carry their work in."""
        statistics = self._scaling.statistics()
        variables = [v for v in self._variables if id(v) not in statistics]
        with self._scaling.learning():
            if flat is None:
                yield variables
                return
            flat.load()
            yield [*flat.copies, *(v for v in variables if id(v) not in flat.covered)]
            flat.store()

    def _of_one_update(
        self,
        function: Callable[[Plans, Inputs[tf.Tensor]], Any],
        burst: Burst,
        rng: np.random.Generator,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> tuple[Callable[..., Any], list[np.ndarray]]:
        """Wraps `function` to take a list of tensors, and returns the first update's list too."""
        plans = self.plans(burst)
        # A trace serves every burst of this signature, whatever the order of its columns.
        burst = burst._replace(
            inputs=dict(sorted(burst.inputs.items())), shared=dict(sorted(burst.shared.items()))
        )
        rows, shared = self._inputs(burst, plans, rng, updates=0)

        def prepared(shared: Keyed, row: Keyed) -> Any:
            with around():
                return function(plans, Inputs.from_keyed(self._prepare(plans, shared) | row))

        return _positional(prepared, shared.keyed(), rows.keyed())

    def _dry_run(self, burst: Burst) -> Plans:
        """Runs the losses once, to no effect."""
        plans = Plans()
        fill = functools.partial(self._functions.dry_run, plans)
        function, arrays = _positional(fill, burst.shared, burst.inputs)
        if self._options.run_eagerly:
            before = [variable.numpy() for variable in self._variables]
            function(*runtime.as_tensors(arrays))
            for variable, value in zip(self._variables, before, strict=True):
                variable.assign(value)
        else:
            concrete = runtime.trace(function, arrays)
            self._written |= runtime.written(concrete)
            if self._options.mode == "xla":
                self._op_types |= runtime.op_types(concrete.graph)
        return plans


def _positional(
    function: Callable[[Any, Any], Any], shared: dict[Any, np.ndarray], rows: dict[Any, np.ndarray]
) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """Wraps `function(shared, first row)` to take a list of tensors, and returns that list too."""
    shared_keys = list(shared)
    row_keys = list(rows)

    def positional(*tensors: tf.Tensor) -> Any:
        shared_tensors = dict(zip(shared_keys, tensors[: len(shared)], strict=True))
        row_tensors = dict(zip(row_keys, tensors[len(shared) :], strict=True))
        return function(shared_tensors, row_tensors)

    arrays = [shared[key] for key in shared_keys] + [rows[key][0] for key in row_keys]
    return positional, [np.asarray(array) for array in arrays]
