"""SAC's losses for an action with both choices and amounts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_noisy import losses
from keras_noisy.acting import MixedPolicy
from keras_noisy.learning import Step
from keras_noisy.replay import Transition

Tensor = Any

# The learned weight steers the entropy of the choices to this share of the most that it can be.
_SHARE_OF_MOST_ENTROPY = 0.25


def critic_action(policy: MixedPolicy, chosen: Tensor, amounts: Tensor) -> Tensor:
    """Returns what a critic reads: a flag for each choice, and then the amounts."""
    return ops.concatenate([policy.actions.one_hot(chosen, amounts.dtype), amounts], axis=1)


@dataclasses.dataclass
class MixedLosses:
    """The entropies of the choices and of the amounts each have a weight of their own.

    Attributes:
        lowest_value: Takes `step.online` or `step.target`, observations, and a `critic_action`.
        entropy_coef: The agent's setting.
        entropy_goal: The target for the entropy of the amounts.
    """

    policy: MixedPolicy
    lowest_value: Callable[[Callable[..., Tensor], Any, Tensor], Tensor]
    entropy_coef: float | str
    entropy_goal: float

    def next_value(self, batch: Transition, step: Step) -> Tensor:
        policy = self.policy
        mask = batch.next_action_mask
        outputs = step.online("network", batch.next_observation)
        chosen = self._draw_choices(outputs, mask, step)
        moments = policy.actions.for_choices(policy.moments(outputs), chosen)
        normal = step.normal((moments.shape[0], policy.actions.box_part.size))
        amounts, log_density = policy.amounts.sample(moments, normal)
        action = critic_action(policy, chosen, amounts)
        value = self.lowest_value(step.target, batch.next_observation, action)
        choice_entropy = policy.choices.entropy(outputs[:, : policy.actions.size], mask)
        if self.entropy_coef == "auto":  # A negative bonus would reward ending an episode.
            log_density += self.entropy_goal
            choice_entropy -= self._choice_goal(mask)
        amount_coef, choice_coef = self._coefs(step)
        return value - amount_coef * log_density + choice_coef * choice_entropy

    def actor_loss(self, batch: Transition, step: Step) -> dict[str, Tensor]:
        """Tries each choice of each entry, with the other entries as they were drawn."""
        policy = self.policy
        actions = policy.actions
        mask = batch.action_mask
        outputs = step.online("network", batch.observation)
        rows = outputs.shape[0]

        def for_each_choice(values: Tensor) -> Tensor:
            return tf.repeat(values, actions.size, axis=0)

        tried = self._with_each_choice(self._draw_choices(outputs, mask, step))
        moments = actions.for_choices(for_each_choice(policy.moments(outputs)), tried)
        normal = for_each_choice(step.normal((rows, actions.box_part.size)))
        amounts, log_density = policy.amounts.sample(moments, normal)
        observation = keras.tree.map_structure(for_each_choice, batch.observation)
        values = self.lowest_value(step.online, observation, critic_action(policy, tried, amounts))
        amount_coef, choice_coef = self._coefs(step)
        soft_values = ops.reshape(values - amount_coef * log_density, (rows, actions.size))

        # The amounts of every legal choice learn alike, or a choice that is out of favour would
        # never get the amounts that make it the best.
        legal = ops.ones_like(soft_values) if mask is None else ops.cast(mask, soft_values.dtype)
        shares = legal / ops.sum(legal, axis=1, keepdims=True)
        loss = -ops.sum(shares * soft_values, axis=1)
        loss += self._choice_loss(outputs, ops.stop_gradient(soft_values), mask, choice_coef)

        entropy = -ops.sum(shares * ops.reshape(log_density, shares.shape), axis=1)
        choice_entropy = policy.choices.entropy(outputs[:, : actions.size], mask)
        if self.entropy_coef == "auto":
            excess = ops.stop_gradient(entropy - self.entropy_goal)
            choice_excess = ops.stop_gradient(choice_entropy - self._choice_goal(mask))
            steering = policy.amounts.log_entropy_coef * excess
            steering += policy.log_choice_coef * choice_excess
            loss += steering - ops.stop_gradient(steering)
        return {
            "loss": loss,
            "entropy": entropy,
            "entropy_coef": amount_coef * step.return_scale,
            "choice_entropy": choice_entropy,
        }

    def _choice_loss(
        self, outputs: Tensor, soft_values: Tensor, mask: Tensor | None, coef: Tensor
    ) -> Tensor:
        """The cross-entropy to the best softmax, whose gradient stays when a choice is unlikely."""
        choices = self.policy.choices
        coef = ops.maximum(ops.cast(coef, soft_values.dtype), 1e-6)
        wanted = choices.split(losses.mask_illegal(soft_values / coef, mask))
        logits = choices.split(self.policy.logits(outputs, mask))
        return coef * sum(
            losses.categorical_loss(own, ops.softmax(best))
            for own, best in zip(logits, wanted, strict=True)
        )

    def _draw_choices(self, outputs: Tensor, mask: Tensor | None, step: Step) -> Tensor:
        logits = ops.stop_gradient(self.policy.logits(outputs, mask))
        uniform = ops.maximum(step.uniform(logits.shape), 1e-20)
        return self.policy.choices.best(logits - ops.cast(ops.log(-ops.log(uniform)), logits.dtype))

    def _with_each_choice(self, chosen: Tensor) -> Tensor:
        """Turns `(B, entries)` into `(B * A, entries)`, with one entry replaced in each row."""
        actions = self.policy.actions
        entries = len(actions.choices)
        entry_of_column = np.repeat(np.arange(entries), actions.choices)
        choice_of_column = np.arange(actions.size) - actions.starts[entry_of_column]
        is_replaced = entry_of_column[:, None] == np.arange(entries)
        tried = tf.where(is_replaced, np.int32(choice_of_column[:, None]), chosen[:, None])
        return tf.reshape(tried, (-1, entries))

    def _choice_goal(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return _SHARE_OF_MOST_ENTROPY * float(np.log(self.policy.actions.choices).sum())
        even = ops.zeros(mask.shape, self.policy.variable_dtype)
        return _SHARE_OF_MOST_ENTROPY * self.policy.choices.entropy(even, mask)

    def _coefs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the weights of the amounts' entropy and of the choices', in a loss's units."""
        if self.entropy_coef != "auto":
            return self.entropy_coef / step.return_scale, self.entropy_coef / step.return_scale
        logs = self.policy.amounts.log_entropy_coef, self.policy.log_choice_coef
        return ops.stop_gradient(ops.exp(logs[0])), ops.stop_gradient(ops.exp(logs[1]))
