"""What a TD loss is given: a batch, and the two networks as plain functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from keras_noisy.agents._policy import Policy, widen
from keras_noisy.layers._samples import NoiseLayout
from keras_noisy.losses import weighted_mean
from keras_noisy.replay._transition import Transition, from_columns
from keras_noisy.runtime._burst import Tensors

Tensor = Any


class Network(NamedTuple):
    """One of the two networks, with the layout of the noise of one pass through it."""

    model: keras.Model
    layout: NoiseLayout


class Passes:
    """Runs the networks for one update on single transitions.

    Attributes:
        batch: The transitions.
        online, target: Map raw observations to outputs, each call with noise of its own.
        samples_taken: How many noise samples the loss has used.
        penalties: The regularizer losses of the pass that trains.
        trained_outputs: The outputs of that pass.
    """

    def __init__(self, policy: Policy, online: Network, target: Network, inputs: Tensors) -> None:
        self._policy, self._inputs = policy, inputs
        self.samples_taken = 0
        self.penalties: list[Tensor] | None = None
        self.trained_outputs: Any = None
        self.batch = self._transitions()
        self.online, self.target = self._function(online, True), self._function(target, False)

    def reduce(self, loss: Tensor, priority: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scalar loss, and a priority for each row that was drawn."""
        return weighted_mean(loss, self.batch.weight), priority

    def _transitions(self) -> Transition:
        dtype = self._policy.network.variable_dtype
        floats = {"reward", "discount", "weight"} & self._inputs.keys()
        columns = self._inputs | {name: ops.cast(self._inputs[name], dtype) for name in floats}
        return from_columns(columns, self._policy.spaces)

    def _function(self, network: Network, is_online: bool) -> Callable[..., Any]:
        def call(observation: Any, training: bool | None = None, *, _noise: Tensor = None) -> Any:
            if training is None:
                training = is_online and observation is self.batch.observation
            noise = sample() if _noise is None else _noise
            with (
                network.layout.supplying(noise),
                tf.name_scope("online" if is_online else "target"),
            ):
                outputs = widen(self._run(network.model, observation, training))
            if is_online and (training or self.penalties is None):
                self.penalties, self.trained_outputs = network.model.losses, outputs
            return outputs if is_online else keras.tree.map_structure(tf.stop_gradient, outputs)

        def sample() -> Tensor:
            self.samples_taken += 1
            if "noise" in self._inputs:
                return self._inputs["noise"][self.samples_taken - 1 : self.samples_taken]
            return tf.zeros((1, network.layout.size))  # A dry run, which counts the samples.

        call._sample = sample  # type: ignore[attr-defined]
        return call

    def _run(self, model: keras.Model, observation: Any, training: bool) -> Any:
        leaves = [leaf.pick(observation) for leaf in self._policy.spaces.leaves]
        return model(self._policy.encode(leaves), training=training)


class SequencePasses(Passes):
    """Runs recurrent networks over sequences, and shows the loss their steps as one flat batch."""

    def reduce(self, loss: Tensor, priority: Tensor) -> tuple[Tensor, Tensor]:
        counts = ops.cast(self._inputs["weight"] > 0, loss.dtype)
        priority = ops.reshape(ops.abs(priority), counts.shape) * counts
        # Mostly the largest error, as in R2D2: a mean would wash out the one step that matters.
        priority = 0.9 * ops.max(priority, 1) + 0.1 * ops.sum(priority, 1) / ops.sum(counts, 1)
        return weighted_mean(loss, self.batch.weight) / ops.mean(counts), priority

    def _transitions(self) -> Transition:
        spaces, inputs = self._policy.spaces, self._inputs
        self._sequences = [inputs[name] for name in spaces.fields[: len(spaces.leaves)]]
        steps = {name: x for name, x in inputs.items() if len(x.shape) > 1 and name != "noise"}
        for name, sequence in zip(spaces.fields, self._sequences, strict=False):
            steps[name], steps[f"next_{name}"] = sequence[:, :-1], self._following(sequence)
        columns = {name: _flat(x) for name, x in steps.items()}
        self._inputs = inputs | columns
        batch, self._inputs = super()._transitions(), inputs
        return batch

    def _run(self, model: keras.Model, observation: Any, training: bool) -> Any:
        outputs = model(self._policy.encode(self._sequences), training=training)
        if observation is self.batch.observation:
            return _flat(outputs[:, :-1])
        if observation is self.batch.next_observation:
            return _flat(self._following(outputs))
        raise ValueError(
            "A recurrent network takes only `batch.observation` or `batch.next_observation`."
        )

    def _following(self, sequence: Tensor) -> Tensor:
        return tf.gather(sequence, self._inputs["bootstrap"], batch_dims=1)


def _flat(steps: Tensor) -> Tensor:
    return tf.reshape(steps, (steps.shape[0] * steps.shape[1], *steps.shape[2:]))
