"""What SAC and TD3 share: an actor for a `Box`, and critics of its actions."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.envs import Spaces
from keras_noisy.layers import copy_model, is_graph_model
from keras_noisy.learning import Objective, Step
from keras_noisy.networks import Builder, Target, require_one_value
from keras_noisy.replay import Transition

Tensor = Any

# On a CPU, twice the width takes three times as long.
_WIDTHS = 128, 128


class WithCritics(OffPolicyAgent):
    """`TD3` describes the arguments. A subclass gives the actor, its loss, and the next value."""

    def __init__(
        self,
        network: keras.Model | None,
        critic: keras.Model | None,
        *,
        num_critics: int,
        policy_delay: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not isinstance(critic, keras.Model | None):
            raise TypeError(f"`critic` must be a Keras model or None. Received: {critic!r}")
        self.add_settings(
            critic=critic,
            num_critics=checks.integer("num_critics", num_critics),
            policy_delay=checks.integer("policy_delay", policy_delay),
        )

    @property
    def critic_names(self) -> list[str]:
        return [f"critic_{number}" for number in range(1, self.num_critics + 1)]

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = self._actions = spaces.actions
        if not actions.continuous:
            raise ValueError(
                f"{type(self).__name__} needs a Box of actions. Use `kn.agents.DQN` for Discrete "
                f"ones, or `PPO` for MultiDiscrete or MultiBinary. Received: {actions.space}"
            )
        widths = self.hidden_units or ((256,) if builder.has_screen else _WIDTHS)

        def actor_network(outputs: int) -> keras.Model:
            inputs, x = builder.observe()
            x = builder.hidden_layers(x, hidden_units=widths)
            return keras.Model(inputs, builder.dense(outputs, gain=0.01)(x), name="actor")

        def critic_network() -> keras.Model:
            (inputs, x), action = builder.observe(), keras.Input((actions.size,), name="action")
            x = keras.layers.Concatenate(name="with_action")([x, action])
            # LayerNormalization bounds the values of untried actions.
            x = builder.dense(1, gain=0.1)(builder.hidden_layers(x, hidden_units=widths))
            return keras.Model([inputs, action], builder.to_returns(x), name="critic")

        target = Target(self.tau, self.target_update_interval)
        self._add_actor(actor_network, target)
        critic = self.resolve_setting("critic", critic_network)
        _require_action_last(critic)
        for number, name in enumerate(self.critic_names):
            model = _with_fresh_weights(critic, builder.seed()) if number else critic
            values = self.add_network(name, model, target=target, inputs=[(actions.size,)])
            require_one_value(critic, values, "critic")

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self._critic_loss, self.critic_names),
            Objective("actor", self._actor_loss, self._actor_names(), self.policy_delay),
        ]

    def _critic_loss(self, batch: Transition, step: Step) -> dict[str, Tensor]:
        goal = losses.td_target(batch.reward, batch.discount, self._next_value(batch, step))
        values = self._values(step.online, batch.observation, batch.action)
        errors = [goal - value for value in values]
        return {
            "loss": sum(map(ops.square, errors)) / len(errors),
            "priority": sum(map(ops.abs, errors)) / len(errors),
            "q_value": values[0] * step.return_scale,
        }

    def _values(self, run: Callable[..., Tensor], observation: Any, action: Tensor) -> list[Tensor]:
        """Returns each critic's values `(B,)`. `run` is `step.online` or `step.target`."""
        return [ops.reshape(run(name, observation, action), (-1,)) for name in self.critic_names]

    def _lowest(self, run: Callable[..., Tensor], observation: Any, action: Tensor) -> Tensor:
        return functools.reduce(ops.minimum, self._values(run, observation, action))

    def _clipped(self, action: Tensor) -> Tensor:
        low, high = (np.nan_to_num(bound) for bound in (self._actions.low, self._actions.high))
        return ops.minimum(ops.maximum(action, low), high)

    def _actor_names(self) -> list[str]:
        return ["network"]

    def _add_actor(self, make_default: Callable[[int], keras.Model], target: Target) -> None:
        raise NotImplementedError

    def _next_value(self, batch: Transition, step: Step) -> Tensor:
        raise NotImplementedError

    def _actor_loss(self, batch: Transition, step: Step) -> Any:
        raise NotImplementedError


def _require_action_last(critic: keras.Model) -> None:
    """Catches swapped inputs by their names, since equal sizes would let them pass."""
    names = [x.name for x in critic.inputs] if is_graph_model(critic) else []
    if names[:1] == ["action"] and names[-1].startswith(("obs", "state")):
        raise ValueError(f"A critic takes [observation, action], in that order. Received: {names}")


def _with_fresh_weights(model: keras.Model, seed: int | None) -> keras.Model:
    """Redraws each trainable weight of a copy, with its mean and its deviation.

    Its own initializer would only repeat itself, if it has a seed.
    """
    copy, rng = copy_model(model), np.random.default_rng(seed)
    for weight in copy.trainable_weights:
        values = weight.numpy().astype(np.float64)
        weight.assign(rng.normal(values.mean(), values.std(), values.shape))
    return copy
