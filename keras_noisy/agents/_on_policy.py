"""The side of a policy-gradient agent that learns from rollouts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_noisy import losses
from keras_noisy.agents._baselines import NetworkBaseline
from keras_noisy.agents._collector import Experience
from keras_noisy.agents._policy_agent import PolicyAgent
from keras_noisy.agents._rollout import Rollout, to_rows
from keras_noisy.agents._rollout_buffer import RolloutBuffer, padded
from keras_noisy.envs._spaces import MASK
from keras_noisy.runtime._burst import Arrays, Tensors
from keras_noisy.runtime._interrupts import uninterrupted

Tensor = Any

# Keeps a softmax from settling early. A Gaussian and noisy layers learn their own spread.
_CATEGORICAL_ENTROPY_COEF = 0.01


class OnPolicyAgent(PolicyAgent):
    """Learns from each rollout once, in one compiled call.

    A rollout is that call's shared input. An update's own inputs are the `index` of its rows in
    the rollout, and the `weight` of each in the loss, which is 0 for padding.
    """

    _keeps_noise = True
    _update_logs: tuple[str, ...] = ("loss", "policy_loss", "value_loss", "entropy")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._buffer = self._last_buffer = RolloutBuffer(self.baseline == "linear")

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._end_episodes()  # Steps that were held came from another policy.

    # What an algorithm defines.

    def _minibatches(
        self, size: int, length: int, slack: int, rng: np.random.Generator
    ) -> tuple[Arrays, int]:
        """Returns the updates for a rollout of `size` rows, and the most that any could need.

        A full rollout has from `length` to `length + slack` rows. Shapes follow from those alone.
        """
        return {k: rows[None] for k, rows in _whole(size, length + slack).items()}, 1

    def _policy_loss(self, log_probability: Tensor, batch: Tensors) -> Tensors:
        """Returns "policy_loss" and any further logs, each with a value for each row."""
        raise NotImplementedError

    # From steps to updates.

    def _steps_until_update(self) -> int:
        return max(1, self.rollout_steps - self._buffer.steps)

    def _observe(self, experience: Experience) -> None:
        self._buffer.add(experience)

    def _end_episodes(self) -> None:
        # A `fit` that ends well learns from its last steps next. One that fails drops them.
        self._buffer, self._last_buffer = RolloutBuffer(self.baseline == "linear"), self._buffer

    def _learn(self, boundary: str | None) -> Iterator[Arrays]:
        buffer = self._last_buffer if boundary == "fit" else self._buffer
        if buffer.steps >= (1 if boundary == "fit" else self.rollout_steps):
            # Fewer steps make a smaller update, lest the last few of a `fit` undo the rest.
            share = min(1.0, buffer.steps / self.rollout_steps)
            yield self._learn_from(buffer.take(), buffer.slack, share)

    def _train_on_batch(self, batch: Rollout) -> Arrays:
        self._ready_learner()
        rows = self._rows(batch)
        with uninterrupted():
            return self._learn_from(rows, 0, 1.0)

    def _learn_from(self, rows: Arrays, slack: int, share: float) -> Arrays:
        size = len(rows["action"])
        length = self._padded_length(size - slack)
        inputs, most = self._minibatches(size, length, slack, self._streams.learn)
        inputs["weight"] *= share
        rollout = padded(rows, length + slack)
        assert self._learner is not None
        results = self._learner.run(inputs, rollout, most)
        self._normalize_by(rollout)  # Only now: the update must see what the policy saw.
        return results

    def _padded_length(self, size: int) -> int:
        """Doubles `rollout_steps` until `size` fits, so that few shapes are ever compiled."""
        return self.rollout_steps << (max(0, size - 1) // self.rollout_steps).bit_length()

    def _rows(self, batch: Rollout) -> Arrays:
        rows = to_rows(batch, self._spaces, self._policy.noise_layout, self._acts_with_noise)
        if self.baseline != "linear":
            del rows["episode_step"]
        return rows

    def _one_update(self, rows: Arrays, slack: int = 0) -> tuple[Arrays, Arrays]:
        size = len(rows["action"])
        capacity = self._padded_length(size - slack) + slack
        return _whole(size, capacity), padded(rows, capacity)

    def _batch_inputs(self, batch: Rollout) -> tuple[Arrays, Arrays]:
        return self._one_update(self._rows(batch))

    def _example(self) -> tuple[Arrays, Arrays]:
        spaces = self._spaces
        observation = spaces.nest(self._policy.example_view(1))
        action = spaces.actions.to_env(np.zeros((1, *spaces.actions.shape), spaces.actions.dtype))
        noise: Any = {} if self._acts_with_noise else None
        mask = None if spaces.mask_key is None else np.ones((1, spaces.actions.size))
        return self._batch_inputs(
            Rollout(observation, action, [0], [False], [False], observation, mask, noise)
        )

    def _burst_length(self) -> int:
        return self._minibatches(1, self.rollout_steps, 0, np.random.default_rng(0))[1]

    # The compiled update.

    def _prepare(self, shared: Tensors) -> Tensors:
        with tf.name_scope("rollout"):
            outputs = self._outputs(shared)
            value, next_value = (tf.cast(x, outputs.dtype) for x in self._baseline.values(shared))
            advantage = losses.generalized_advantages(
                shared["reward"],
                value,
                next_value,
                shared["terminated"],
                shared["truncated"],
                self.gamma,
                self.gae_lambda,
            )
            target = advantage + value
            if self.normalize_advantages:
                advantage = losses.standardize(advantage, shared["valid"])
            old = self._distribution.log_probability(outputs, shared["action"], shared.get(MASK))
        kept = {*self._spaces.fields, MASK, "action", "noise"}
        prepared = {"advantage": advantage, "target": target, "old_log_probability": old}
        prepared |= {"value": value} if self.baseline == "linear" else {}
        return {name: x for name, x in shared.items() if name in kept} | prepared

    def _loss(self, inputs: Tensors) -> Tensors:
        own = ("index", "weight")
        batch = {k: tf.gather(x, inputs["index"]) for k, x in inputs.items() if k not in own}
        outputs, mask, baseline = self._outputs(batch), batch.get(MASK), self._baseline
        penalties = list(self.network.losses)
        if isinstance(baseline, NetworkBaseline):
            batch["value"] = tf.cast(baseline(self._leaves(batch)), outputs.dtype)
            penalties += baseline.penalties()
        log_probability = self._distribution.log_probability(outputs, batch["action"], mask)
        terms = self._policy_loss(log_probability, batch)
        terms["value_loss"] = tf.square(batch["value"] - batch["target"])
        terms["entropy"] = self._distribution.entropy(outputs, mask)

        weight = tf.cast(inputs["weight"], outputs.dtype)
        sums = {name: tf.reduce_sum(term * weight) for name, term in terms.items()}
        loss = sums["policy_loss"] - self._entropy_coef() * sums["entropy"]
        if isinstance(baseline, NetworkBaseline):
            loss += self.value_coef * sums["value_loss"]
        total = tf.reduce_sum(weight)
        for penalty in penalties:
            loss += total * tf.cast(tf.reduce_sum(penalty), loss.dtype)
        return {"loss": loss} | {name: value / total for name, value in sums.items()}

    def _entropy_coef(self) -> float:
        if self.entropy_coef is not None:
            return self.entropy_coef
        learns_spread = self._spaces.actions.continuous or self._acts_with_noise
        return 0.0 if learns_spread else _CATEGORICAL_ENTROPY_COEF

    def _outputs(self, batch: Tensors) -> Tensor:
        with self._policy.noise_layout.supplying(batch.get("noise")):
            return self._policy.forward(self._leaves(batch))[0]

    def _leaves(self, batch: Tensors) -> list[Tensor]:
        return [batch[name] for name in self._spaces.fields[: len(self._spaces.leaves)]]


def _whole(size: int, capacity: int) -> Arrays:
    """Returns the inputs of one update on all `size` rows of a rollout."""
    index = np.arange(capacity, dtype=np.int32)
    return {"index": index % size, "weight": (index < size) / np.float32(size)}
