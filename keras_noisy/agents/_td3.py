"""Twin delayed deep deterministic policy gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents._with_critics import WithCritics
from keras_noisy.exploration import LayerNoise, PinkNoise, Strategy
from keras_noisy.learning import DecayingAdam, Objective, Step
from keras_noisy.networks import Builder, EncoderChoice, Target, require_policy
from keras_noisy.replay import Replay, Transition

Tensor = Any

# The paper clips its noise of 0.2 at 0.5.
_MOST_DEVIATIONS = 2.5
# TD3+BC's weight of the value, over its mean magnitude (Fujimoto and Gu, 2021).
_VALUE_WEIGHT = 2.5
# Past this mean squared distance between the actor and the log, the log's actions count as varied.
_NARROW = 0.05
# The actor clones the log first: untrained critics would lead it far from the logged actions.
_CLONING_UPDATES = 3000


@register
class TD3(WithCritics):
    """A deterministic actor that climbs the lower of two critics (Fujimoto et al., 2018).

    Each critic is fitted to `R + discount * min Q_target(s', actor_target(s') + noise)`.
    `TD3(num_critics=1, policy_delay=1, target_noise=0)` is DDPG. It is an `OffPolicyAgent`, and
    `DQN` describes the arguments that are not listed here.

    Args:
        network: The actor. It maps observations to actions `(B, d)`, where [-1, 1] spans each
            range. They are clipped, so it need not end in a `tanh`.
        critic: Maps `[observation, action]` to values `(B, 1)`. It is the first critic, and each
            further one is a copy with fresh weights. `None` makes one.
        policy_delay: The actor learns in one update of this many.
        target_noise: The deviation of the noise on the target's action.
        num_critics: How many critics the target takes the lowest of.
        exploration: `None` is `PinkNoise`, with `LayerNoise` if the actor has noisy layers.
        encoder: As in `Agent`. The actor and the critics share it, and the critics train it.
        hidden_units: The widths of the default actor's and critics' hidden layers.
        noisy: Whether those are noisy. With `None`, only if `exploration` has `LayerNoise`.

    Attributes:
        critic_names: The critics' names in `get_network` and in the sigma logs.

    Examples:
        >>> agent = kn.agents.TD3(exploration=kn.exploration.ParameterNoise(), seed=0)
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        critic: keras.Model | None = None,
        *,
        policy_delay: int = 2,
        target_noise: float = 0.2,
        num_critics: int = 2,
        gamma: float = 0.99,
        n_step: int = 1,  # Longer returns would include a log's poor actions.
        batch_size: int = 128,  # Half the usual 256, and so about half the time.
        learning_starts: int = 2000,
        updates_per_step: float = 1.0,
        target_update_interval: int | None = 1,
        tau: float = 0.01,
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
        self.add_settings(target_noise=checks.number("target_noise", target_noise))

    def decide(self, outputs: Tensor, mask: None) -> dict[str, Tensor]:
        return {"action": self.clip_action(outputs)}

    def default_exploration(self) -> list[Strategy]:
        # During warm-up, the noise covers the whole range.
        start = self.learning_starts
        spread = [(start, 1.0), (start + 1, 0.3), (start + 50_000, 0.1)]
        return [LayerNoise(32, per_env=True), PinkNoise(spread, share="auto")]

    def default_optimizer(self) -> keras.Optimizer:
        # The actor and the critics chase each other, so a long momentum overshoots.
        return DecayingAdam(1e-3, decay_updates=100_000, floor=0.2, beta_1=0.5)

    def offline_objectives(self, conservatism: float | str) -> list[Objective]:
        critic, actor = self.objectives()
        loss = functools.partial(self._offline_actor_loss, conservatism)
        return [critic, dataclasses.replace(actor, loss=loss)]

    def add_actor(self, builder: Builder, target: Target) -> None:
        size = self.box_actions.size
        network = self.resolve_setting("network", lambda: self.default_actor(builder, size))
        outputs = self.add_network("network", network, target=target)
        require_policy(network, outputs, self.box_actions)

    def next_value(self, batch: Transition, step: Step) -> Tensor:
        action = self.clip_action(step.target("network", batch.next_observation))
        if self.target_noise:
            noise = ops.clip(step.normal(action.shape), -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
            action = self.clip_action(action + self.target_noise * ops.cast(noise, action.dtype))
        return self.lowest_value(step.target, batch.next_observation, action)

    def actor_loss(self, batch: Transition, step: Step) -> Tensor:
        _, value, excess = self._try_actor(batch, step)
        return excess - value

    def _offline_actor_loss(
        self, conservatism: float | str, batch: Transition, step: Step
    ) -> dict[str, Tensor]:
        wanted, value, excess = self._try_actor(batch, step)
        distance = ops.mean(ops.square(wanted - ops.cast(batch.action, wanted.dtype)), -1)
        weight: Tensor = conservatism
        if conservatism == "auto":
            # Near the paper's 1 for a log of one policy. Near 0 for a varied log, which covers
            # many actions, and whose mean action is a poor one to copy.
            weight = ops.square(_NARROW / (_NARROW + ops.stop_gradient(ops.mean(distance))))
            done = ops.cast(self.optimizer.iterations, weight.dtype) / _CLONING_UPDATES
            weight = ops.maximum(weight, 1 - done)
        size = ops.maximum(ops.stop_gradient(ops.mean(ops.abs(value))), 1e-30)
        return {
            "loss": excess + weight * distance - _VALUE_WEIGHT * value / size,
            "conservative_penalty": distance,
            "policy_q_value": step.to_returns(value),
        }

    def _try_actor(self, batch: Transition, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the actor's outputs, their value, and a loss for what lies out of range."""
        wanted = step.online("network", batch.observation)
        action = self.clip_action(wanted)
        value = ops.reshape(step.online("critic_1", batch.observation, action), (-1,))
        # A `tanh` would saturate, and keep an action at a bound that it was driven to early on.
        return wanted, value, ops.sum(ops.square(wanted - action), -1)
