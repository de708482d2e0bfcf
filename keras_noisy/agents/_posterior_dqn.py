"""DQN that explores by sampling from its own uncertainty."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents import _networks
from keras_noisy.agents._dqn import DQN
from keras_noisy.agents._optimizer import DecayingAdam
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.layers import PosteriorHead, noisy_layers
from keras_noisy.replay import Transition

Tensor = Any


@register
class PosteriorDQN(DQN):
    """Trains a `kn.layers.PosteriorHead`, and follows one sample of it for each episode.

    Every index is fitted to its own Bellman target, so the samples come to agree only where there
    is data. It takes the arguments of `DQN`, but for `distribution`, `noisy`, `dueling` and
    recurrence.

    Args:
        network: Ends in a `PosteriorHead`. `None` makes one for the spaces.
        index_samples: How many indices each transition of an update is fitted for.

    Examples:
        >>> agent = kn.agents.PosteriorDQN(seed=0)
        >>> _ = agent.fit(kn.envs.DeepSea(5), steps=100, verbose=0)
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        index_samples: int = 16,  # Twice the default dimension of the index.
        n_step: int = 1,  # Further steps would follow another sample's actions.
        double: bool = False,  # It saves a pass, and some optimism does no harm here.
        learning_starts: int = 200,  # It explores well only once it learns.
        target_update_interval: int | None = 16,  # News of a novel state must travel fast.
        **kwargs: Any,
    ) -> None:
        for name in ("distribution", "noisy", "dueling", "sequence_length"):
            if kwargs.get(name) is not None:
                raise ValueError(f"PosteriorDQN takes no `{name}`. Received: {kwargs[name]!r}")
        super().__init__(
            network,
            n_step=n_step,
            double=double,
            learning_starts=learning_starts,
            target_update_interval=target_update_interval,
            **kwargs,
        )
        self._declare(index_samples=checks.integer("index_samples", index_samples))
        self._draws_per_pass = self.index_samples

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        # All passes share the indices, and give (B, A, index_samples).
        indices = online._sample()  # type: ignore[attr-defined]
        taken = losses.select(online(batch.observation, _noise=indices), batch.action)
        following = target(batch.next_observation, _noise=indices)
        judge = online(batch.next_observation, _noise=indices) if self.double else following
        mask = None if batch.next_action_mask is None else batch.next_action_mask[:, :, None]
        judge = losses.mask_illegal(judge, mask)
        best = ops.cast(judge == ops.max(judge, axis=1, keepdims=True), judge.dtype)
        following = ops.stop_gradient(ops.sum(best * following, axis=1) / ops.sum(best, axis=1))
        error = batch.reward[:, None] + batch.discount[:, None] * following - taken
        return ops.mean(losses.huber(error, self.huber_delta), 1), ops.mean(ops.abs(error), 1)

    def _check_outputs(self) -> None:
        if sum(isinstance(x, PosteriorHead) for x in noisy_layers(self.network).values()) != 1:
            raise ValueError(
                "PosteriorDQN needs a network that ends in one `kn.layers.PosteriorHead`, called "
                "as head(features, observation)."
            )
        super()._check_outputs()

    def _default_network(self, seeds: _networks.Seeds) -> keras.Model:
        inputs, seen = _networks.observe(self._spaces, seeds, not self.normalize_observations)
        x = _networks.hidden_layers(seen, self.hidden_units or (64, 64), seeds)
        head = PosteriorHead(self._spaces.actions.size, seed=next(seeds), name="head")
        return keras.Model(inputs, head(x, seen), name="posterior_network")

    def _default_exploration(self) -> list[Strategy]:
        return [LayerNoise("episode")]

    def _default_optimizer(self) -> keras.Optimizer:
        # One-step targets need a calmer end than DQN's to settle.
        return DecayingAdam(1e-3, decay_updates=25_000, floor=0.15)
