"""Proximal policy optimization."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents._policy_gradient import PolicyGradient
from keras_noisy.exploration import LayerNoise, Novelty, Strategy
from keras_noisy.learning import DecayingAdam, Step
from keras_noisy.networks import EncoderChoice

# Far outside any clip range, yet neither the ratio nor its squared gradient overflows.
_LARGEST_LOG_RATIO = 20.0
# A few long episodes, and an update in every epoch of logs.
_ROLLOUT_STEPS = 2000
# The clip lets a rollout move the policy only so far, so a short run needs many of them.
_FIRST_ROLLOUT_STEPS = 500
# A rollout doubles once the agent has taken this many times its new length in steps. Every length
# then ends on a multiple of the longest, as an epoch does.
_STEPS_PER_LENGTH = 4


@register
class PPO(PolicyGradient):
    """Several passes over each rollout, with a clipped objective (Schulman et al., 2017).

    The policy's loss is `-min(ratio * advantage, clip(ratio, 1 ± clip_range) * advantage)`, where
    `ratio` is an action's probability now over its probability when it was taken. All passes run
    in one compiled call, in `train_on_batch` too. The other arguments are those of `ActorCritic`.

    Args:
        clip_range: How far the ratio can move from 1 and still be rewarded.
        update_epochs: The passes over a rollout.
        batch_size: The steps of a minibatch. A rollout is split evenly, with none left over.
        target_kl: A rollout's updates end with the first whose estimate of the KL divergence
            from the rollout's policy passes this. `None` always makes them all.
        rollout_steps: The steps between updates, counted over all environments. `None` is 2,000,
            after shorter rollouts in an agent's first 8,000 steps.
        first_rollout_steps: The length of the first rollouts. It doubles up to `rollout_steps`,
            each time when the agent has taken four times the new length in steps. `None` is 500
            if `rollout_steps` is `None` too and the baseline is a network, and else no shorter.
        exploration: As in `ActorCritic`. It may also have a `Novelty`, for rare rewards.
        sequence_length: Makes the policy recurrent. A minibatch is then made of sequences of this
            many steps, which is as far as a gradient reaches back. The networks follow the rules
            of a recurrent `DQN`, though `value_network` may also be one with no memory.

    Examples:
        >>> agent = kn.agents.PPO(rollout_steps=200, batch_size=100, update_epochs=1, seed=0)
        >>> history = agent.fit("CartPole-v1", steps=400, num_envs=4, verbose=0)
        >>> agent.updates
        4
    """

    # With wider noise a walker keeps falling, and learns to stand still or to run on its back.
    first_log_stddev = -1.0
    # Its clipping limits how far a guided step can move the policy.
    _strategy_classes = (LayerNoise, Novelty)

    def __init__(
        self,
        network: keras.Model | None = None,
        value_network: keras.Model | None = None,
        *,
        clip_range: float = 0.2,  # The paper's.
        update_epochs: int = 10,  # The paper's, for tasks with few inputs.
        batch_size: int = 128,  # The updates then cost about as much as collecting does.
        target_kl: float | None = 0.05,  # Seldom reached: it stops only a runaway update.
        gamma: float = 0.99,  # A horizon of 100 steps, as the other agents have.
        gae_lambda: float = 0.95,  # The paper's.
        rollout_steps: int | None = None,
        first_rollout_steps: int | None = None,
        sequence_length: int | None = None,
        baseline: str = "network",
        normalize_advantages: bool = True,  # So the entropy bonus suits any scale of rewards.
        entropy_coef: float | None = None,
        value_coef: float = 0.5,  # The usual weight. It matters only where layers are shared.
        exploration: Strategy | Sequence[Strategy] | None = None,
        encoder: EncoderChoice = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        mask_key: str | None = "auto",
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        checks.integer("batch_size", batch_size)
        checks.integer("update_epochs", update_epochs)
        if rollout_steps is None:
            rollout_steps = _ROLLOUT_STEPS
            # A linear baseline needs several episodes, or it overfits.
            if first_rollout_steps is None and baseline != "linear":
                first_rollout_steps = _FIRST_ROLLOUT_STEPS
        super().__init__(
            network=network,
            value_network=value_network,
            update_epochs=update_epochs,
            batch_size=batch_size,
            gamma=gamma,
            gae_lambda=gae_lambda,
            rollout_steps=rollout_steps,
            sequence_length=sequence_length,
            baseline=baseline,
            normalize_advantages=normalize_advantages,
            entropy_coef=entropy_coef,
            value_coef=value_coef,
            exploration=exploration,
            encoder=encoder,
            hidden_units=hidden_units,
            noisy=noisy,
            mask_key=mask_key,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            seed=seed,
            **kwargs,
        )
        self.add_settings(
            first_rollout_steps=checks.optional_integer("first_rollout_steps", first_rollout_steps),
            clip_range=checks.positive("clip_range", clip_range),
            target_kl=checks.optional_positive("target_kl", target_kl),
        )

    def rollout_length(self, env_steps: int) -> int:
        length = self.first_rollout_steps or self.rollout_steps
        while 2 * length * _STEPS_PER_LENGTH <= env_steps:
            length *= 2
        return min(length, self.rollout_steps)

    def policy_loss(self, log_probability: tf.Tensor, batch: Any) -> dict[str, tf.Tensor]:
        log_ratio = tf.minimum(log_probability - batch.old, _LARGEST_LOG_RATIO)
        ratio = tf.exp(log_ratio)
        return {
            "policy_loss": losses.clipped_policy_loss(ratio, batch.advantage, self.clip_range),
            "kl": ratio - 1 - log_ratio,  # Unbiased, and never negative.
            "clip_fraction": tf.cast(tf.abs(ratio - 1) > self.clip_range, ratio.dtype),
        }

    def minibatch_loss(self, batch: Any, step: Step) -> dict[str, tf.Tensor]:
        results = super().minibatch_loss(batch, step)
        if self.target_kl:
            results["stop"] = results["kl"] > self.target_kl
        return results

    def default_optimizer(self) -> keras.Optimizer:
        # The decay takes a million steps. A fall in a long episode can make one gradient huge.
        return DecayingAdam(
            4e-4, decay_updates=80_000, floor=0.1, global_clipnorm=0.5, epsilon=1e-5
        )
