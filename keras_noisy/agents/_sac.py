"""Soft actor-critic."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.acting import MixedPolicy, MixedSampling, SquashedGaussian, SquashedSampling
from keras_noisy.actions import Actions, MixedActions, read_as_squashed
from keras_noisy.agents._mixed_sac import MixedLosses, critic_action
from keras_noisy.agents._with_critics import WithCritics
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.learning import DecayingAdam, Step
from keras_noisy.networks import Builder, EncoderChoice, Target
from keras_noisy.replay import Replay, Transition

Tensor = Any

# The first `entropy_coef`, over the return scale. A step's reward is about 0.1 in those units.
_FIRST_COEF = 0.3


@register
class SAC(WithCritics):
    """A stochastic actor that is paid for its entropy too (Haarnoja et al., 2018).

    Each critic is fitted to `R + discount * (min Q_target(s', a') - entropy_coef * log pi(a'))`,
    and the actor minimises `entropy_coef * log pi(a) - min Q(s, a)`. It explores by sampling its
    policy with noise that lasts, like `PinkNoise`. `TD3` describes the other arguments.

    Args:
        network: The actor. It gives a Gaussian's means and log-deviations, side by side as
            `(B, 2 * d)` or as a list of two `(B, d)`; or means alone, whose deviations are then
            learned apart. SAC applies the `tanh` itself, and so refuses a network that another
            kind of agent has acted with. The manual gives its form for mixed actions.
        entropy_coef: What a nat of entropy is worth, in the rewards' units. `"auto"` learns it.
            With an `n_step` above 1, a target counts the entropy of its last step only.
        target_entropy: What `"auto"` steers the entropy to, with each range taken as [-1, 1].
            `"auto"` is -0.5 for each entry of the action. The policy can reach from -5.58 to 0.68
            for each entry, and a target outside that is refused.
        exploration: What is added to the sampling, such as `Novelty` for rare rewards. `None` is
            `LayerNoise`, for noisy layers.

    Examples:
        >>> agent = kn.agents.SAC(seed=0)
        >>> agent.build_for("Pendulum-v1")
        >>> agent.act(np.zeros(3)).shape
        (1,)
    """

    actor_names = ("network", "gaussian")
    _mixed_actions: MixedActions | None = None

    def __init__(
        self,
        network: keras.Model | None = None,
        critic: keras.Model | None = None,
        *,
        entropy_coef: float | str = "auto",
        target_entropy: float | str = "auto",
        policy_delay: int = 2,
        num_critics: int = 2,
        gamma: float = 0.99,
        n_step: int = 1,  # Longer returns would include the actions of older policies.
        batch_size: int = 128,  # Half the usual 256, and so about half the time.
        learning_starts: int = 2000,
        updates_per_step: float = 1.0,
        target_update_interval: int | None = 1,
        tau: float = 0.02,  # Normalised critics stay stable with a fast target, and learn sooner.
        replay: Replay | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        encoder: EncoderChoice = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network=network,
            critic=critic,
            policy_delay=policy_delay,
            num_critics=num_critics,
            gamma=gamma,
            n_step=n_step,
            batch_size=batch_size,
            learning_starts=learning_starts,
            updates_per_step=updates_per_step,
            target_update_interval=target_update_interval,
            tau=tau,
            replay=replay,
            exploration=exploration,
            encoder=encoder,
            hidden_units=hidden_units,
            noisy=noisy,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            seed=seed,
            **kwargs,
        )
        self.add_settings(
            entropy_coef=checks.number_or_auto("entropy_coef", entropy_coef),
            target_entropy=checks.number_or_auto("target_entropy", target_entropy, -math.inf),
        )

    def read_actions(self, actions: Actions) -> tuple[int, ...]:
        self._mixed_actions = actions if isinstance(actions, MixedActions) else None
        if self._mixed_actions is None:
            return super().read_actions(actions)
        self.box_actions = self._mixed_actions.box_part
        return (actions.size + self.box_actions.size,)

    def critic_action(self, action: Tensor) -> Tensor:
        mixed = self._mixed_actions
        if mixed is None:
            return action
        return critic_action(
            self.get_network("gaussian"), mixed.chosen(action), mixed.amounts(action)
        )

    def decide(self, outputs: Any, mask: Tensor | None) -> dict[str, Tensor]:
        if self._mixed_actions is not None:
            return self.get_network("gaussian").decide(outputs, mask)
        return self.get_network("gaussian").decide(outputs)

    def make_sampler(self) -> Strategy:
        if self._mixed_actions is not None:
            return MixedSampling(self._mixed_actions)
        return SquashedSampling(self.box_actions)

    def default_exploration(self) -> list[Strategy]:
        return [LayerNoise(32, per_env=True)]

    def default_optimizer(self) -> keras.Optimizer:
        return DecayingAdam(1e-3, decay_updates=100_000, floor=0.2)

    def add_actor(self, builder: Builder, target: Target) -> None:
        if not builder.is_for_saved_agent:
            self._require_reachable_entropy()
        if self._mixed_actions is not None:
            self._add_mixed_actor(self._mixed_actions, builder)
            return
        size = self.box_actions.size
        network = self.resolve_setting("network", lambda: self.default_actor(builder, 2 * size))
        outputs = self.add_network("network", network)
        gaussian = SquashedGaussian(self.box_actions, outputs, _FIRST_COEF, network.variable_dtype)
        if gaussian.log_stddev is not None:  # Means alone have the shape of other agents' actions.
            read_as_squashed(network, is_saved=builder.is_for_saved_agent)
        self.add_network("gaussian", gaussian, inputs=None)

    def _add_mixed_actor(self, actions: MixedActions, builder: Builder) -> None:
        width = MixedPolicy.width(actions)
        network = self.resolve_setting("network", lambda: self.default_actor(builder, width))
        outputs = self.add_network("network", network)
        policy = MixedPolicy(actions, outputs, _FIRST_COEF, network.variable_dtype)
        self.add_network("gaussian", policy, inputs=None)

    def _mixed_losses(self) -> MixedLosses:
        return MixedLosses(
            policy=self.get_network("gaussian"),
            lowest_value=self.lowest_value,
            entropy_coef=self.entropy_coef,
            entropy_goal=self._entropy_goal(),
        )

    def _require_reachable_entropy(self) -> None:
        """Refuses a target that would drive the coefficient up or down without end."""
        least = SquashedGaussian.LEAST_ENTROPY * self.box_actions.size
        most = SquashedGaussian.MOST_ENTROPY * self.box_actions.size
        if self.entropy_coef == "auto" and not least < self._entropy_goal() < most:
            raise ValueError(
                f"For {self.box_actions.space}, the policy's entropy lies between {least:.2f} and "
                f"{most:.2f}, with each range taken as [-1, 1]. Pass a `target_entropy` between "
                f'those, or "auto". Received: target_entropy={self.target_entropy}'
            )

    def _sample(self, observation: Any, step: Step) -> tuple[Tensor, Tensor]:
        """Returns a differentiable draw of the policy, and its log-density."""
        outputs = step.online("network", observation)
        rows = keras.tree.flatten(outputs)[0].shape[0]
        normal = step.normal((rows, self.box_actions.size))
        return self.get_network("gaussian").sample(outputs, normal)

    def _coef(self, step: Step) -> Tensor:
        """Returns the entropy's weight in the units of a loss."""
        if self.entropy_coef != "auto":
            return self.entropy_coef / step.return_scale
        return ops.stop_gradient(ops.exp(self.get_network("gaussian").log_entropy_coef))

    def _entropy_goal(self) -> float:
        if self.target_entropy != "auto":
            return self.target_entropy
        # With the paper's -1 for each entry, a hopper keeps to an early gait that ends in a fall.
        return -self.box_actions.size / 2

    def next_value(self, batch: Transition, step: Step) -> Tensor:
        if self._mixed_actions is not None:
            return self._mixed_losses().next_value(batch, step)
        action, log_density = self._sample(batch.next_observation, step)
        value = self.lowest_value(step.target, batch.next_observation, self.clip_action(action))
        # Measured from the target entropy. A negative bonus would reward ending an episode.
        goal = self._entropy_goal() if self.entropy_coef == "auto" else 0.0
        return value - self._coef(step) * (log_density + goal)

    def actor_loss(self, batch: Transition, step: Step) -> dict[str, Tensor]:
        if self._mixed_actions is not None:
            return self._mixed_losses().actor_loss(batch, step)
        wanted, log_density = self._sample(batch.observation, step)
        action = self.clip_action(wanted)
        coef = self._coef(step)
        loss = coef * log_density - self.lowest_value(step.online, batch.observation, action)
        loss += ops.sum(ops.square(wanted - action), -1)  # For a range that is bounded on one side.
        if self.entropy_coef == "auto":
            log_coef = self.get_network("gaussian").log_entropy_coef
            steering = log_coef * ops.stop_gradient(-log_density - self._entropy_goal())
            # This adds the coefficient's gradient, and leaves the logged loss unchanged.
            loss += steering - ops.stop_gradient(steering)
        return {"loss": loss, "entropy": -log_density, "entropy_coef": coef * step.return_scale}
