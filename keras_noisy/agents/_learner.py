"""Turns an agent's loss into compiled updates."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.runtime._burst import Arrays, BurstRunner, Tensors
from keras_noisy.runtime._compiling import as_tensors, op_types, suits_xla, trace

if TYPE_CHECKING:
    from keras_noisy.agents._algorithm import Algorithm

_PLAIN = (bool, int, float, str, type(None))


class Learner:
    """Holds everything that was traced for one optimizer and one set of settings.

    An update has a row of each of the `inputs`, and all the `shared` inputs, which go through
    the agent's `_prepare` once for a burst.
    """

    def __init__(self, agent: "Algorithm") -> None:
        self._agent, self._optimizer = agent, agent.optimizer
        self._variables = agent.trainable_variables
        self._baked = baked_settings(agent)
        self._compiled: dict[Any, Any] = {}
        self._op_types: set[str] | None = None

    def is_current(self) -> bool:
        """Whether nothing that a trace holds as a constant has been changed since."""
        now = baked_settings(self._agent)
        return len(now) == len(self._baked) and all(
            new is old or (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old)
            for new, old in zip(now, self._baked, strict=True)
        )

    def mode(self, length: int) -> str:
        """Returns "xla", "graph" or "eager", for bursts of `length` updates."""
        agent = self._agent
        if agent.run_eagerly or agent.jit_compile != "auto":
            return "eager" if agent.run_eagerly else "xla" if agent.jit_compile else "graph"
        if self._op_types is None:
            function, examples = self.as_function(
                lambda x: agent._loss(x)["loss"], *agent._example()
            )
            self._op_types = op_types(trace(function, examples).graph)
        return "xla" if suits_xla(self._op_types, in_loop=length > 1) else "graph"

    def run(self, inputs: Arrays, shared: Arrays | None = None, length: int = 1) -> Arrays:
        """Makes an update for each row of `inputs`, at most `length`, and returns their results."""
        return self._burst(self.update, self._agent._prepare, inputs, shared or {}, length)

    def compute_gradients(self, row: Arrays, shared: Arrays) -> tuple[list[tf.Tensor], Tensors]:
        """Returns one update's gradients, and what its loss returned."""

        def unscaled(inputs: Tensors) -> tuple[list[tf.Tensor], Tensors]:
            gradients, results = self._gradients(inputs)
            scale = self._optimizer.scale_loss(tf.constant(1.0))
            return [gradient / tf.cast(scale, gradient.dtype) for gradient in gradients], results

        function, arrays = self.as_function(unscaled, row, shared)
        key, mode = ("gradients", _signature(row | shared, 0)), self.mode(1)
        if key not in self._compiled:
            jit = mode == "xla"
            self._compiled[key] = function if mode == "eager" else trace(function, arrays, jit)
        return self._compiled[key](*as_tensors(arrays))

    def apply_gradients(self, gradients: Any) -> None:
        shapes = [tuple(variable.shape) for variable in self._variables]
        received = [np.shape(gradient) for gradient in gradients]
        if received != shapes:
            raise ValueError(
                "Expected a gradient for each of `agent.trainable_variables`, of shapes "
                f"{shapes}. Received: {received}"
            )
        inputs = {
            f"gradient_{index}": np.asarray(gradient, variable.dtype)[None]
            for index, (gradient, variable) in enumerate(
                zip(gradients, self._variables, strict=True)
            )
        }

        def update(row: Tensors) -> Tensors:
            self._apply([self._optimizer.scale_loss(row[name]) for name in inputs], row)
            return {"loss": tf.zeros(())}

        self._burst(update, dict, inputs, {}, 1)

    def update(self, inputs: Tensors) -> Tensors:
        """One update, as a function of tensors."""
        gradients, results = self._gradients(inputs)
        self._apply(gradients, inputs)
        return results

    def as_function(
        self, function: Callable[[Tensors], Any], row: Arrays, shared: Arrays
    ) -> tuple[Callable[..., Any], list[np.ndarray]]:
        """Wraps a function of one update's inputs to take positional ones, and returns those."""

        def positional(*tensors: tf.Tensor) -> Any:
            named = dict(zip([*row, *shared], tensors, strict=True))
            prepared = self._agent._prepare({name: named.pop(name) for name in shared})
            return function(prepared | named)

        return positional, [np.asarray(array) for array in (*row.values(), *shared.values())]

    def _burst(
        self, update: Any, prepare: Any, inputs: Arrays, shared: Arrays, length: int
    ) -> Arrays:
        agent = self._agent
        inputs = inputs | agent._scheduled_inputs(len(next(iter(inputs.values()))))
        key = length, _signature(inputs, 1), _signature(shared, 0)
        if key not in self._compiled:
            self._compiled[key] = BurstRunner(
                update,
                length=length,
                guarded=[*agent.variables, *self._optimizer.variables],
                snapshot=agent._policy.snapshot,
                mode=self.mode(length),
                prepare=prepare,
            )
        results = self._compiled[key].run(inputs, shared)
        agent._progress.updates += len(results["loss"])
        return results

    def _gradients(self, inputs: Tensors) -> tuple[list[tf.Tensor], Tensors]:
        with tf.GradientTape() as tape:
            results = self._agent._loss(inputs)
            loss = self._optimizer.scale_loss(results["loss"])
        sources = [variable.value for variable in self._variables]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], results

    def _apply(self, gradients: list[tf.Tensor], inputs: Tensors) -> None:
        self._optimizer.apply(gradients, self._variables)
        self._agent._after_update(inputs)


def baked_settings(agent: "Algorithm") -> list[Any]:
    """Returns the objects and public settings that a traced update depends on."""
    optimizer: keras.Optimizer = agent.optimizer
    settings = [optimizer, *agent.trainable_variables]
    for owner in (agent, getattr(optimizer, "inner_optimizer", optimizer)):
        for name, value in vars(owner).items():
            public = isinstance(value, _PLAIN) and not name.startswith("_")
            if name.endswith("learning_rate") or (
                public and name not in ("stop_training", "history")
            ):
                settings.append(value)
    return settings


def _signature(arrays: Arrays, first_axis: int) -> tuple[Any, ...]:
    return tuple((name, x.shape[first_axis:], x.dtype) for name, x in arrays.items())
