"""Makes an objective's loss of a `compute_td_loss`, for transitions and for sequences."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_noisy.envs import Spaces
from keras_noisy.learning import Step
from keras_noisy.losses import weighted_mean
from keras_noisy.replay import Transition, from_columns
from keras_noisy.runtime import Tensors

Tensor = Any


@dataclasses.dataclass
class _Pass:
    """The `online` or the `target` of a `compute_td_loss`."""

    step: Step
    batch: Transition
    sequences: Any
    is_online: bool
    unscale: Callable[[Any], Any]
    #: Those of the last call that was told to train, or else of the first.
    outputs: Any = None

    def noise(self) -> Any:
        return self.step.noise("network", self.batch.reward.shape[0])

    def __call__(self, observation: Any, training: bool | None = None, *, noise: Any = None) -> Any:
        now = observation is self.batch.observation
        following = observation is self.batch.next_observation
        if training is None and (now or following):
            training = now
        if self.sequences is not None and not (now or following):
            raise ValueError(
                "A recurrent network takes only `batch.observation` or `batch.next_observation`."
            )
        inputs, bootstrap = self.sequences or (observation, None)
        if self.is_online:
            outputs = self.step.online("network", inputs, training=training, noise=noise)
        else:
            outputs = self.step.target("network", inputs, noise=noise)
        if bootstrap is not None:
            outputs = _flat(outputs[:, :-1] if now else tf.gather(outputs, bootstrap, batch_dims=1))
        outputs = self.unscale(outputs)
        if training or self.outputs is None:
            self.outputs = outputs
        return outputs


@dataclasses.dataclass
class TDLoss:
    """Calls `compute_loss` in the environment's units, and scales what it returns.

    Attributes:
        compute_loss, compute_logs, scale_outputs, powers: An `OffPolicyAgent`'s.
        spaces: Given for a recurrent agent, whose sequences the loss sees as one flat batch.
        check_targets: Returns further results, given the batch and the target network's outputs.
    """

    compute_loss: Callable[..., Any]
    compute_logs: Callable[..., Tensors]
    scale_outputs: Callable[[Any, Tensor], Any]
    powers: tuple[int, int]
    spaces: Spaces | None
    check_targets: Callable[[Transition, Any], Tensors] | None = None

    def __call__(self, given: Any, step: Step) -> Tensors:
        batch, sequences = (given, None) if self.spaces is None else _flatten(given, self.spaces)
        scale = step.return_scale

        def unscale(outputs: Any) -> Any:
            return self.scale_outputs(outputs, scale) if tf.is_tensor(scale) else outputs

        online, target = (_Pass(step, batch, sequences, which, unscale) for which in (True, False))
        returned = self.compute_loss(batch, online, target)
        shapes = [tuple(part.shape) for part in keras.tree.flatten(returned)]
        if shapes != [tuple(batch.reward.shape)] * 2:
            raise ValueError(
                "`compute_td_loss` must return (loss, priority), each of shape "
                f"{tuple(batch.reward.shape)}. Received: shapes {shapes}"
            )
        loss, priority = weighted_mean(returned[0], batch.weight), returned[1]
        if tf.is_tensor(scale):
            loss, priority = map(functools.partial(_divided, scale), (loss, priority), self.powers)
        if sequences is not None:
            counts = ops.cast(given["weight"] > 0, loss.dtype)
            priority = ops.reshape(ops.abs(priority), counts.shape) * counts
            # Mostly the largest error, as in R2D2: a mean would wash out the one step that matters.
            priority = 0.9 * ops.max(priority, 1) + 0.1 * ops.sum(priority, 1) / ops.sum(counts, 1)
            loss /= ops.mean(counts)
        results = {"loss": loss, "priority": priority} | self.compute_logs(batch, online.outputs)
        if self.check_targets is not None:
            results |= self.check_targets(batch, target.outputs)
        return results


def _divided(scale: Tensor, value: Tensor, power: int) -> Tensor:
    for _ in range(power):  # `pow` need not be exact for a power of two.
        value /= tf.cast(scale, value.dtype)
    return value


def _flatten(columns: Tensors, spaces: Spaces) -> tuple[Transition, tuple[Any, Tensor]]:
    """Returns the steps of sequences as one flat batch, and the sequences with `bootstrap`."""
    names, steps = spaces.fields[: len(spaces.leaves)], dict(columns)
    for name in names:
        steps[name] = columns[name][:, :-1]
        steps[f"next_{name}"] = tf.gather(columns[name], columns["bootstrap"], batch_dims=1)
    batch = from_columns({name: _flat(x) for name, x in steps.items()}, spaces)
    return batch, (spaces.nest([columns[name] for name in names]), columns["bootstrap"])


def _flat(steps: Tensor) -> Tensor:
    return tf.reshape(steps, (steps.shape[0] * steps.shape[1], *steps.shape[2:]))
