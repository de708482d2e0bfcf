"""Deep Q-learning."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.actions import DiscreteActions
from keras_noisy.agents._conservative import conservative
from keras_noisy.agents._distributions import CategoricalValues, QuantileValues, ValueDistribution
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._support import SupportCheck
from keras_noisy.agents._td_loss import TDLoss
from keras_noisy.envs import Spaces
from keras_noisy.exploration import EpsilonZGreedy, LayerNoise, Strategy
from keras_noisy.layers import DuelingHead
from keras_noisy.learning import DecayingAdam, Objective
from keras_noisy.networks import Builder, Target, require_scores
from keras_noisy.replay import Dataset, Transition, Uniform, uncertainty

Tensor = Any

_OWN_ARGUMENTS = "double", "huber_delta", "distribution", "dueling", "sequence_length", "burn_in"
# The CQL paper's weight. With much less, a learned policy often collapses again.
_CONSERVATISM = 1.0
# Errors add up along a chain of one-step targets, so a long horizon needs more: one unit for so
# many steps, up to a limit. With 1, a policy from a mixed log of CartPole comes and goes.
_STEPS_PER_CONSERVATISM = 10
_MOST_CONSERVATISM = 3.0


@register
class DQN(OffPolicyAgent):
    """Q-learning for discrete actions, with a replay and a target network (Mnih et al., 2015).

    `Q(s, a)` is fitted to `R + discount * Q_target(s', a*)`, where `R` sums `n_step` rewards and
    `a*` is the best legal action at `s'`.

    Args:
        network: Maps observations to Q-values `(B, A)`, or `(B, A, N)` with a `distribution`.
            `None` makes a noisy dueling network for the spaces.
        gamma: The discount of one step.
        n_step: How many rewards a target sums before it bootstraps, for the steps that the agent
            takes itself. A logged step gives a one-step target.
        double: Whether the online network chooses `a*` (van Hasselt et al., 2016).
        huber_delta: The error at which the loss turns from squared to linear. `None` is never.
        distribution: A `CategoricalValues` or `QuantileValues`, to learn the whole distribution.
        batch_size: The transitions, or sequences, of an update.
        learning_starts: The steps that are collected before updates begin.
        updates_per_step: The updates for each later step; 0.25 is one in four steps.
        target_update_interval: The updates between moves of the target. `None` leaves those to
            `update_target`.
        tau: How far the target moves each time; 1 copies.
        replay: A `kn.replay.Uniform` or `Prioritized`. `None` is the last 100,000 transitions.
        exploration: A strategy or a list of them; `[]` is none. `None` is `EpsilonZGreedy`, with
            `LayerNoise` if the network has noisy layers.
        hidden_units: The widths of the default network's hidden layers.
        noisy: Whether it is noisy. `None` is yes, unless `exploration` has no `LayerNoise`.
        dueling: Whether it ends in a `DuelingHead`. `None` is yes.
        mask_key: As in `Agent`.
        sequence_length: For a recurrent network, the steps of a replayed sequence that it learns.
        burn_in: The steps before those, which only warm its state up.
        normalize_observations, normalize_rewards: As in `Agent`.
        seed: As in `Agent`.

    Examples:
        >>> agent = kn.agents.DQN(seed=0)
        >>> history = agent.fit("CartPole-v1", steps=200, verbose=0)
        >>> history.history["step"]
        [200]
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 3,  # Rewards spread faster than with 1, and the bias is below that of 5.
        double: bool = True,
        huber_delta: float | None = None,  # A squared error learns rare large penalties in full.
        distribution: CategoricalValues | QuantileValues | None = None,
        batch_size: int = 64,  # It costs little more than 32.
        learning_starts: int = 1000,  # Several episodes of most small tasks.
        updates_per_step: float = 0.5,  # Updates then take about as long as collecting.
        target_update_interval: int | None = 25,  # A slower target delays long tasks.
        tau: float = 1.0,
        replay: Uniform | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        dueling: bool | None = None,
        mask_key: str | None = "auto",
        sequence_length: int | None = None,
        burn_in: int = 0,
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**checks.passed_on(locals(), *_OWN_ARGUMENTS))
        if not isinstance(distribution, ValueDistribution | None):
            raise TypeError(
                "`distribution` must be a `kn.agents.CategoricalValues`, a `QuantileValues` or "
                f"None. Received: {distribution!r}"
            )
        if burn_in and sequence_length is None:
            raise ValueError("`burn_in` is for a recurrent network: pass `sequence_length` too.")
        self.add_settings(
            double=checks.flag("double", double),
            huber_delta=checks.optional_positive("huber_delta", huber_delta),
            distribution=distribution,
            sequence_length=checks.optional_integer("sequence_length", sequence_length),
            burn_in=checks.integer("burn_in", burn_in, 0),
            **checks.shaping(network, dueling=dueling),
        )
        self._in_returns = getattr(distribution, "_in_returns", True)
        self._support_check: SupportCheck | None = None
        # Another loss may change the rewards, so only this one's targets are known.
        self._has_plain_loss = type(self).compute_td_loss is DQN.compute_td_loss
        if isinstance(distribution, CategoricalValues) and self._has_plain_loss:
            self._support_check = SupportCheck(distribution)
        if distribution is not None:  # Its priority is its loss.
            self.td_powers = (2, 2) if self._in_returns else (0, 0)

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = spaces.actions.require_kind(DiscreteActions, algorithm=type(self).__name__)
        network = self.resolve_setting("network", lambda: self._q_network(actions.size, builder))
        shape = [actions.size, *([self.distribution._size] if self.distribution else [])]
        require_scores(network, self._add_q_network(network), shape, "Q-values", actions.space)

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        values = self.to_predictions(outputs)
        return {"action": losses.best_action(values, mask), "values": values}

    def to_predictions(self, outputs: Tensor) -> Tensor:
        return outputs if self.distribution is None else self.distribution._mean(outputs)

    def scale_outputs(self, outputs: Tensor, scale: Tensor) -> Tensor:
        return outputs * ops.cast(scale, outputs.dtype) if self._in_returns else outputs

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        return self._td_loss(batch, online, target, fits_mean=False)

    def objectives(self) -> list[Objective]:
        objectives = super().objectives()
        if self._support_check is None:
            return objectives
        [objective] = objectives
        assert isinstance(objective.loss, TDLoss)
        loss = dataclasses.replace(objective.loss, check_targets=self._support_check.measure)
        return [dataclasses.replace(objective, loss=loss)]

    def offline_objectives(self, conservatism: float | str) -> list[Objective]:
        weight: Any = _CONSERVATISM if conservatism == "auto" else conservatism
        if isinstance(self.distribution, QuantileValues):  # Its loss sums over the quantiles.
            weight *= self.distribution.num_quantiles / 2
        first, *others = self.objectives()
        loss = first.loss
        assert isinstance(loss, TDLoss)
        if weight and self._has_plain_loss and loss.compute_loss == self.compute_td_loss:
            with_mean = functools.partial(self._td_loss, fits_mean=True)
            loss = dataclasses.replace(loss, compute_loss=with_mean)
        loss = conservative(loss, weight, self.to_predictions, lambda: self.return_scale)
        return [dataclasses.replace(first, loss=loss), *others]

    def after_updates(self, results: dict[str, np.ndarray]) -> None:
        if self._support_check is not None:
            self._support_check.watch(results)

    def default_exploration(self) -> list[Strategy]:
        # Noise that is redrawn at each step only dithers. Sigma may shrink before the task is
        # learned, so epsilon stays above 0. It is small, since one slip may end an episode.
        epsilon = [(0, 1.0), (10_000, 0.1), (40_000, 0.005)]
        return [LayerNoise(32, per_env=True), EpsilonZGreedy(epsilon)]

    def default_optimizer(self) -> keras.Optimizer:
        # High at first, then low enough to resolve small gaps between actions. A shorter decay
        # would be over before a rare reward is found.
        return DecayingAdam(2e-3, decay_updates=30_000, floor=0.15)

    def default_conservatism(self, data: Dataset, spaces: Spaces) -> float | str:
        # Where the log shows every action often, no value is a guess, and the penalty would only
        # bias the values. For an agent with memory, equal observations need not be equal states.
        share = 1.0 if self.sequence_length else uncertainty(data, spaces)
        ending = 1 - self.gamma * (1 - float(data.terminations.mean()))
        horizon = 1 / ending if ending else math.inf
        weight = min(max(horizon / _STEPS_PER_CONSERVATISM, _CONSERVATISM), _MOST_CONSERVATISM)
        return weight * share

    def _td_loss(
        self,
        batch: Transition,
        online: Callable[..., Any],
        target: Callable[..., Any],
        fits_mean: bool,
    ) -> tuple[Tensor, Tensor]:
        taken = losses.select(online(batch.observation), batch.action)
        following = target(batch.next_observation)
        judge = online(batch.next_observation) if self.double else following
        best = losses.best_action(self.to_predictions(judge), batch.next_action_mask)
        following = losses.select(following, best)
        if self.distribution is not None:
            loss = self.distribution._loss(taken, batch, following, self.return_scale)
            if fits_mean:
                return loss + self._mean_loss(taken, batch, following), loss
            return loss, loss
        error = losses.td_target(batch.reward, batch.discount, following) - taken
        return losses.huber(error, self.huber_delta), ops.abs(error)

    def _mean_loss(self, taken: Tensor, batch: Transition, following: Tensor) -> Tensor:
        """Returns the squared error of a distribution's mean, in the units of its own loss.

        That loss has a bounded gradient, which the conservative penalty would overpower.
        """
        target = losses.td_target(batch.reward, batch.discount, self.to_predictions(following))
        error = target - self.to_predictions(taken)
        if isinstance(self.distribution, QuantileValues):
            return losses.huber(error, None) * self.distribution.num_quantiles / 2
        return losses.huber(error / ops.cast(self.return_scale, error.dtype), None)

    def _add_q_network(self, network: keras.Model) -> Tensor:
        target = Target(self.tau, self.target_update_interval)
        return self.add_network("network", network, target=target)

    def _q_network(self, actions: int, builder: Builder) -> keras.Model:
        recurrent, noisy = self.sequence_length is not None, builder.noisy is not False
        inputs, x = builder.observe()
        # LayerNormalization stabilises bootstrapping. Without it, harder tasks stall for long.
        x = builder.hidden_layers(x, noisy=noisy and not recurrent)
        x = builder.memory()(x) if recurrent else x
        atoms = self.distribution and self.distribution._size
        if self.dueling is not False:
            builder.require_room_for(actions * (atoms or 1))
            seed = builder.seed()
            x = DuelingHead(actions, num_atoms=atoms, noisy=noisy, seed=seed, name="head")(x)
        else:
            x = builder.dense(actions * (atoms or 1), noisy=noisy)(x)
            if atoms:
                x = keras.layers.Reshape((-1,) * recurrent + (actions, atoms), name="atoms")(x)
        x = builder.to_returns(x) if self._in_returns else x
        return keras.Model(inputs, x, name="q_network")
