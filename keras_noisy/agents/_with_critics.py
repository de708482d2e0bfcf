"""What SAC and TD3 share: an actor for a `Box`, and critics of its actions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy.actions import Actions, BoxActions
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.envs import Spaces
from keras_noisy.layers import copy_model, is_graph_model
from keras_noisy.learning import Objective, Step
from keras_noisy.networks import Builder, Target, require_one_value
from keras_noisy.replay import Transition

Tensor = Any

# On a CPU, twice the width takes three times as long.
_WIDTHS = (128, 128)
_WIDTHS_FOR_SCREENS = (256,)


class WithCritics(OffPolicyAgent):
    """`TD3` describes the arguments. A subclass gives the actor, its loss, and the next value.

    Attributes:
        box_actions: The environment's actions, once the agent is built.
    """

    # The networks that the actor's loss trains.
    actor_names: Sequence[str] = ("network",)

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
        self._has_default_networks = network is None and critic is None
        self.add_settings(
            critic=critic,
            num_critics=checks.integer("num_critics", num_critics),
            policy_delay=checks.integer("policy_delay", policy_delay),
        )

    @property
    def critic_names(self) -> list[str]:
        return [f"critic_{number}" for number in range(1, self.num_critics + 1)]

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        action_shape = self.read_actions(spaces.actions)
        target = Target(self.tau, self.target_update_interval)
        self.add_actor(builder, target)
        critic = self.resolve_setting("critic", lambda: self._default_critic(builder, action_shape))
        _require_action_last(critic)
        for number, name in enumerate(self.critic_names):
            model = critic
            if number:
                model = _with_fresh_weights(
                    critic, builder.seed(), kept=self._encoder_layers(critic)
                )
            values = self.add_network(
                name, model, target=target, inputs=[action_shape], estimates_returns=True
            )
            require_one_value(critic, values, "critic")

    def read_actions(self, actions: Actions) -> tuple[int, ...]:
        """Sets `box_actions`, and returns the shape of what `critic_action` gives for one row."""
        self.box_actions = actions.require_kind(BoxActions, algorithm=type(self).__name__)
        return self.box_actions.shape

    def critic_action(self, action: Tensor) -> Tensor:
        """Returns a batch of stored actions as the critics read them."""
        return action

    def default_actor(self, builder: Builder, outputs: int) -> keras.Model:
        inputs, x = builder.observe(shared=True)
        x = builder.hidden_layers(x, hidden_units=self._widths(builder))
        return keras.Model(inputs, builder.dense(outputs, gain=0.01)(x), name="actor")

    def _default_critic(self, builder: Builder, action_shape: tuple[int, ...]) -> keras.Model:
        inputs, x = builder.observe(shared=True)
        action = keras.Input(action_shape, name="action")
        x = keras.layers.Concatenate(name="with_action")([x, action])
        # The head draws its seed before the hidden layers do.
        head = builder.dense(1, gain=0.1)
        # LayerNormalization bounds the values of untried actions.
        x = builder.hidden_layers(x, hidden_units=self._widths(builder))
        return keras.Model([inputs, action], builder.to_returns(head(x)), name="critic")

    def _widths(self, builder: Builder) -> Sequence[int]:
        return self.hidden_units or (_WIDTHS_FOR_SCREENS if builder.has_screen else _WIDTHS)

    def _encoder_layers(self, critic: keras.Model) -> list[keras.layers.Layer]:
        """Returns the layers that the default actor shares with the default critics."""
        if not self._has_default_networks:
            return []
        return [layer for layer in self.network.layers if layer in critic.layers]

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self._critic_loss, trains=self.critic_names),
            Objective(
                "actor", self.actor_loss, trains=self._actor_parts(), every=self.policy_delay
            ),
        ]

    def _actor_parts(self) -> Sequence[str | keras.layers.Layer]:
        """Only the critics train a shared encoder: the actor would bend it to flatter itself."""
        shared = self._encoder_layers(self.get_network("critic_1"))
        if not shared:
            return self.actor_names
        own = [layer for layer in self.network.layers if layer not in shared]
        return [*own, *(name for name in self.actor_names if name != "network")]

    def _critic_loss(self, batch: Transition, step: Step) -> dict[str, Tensor]:
        goal = losses.td_target(batch.reward, batch.discount, self.next_value(batch, step))
        values = self._values(step.online, batch.observation, self.critic_action(batch.action))
        errors = [goal - value for value in values]
        return {
            "loss": sum(map(ops.square, errors)) / len(errors),
            "priority": sum(map(ops.abs, errors)) / len(errors),
            "q_value": step.to_returns(values[0]),
        }

    def _values(self, run: Callable[..., Tensor], observation: Any, action: Tensor) -> list[Tensor]:
        """Returns each critic's values `(B,)`. `run` is `step.online` or `step.target`."""
        return [ops.reshape(run(name, observation, action), (-1,)) for name in self.critic_names]

    def lowest_value(self, run: Callable[..., Tensor], observation: Any, action: Tensor) -> Tensor:
        """Returns the lowest of the critics' values. `run` is `step.online` or `step.target`."""
        return functools.reduce(ops.minimum, self._values(run, observation, action))

    def clip_action(self, action: Tensor) -> Tensor:
        low = np.nan_to_num(self.box_actions.low)
        high = np.nan_to_num(self.box_actions.high)
        return ops.minimum(ops.maximum(action, low), high)

    def add_actor(self, builder: Builder, target: Target) -> None:
        """Adds the networks in `actor_names`. `target` is the schedule of the critics' targets."""
        raise NotImplementedError

    def next_value(self, batch: Transition, step: Step) -> Tensor:
        """Returns the value of each next observation, `(B,)`, for the critics' target."""
        raise NotImplementedError

    def actor_loss(self, batch: Transition, step: Step) -> Any:
        """Returns the loss of the actor's objective."""
        raise NotImplementedError


def _require_action_last(critic: keras.Model) -> None:
    """Catches swapped inputs by their names, since equal sizes would let them pass."""
    names = [x.name for x in critic.inputs] if is_graph_model(critic) else []
    if names[:1] == ["action"] and names[-1].startswith(("obs", "state")):
        raise ValueError(f"A critic takes [observation, action], in that order. Received: {names}")


def _with_fresh_weights(
    model: keras.Model, seed: int | None, kept: Sequence[keras.layers.Layer]
) -> keras.Model:
    """Redraws each trainable weight of a copy, with its mean and its deviation.

    A layer's own initializer would give the same weights again, if it has a seed. The copy shares
    the layers in `kept` with `model`.
    """
    copy = copy_model(model, {id(layer): layer for layer in kept})
    shared = set(map(id, model.weights))
    rng = np.random.default_rng(seed)
    for weight in copy.trainable_weights:
        if id(weight) in shared:
            continue
        values = weight.numpy().astype(np.float64)
        weight.assign(rng.normal(values.mean(), values.std(), values.shape))
    return copy
