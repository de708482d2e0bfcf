"""Makes an objective's loss of a `compute_td_loss`, for transitions and for sequences."""

import dataclasses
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
        if training or self.outputs is None:
            self.outputs = outputs
        return outputs


def td_objective(compute_loss: Any, compute_logs: Any, spaces: Any, batch: Any, step: Step) -> Any:
    """With `spaces`, the batch is a recurrent agent's columns, and the loss sees them flat."""
    columns, sequences = batch, None
    if spaces is not None:
        batch, sequences = _flatten(columns, spaces)
    online, target = (_Pass(step, batch, sequences, is_online) for is_online in (True, False))
    returned = compute_loss(batch, online, target)
    shapes = [tuple(part.shape) for part in keras.tree.flatten(returned)]
    if shapes != [tuple(batch.reward.shape)] * 2:
        raise ValueError(
            "`compute_td_loss` must return (loss, priority), each of shape "
            f"{tuple(batch.reward.shape)}. Received: shapes {shapes}"
        )
    loss, priority = weighted_mean(returned[0], batch.weight), returned[1]
    if spaces is not None:
        counts = ops.cast(columns["weight"] > 0, loss.dtype)
        priority = ops.reshape(ops.abs(priority), counts.shape) * counts
        # Mostly the largest error, as in R2D2: a mean would wash out the one step that matters.
        priority = 0.9 * ops.max(priority, 1) + 0.1 * ops.sum(priority, 1) / ops.sum(counts, 1)
        loss /= ops.mean(counts)
    return {"loss": loss, "priority": priority} | compute_logs(batch, online.outputs)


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
