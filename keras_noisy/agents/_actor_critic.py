"""Advantage actor-critic."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents._policy_gradient import PolicyGradient
from keras_noisy.exploration import Strategy
from keras_noisy.learning import DecayingAdam
from keras_noisy.networks import EncoderChoice

# Short rollouts give many updates.
_ROLLOUT_STEPS = 128
# A linear baseline needs several episodes, or it overfits.
_LINEAR_ROLLOUT_STEPS = 1024


@register
class ActorCritic(PolicyGradient):
    """A policy gradient with a baseline: one update for each rollout (Mnih et al., 2016).

    The loss is `-log pi(a|s) * advantage + value_coef * (V - target)**2 - entropy_coef * entropy`.
    For a `Box`, it adds the squared distance of the means from the range of the actions.
    With `workers`, each worker computes gradients of its own rollouts, as in A3C.

    Args:
        network: Maps observations to logits `(B, A)`. For a `MultiDiscrete` they are those of
            each entry, side by side, and a `MultiBinary` has one for each entry's 1. For a `Box`
            it gives a Gaussian's means `(B, d)`, where [-1, 1] spans each range. `None`
            makes one for the spaces.
        value_network: Maps observations to values `(B, 1)`. `None` makes one.
        gamma: The discount of one step.
        gae_lambda: From 0, the one-step TD error, to 1, the return minus the baseline.
        rollout_steps: The steps between updates, counted over all environments. `None` is 128,
            or 1,024 with a linear baseline.
        sequence_length: As in `PPO`.
        baseline: `"network"`, or `"linear"` for a least-squares fit of each rollout's returns.
        normalize_advantages: Whether to standardise each rollout's advantages.
        entropy_coef: The weight of the entropy bonus. `None` is 0.01, or 0 with a Gaussian or
            with `LayerNoise`.
        value_coef: The weight of the value loss.
        average_updates: As in `DQN`, for the policy's network.
        exploration: The policy is always sampled. This may add a `LayerNoise`. `None` does if
            the network has noisy layers, with one sample for each environment and rollout.
        encoder: As in `Agent`. The policy and the value network share it.
        hidden_units: The widths of the default networks' hidden layers.
        noisy: Whether the default policy network is noisy. With `None`, only if `exploration` has
            `LayerNoise`.
        mask_key: As in `Agent`.
        normalize_observations, normalize_rewards: As in `Agent`.
        seed: As in `Agent`.

    Attributes:
        value_network: The baseline's network, if any. A default one exists once it is built.
        log_stddev: The learned log-deviation of continuous actions, in units of [-1, 1].

    Examples:
        >>> agent = kn.agents.ActorCritic(rollout_steps=50, seed=0)
        >>> history = agent.fit("CartPole-v1", steps=200, verbose=0)
        >>> agent.updates
        4
    """

    pushes_gradients = True
    # Nothing limits its policy updates, so ReLU units can collapse onto one action early on.
    policy_activation = "tanh"
    # Nor does anything stop a mean from running far past a bound. All its samples are then clipped
    # to one action, and no gradient brings it back.
    overshoot_coef = 1.0

    def __init__(
        self,
        network: keras.Model | None = None,
        value_network: keras.Model | None = None,
        *,
        gamma: float = 0.99,  # A horizon of 100 steps, as the other agents have.
        gae_lambda: float = 0.95,  # Twenty steps of rewards before the baseline takes over.
        rollout_steps: int | None = None,
        sequence_length: int | None = None,
        baseline: str = "network",
        normalize_advantages: bool = False,  # On a short rollout it amplifies noise.
        entropy_coef: float | None = None,
        value_coef: float = 0.5,  # The usual weight. It matters only where layers are shared.
        average_updates: int | None = 100,  # Each update has one rollout, so the policy jitters.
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
        if rollout_steps is None:
            rollout_steps = _LINEAR_ROLLOUT_STEPS if baseline == "linear" else _ROLLOUT_STEPS
        super().__init__(
            network=network,
            value_network=value_network,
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
        average_updates = checks.optional_integer("average_updates", average_updates)
        self.add_settings(average_updates=average_updates)

    def policy_loss(self, log_probability: tf.Tensor, batch: Any) -> dict[str, tf.Tensor]:
        return {"policy_loss": losses.policy_gradient_loss(log_probability, batch.advantage)}

    def default_optimizer(self) -> keras.Optimizer:
        # With momentum, the policy and the baseline chase each other, and the return oscillates.
        return DecayingAdam(2e-3, decay_updates=3000, floor=0.1, beta_1=0.0)
