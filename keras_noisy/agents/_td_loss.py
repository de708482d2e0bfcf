"""Makes an objective's loss of a `compute_td_loss`, for transitions and for sequences."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from keras_noisy.envs import Spaces
from keras_noisy.feeds import flatten_time, sequences_to_transitions
from keras_noisy.layers import Sample
from keras_noisy.learning import Objective, Step
from keras_noisy.losses import weighted_mean
from keras_noisy.replay import Transition
from keras_noisy.runtime import Tensors

TakenValues = Callable[[Transition, Any], tf.Tensor | None]


class _Sequences(NamedTuple):
    """What a recurrent network runs on, in place of the flat batch that a loss sees.

    Attributes:
        observation: `(B, T + 1, ...)`, or a nest of those.
        bootstrap: For each of the `(B, T)` steps, where in its sequence its next observation is.
    """

    observation: Any
    bootstrap: tf.Tensor


@dataclasses.dataclass
class _Network:
    """The `online` or the `target` of a `compute_td_loss`.

    Attributes:
        run: Takes observations, `training` and `noise`, and returns scaled outputs.
        outputs: Those of the last call that was told to train, or else of the first.
        current: Those of the first call on `batch.observation`, if there was one.
    """

    run: Callable[[Any, bool | None, Sample | None], Any]
    step: Step
    batch: Transition
    sequences: _Sequences | None
    outputs: Any = None
    current: Any = None

    def noise(self) -> Sample:
        return self.step.noise("network", batch_size=self.batch.reward.shape[0])

    def __call__(
        self, observation: Any, training: bool | None = None, *, noise: Sample | None = None
    ) -> Any:
        is_now = observation is self.batch.observation
        is_next = observation is self.batch.next_observation
        if training is None and (is_now or is_next):
            training = is_now
        if self.sequences is None:
            outputs = self.run(observation, training, noise)
        elif is_now:
            outputs = flatten_time(self.run(self.sequences.observation, training, noise)[:, :-1])
        elif is_next:
            every = self.run(self.sequences.observation, training, noise)
            outputs = flatten_time(tf.gather(every, self.sequences.bootstrap, batch_dims=1))
        else:
            raise ValueError(
                "A recurrent network takes only `batch.observation` or `batch.next_observation`."
            )
        if training or self.outputs is None:
            self.outputs = outputs
        if is_now and self.current is None:
            self.current = outputs
        return outputs


@dataclasses.dataclass
class TDLoss:
    """Calls `compute_loss` with its two networks, and weights what it returns.

    Attributes:
        compute_loss, compute_logs: An `OffPolicyAgent`'s.
        spaces: Given for a recurrent agent, whose sequences the loss sees as one flat batch.
        check_targets: Returns further results, given the batch, the target network's outputs and
            the scale of the returns.
        value_logs: Returns values, given what `compute_logs` gets. They are logged as returns.
        taken_values: Returns the value of each action taken, given the outputs for
            `batch.observation`, or `None` if those hold none. Their mean is logged as `q_value`,
            unless `compute_logs` or `value_logs` has that name.
    """

    compute_loss: Callable[..., Any]
    compute_logs: Callable[..., Tensors]
    spaces: Spaces | None
    check_targets: Callable[[Transition, Any, tf.Tensor], Tensors] | None = None
    value_logs: Callable[[Transition, Any], Tensors] | None = None
    taken_values: TakenValues | None = None

    def __call__(self, given: Any, step: Step) -> Tensors:
        """`given` is a `Transition`, or for a recurrent agent the columns of sequences."""
        batch: Transition = given
        sequences = None
        if self.spaces is not None:
            batch = sequences_to_transitions(given, self.spaces)
            leaves = [given[name] for name in self.spaces.fields[: len(self.spaces.leaves)]]
            sequences = _Sequences(self.spaces.nest(leaves), bootstrap=given["bootstrap"])

        def run_online(observation: Any, training: bool | None, noise: Sample | None) -> Any:
            return step.online("network", observation, training=training, noise=noise)

        def run_target(observation: Any, training: bool | None, noise: Sample | None) -> Any:
            return step.target("network", observation, noise=noise)

        online = _Network(run_online, step, batch, sequences)
        target = _Network(run_target, step, batch, sequences)
        losses, priority = _checked(self.compute_loss(batch, online, target), batch)
        loss = weighted_mean(losses, batch.weight)
        is_real = None
        if sequences is not None:
            is_real = ops.cast(given["weight"] > 0, loss.dtype)
            priority = _priority_of_sequences(priority, is_real)
            loss /= ops.mean(is_real)
        results = {"loss": loss, "priority": priority} | self.compute_logs(batch, online.outputs)
        if self.value_logs is not None:
            values = self.value_logs(batch, online.outputs)
            results |= {name: step.to_returns(value) for name, value in values.items()}
        if "q_value" not in results:
            results |= self._q_value_log(batch, online.current, is_real, step)
        if self.check_targets is not None:
            results |= self.check_targets(batch, target.outputs, step.return_scale)
        return results

    def _q_value_log(
        self, batch: Transition, outputs: Any, is_real: tf.Tensor | None, step: Step
    ) -> Tensors:
        """The mean leaves out a sequence's padding, and ignores a prioritized replay's weights."""
        if self.taken_values is None or outputs is None:
            return {}
        values = self.taken_values(batch, outputs)
        if values is None:
            return {}
        if is_real is None:
            return {"q_value": step.to_returns(ops.mean(values))}
        counts = ops.cast(ops.reshape(is_real, (-1,)), values.dtype)
        return {"q_value": step.to_returns(ops.sum(values * counts) / ops.sum(counts))}


def logging_q_value(objectives: list[Objective], taken_values: TakenValues) -> list[Objective]:
    """Takes an `OffPolicyAgent`'s one objective, and returns it with a `q_value` in its logs.

    Leave it out for a subclass with objectives of its own, since they may return that name.
    """
    [objective] = objectives
    assert isinstance(objective.loss, TDLoss)
    loss = dataclasses.replace(objective.loss, taken_values=taken_values)
    return [dataclasses.replace(objective, loss=loss)]


def _checked(returned: Any, batch: Transition) -> tuple[tf.Tensor, tf.Tensor]:
    shapes = [tuple(part.shape) for part in keras.tree.flatten(returned)]
    if shapes != [tuple(batch.reward.shape)] * 2:
        raise ValueError(
            "`compute_td_loss` must return (loss, priority), each of shape "
            f"{tuple(batch.reward.shape)}. Received: shapes {shapes}"
        )
    return returned[0], returned[1]


def _priority_of_sequences(priority: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """Mostly the largest error, as in R2D2: a mean would wash out the one step that matters."""
    errors = ops.reshape(ops.abs(priority), is_real.shape) * is_real
    return 0.9 * ops.max(errors, 1) + 0.1 * ops.sum(errors, 1) / ops.sum(is_real, 1)
