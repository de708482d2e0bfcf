"""DQN that explores by sampling from its own uncertainty."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents._dqn import DQN
from keras_noisy.agents._td_loss import logging_q_value
from keras_noisy.envs import Spaces
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.layers import PRIOR_WAVES, PosteriorHead, noisy_layers
from keras_noisy.learning import DecayingAdam, Objective
from keras_noisy.networks import Builder, Target, require_scores
from keras_noisy.replay import Transition

Tensor = Any


@register
class PosteriorDQN(DQN):
    """Trains a `kn.layers.PosteriorHead`, and follows one sample of it for each episode.

    Every index is fitted to its own Bellman target, so the samples come to agree only where there
    is data. It takes the arguments of `DQN`, but for `distribution`, `noisy`, `dueling`,
    `munchausen` and recurrence.

    Args:
        network: Ends in a `PosteriorHead`. `None` makes one for the spaces.
        index_samples: How many indices each transition of an update is fitted for.
        min_return_scale: The prior is `prior_scale` times the scale of the returns, which does
            not fall below this. So it says how large an unseen reward may be. `"auto"` is 0,
            unless the first 1,000 steps bring nothing but small costs, the least of which is
            common. It is then 1, until the first reward has shown its size.

    Examples:
        >>> agent = kn.agents.PosteriorDQN(seed=0)
        >>> _ = agent.fit(kn.envs.DeepSea(5), steps=100, verbose=0)
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        index_samples: int = 16,  # Twice the default dimension of the index.
        min_return_scale: float | str = "auto",
        n_step: int = 1,  # Later actions were chosen by another posterior sample.
        double: bool = False,  # It saves a pass, and some optimism does no harm here.
        learning_starts: int = 200,  # Its exploration is directed only once it learns.
        target_update_interval: int | None = 4,  # Values spread one step for each target update.
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network,
            n_step=n_step,
            double=double,
            learning_starts=learning_starts,
            target_update_interval=target_update_interval,
            **kwargs,
        )
        for name in ("distribution", "noisy", "dueling", "munchausen", "sequence_length"):
            if kwargs.get(name) is not None:
                raise ValueError(f"PosteriorDQN takes no `{name}`. Received: {kwargs[name]!r}")
        self.add_settings(
            index_samples=checks.integer("index_samples", index_samples),
            min_return_scale=checks.number_or_auto("min_return_scale", min_return_scale),
        )

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = self.read_actions(spaces)
        network = self.resolve_setting(
            "network", lambda: self._posterior_network(actions.size, builder)
        )
        target = Target(tau=self.tau, every=self.target_update_interval)
        outputs = self.add_network(
            "network", network, target=target, index_samples=self.index_samples
        )
        if sum(isinstance(x, PosteriorHead) for x in noisy_layers(network).values()) != 1:
            raise ValueError(
                "PosteriorDQN needs a network that ends in one `kn.layers.PosteriorHead`, called "
                "as head(features, observation)."
            )
        require_scores(network, outputs, [actions.size], "Q-values", actions.space)

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        # All passes share the indices, and give (B, A, index_samples).
        indices = online.noise()  # type: ignore[attr-defined]
        taken = self.decisions.value_of(online(batch.observation, noise=indices), batch.action)
        following = target(batch.next_observation, noise=indices)
        judge = online(batch.next_observation, noise=indices) if self.double else following
        mask = self.decisions.mask_rows(batch.next_action_mask, like=judge)
        mask = None if mask is None else mask[:, :, None]
        judge = losses.mask_illegal(self.decisions.rows(judge), mask)
        best = ops.cast(judge == ops.max(judge, axis=1, keepdims=True), judge.dtype)
        following = ops.sum(best * self.decisions.rows(following), axis=1) / ops.sum(best, axis=1)
        following = ops.stop_gradient(self.decisions.mean(following))
        error = batch.reward[:, None] + batch.discount[:, None] * following - taken
        loss = losses.huber(error, self.scaled_huber_delta())
        return ops.mean(loss, 1), ops.mean(ops.abs(error), 1)

    def objectives(self) -> list[Objective]:
        objectives = super().objectives()
        if type(self).objectives is not PosteriorDQN.objectives:
            return objectives
        return logging_q_value(objectives, self._mean_over_indices)

    def _posterior_network(self, actions: int, builder: Builder) -> keras.Model:
        # The prior's length scale is about 0.3, so make that one standard deviation.
        inputs, seen = builder.observe(spread=0.3)
        builder.require_room_for(PRIOR_WAVES, inputs=seen.shape[-1])
        x = builder.hidden_layers(seen, hidden_units=self.hidden_units or (64, 64), noisy=False)
        head = PosteriorHead(actions, seed=builder.seed(), name="head")
        builder.require_room_for(actions * (1 + head.index_dim), inputs=x.shape[-1] + PRIOR_WAVES)
        return keras.Model(inputs, builder.to_returns(head(x, seen)), name="posterior_network")

    def default_exploration(self) -> list[Strategy]:
        return [LayerNoise("episode")]

    def default_optimizer(self) -> keras.Optimizer:
        # One-step targets need a lower final rate than DQN's to converge.
        return DecayingAdam(1e-3, decay_updates=25_000, floor=0.15)

    def _mean_over_indices(self, batch: Transition, outputs: Tensor) -> Tensor | None:
        """Returns the value of each action taken, unless a subclass's outputs have another form."""
        if not ops.is_tensor(outputs) or len(outputs.shape) != 3:
            return None
        return ops.mean(self.decisions.value_of(outputs, batch.action), 1)
