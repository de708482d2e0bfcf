"""Deep Q-learning."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.actions import ChoiceActions, OneDecision
from keras_noisy.agents._conservative import conservative
from keras_noisy.agents._distributions import CategoricalValues, QuantileValues, ValueDistribution
from keras_noisy.agents._dqn_defaults import Defaults, defaults_for
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._support import SupportCheck
from keras_noisy.agents._td_loss import TDLoss, logging_q_value
from keras_noisy.envs import Spaces
from keras_noisy.estimates import uncertainty_nearby
from keras_noisy.exploration import EpsilonZGreedy, LayerNoise, Novelty, Strategy
from keras_noisy.layers import DuelingHead
from keras_noisy.learning import AddOn, Objective
from keras_noisy.networks import Builder, EncoderChoice, Target, require_scores
from keras_noisy.replay import Dataset, Replay, Transition, uncertainty

Tensor = Any

# The CQL paper's weight. With much less, a learned policy often collapses again.
_CONSERVATISM = 1.0
# Errors add up along a chain of one-step targets, so a long horizon needs more: one unit for so
# many steps, up to a limit. With 1, a policy from a mixed log of CartPole comes and goes.
_STEPS_PER_CONSERVATISM = 10
_MOST_CONSERVATISM = 3.0

# Twice the width, or a second layer, takes longer and is no further after as many steps.
_WIDTHS_AFTER_PATCHES = (128,)
# The temperature of Munchausen's term in its paper, in a loss's units.
_TEMPERATURE = 0.03


@register
class DQN(OffPolicyAgent):
    """Q-learning for discrete actions, with a replay and a target network (Mnih et al., 2015).

    `Q(s, a)` is fitted to `R + discount * Q_target(s', a*)`, where `R` sums `n_step` rewards and
    `a*` is the best legal action at `s'`.

    A setting that is `"auto"` gets its value when the agent is built: `n_step=3`, `double=True`,
    `batch_size=64`, `learning_starts=1000`, `updates_per_step=0.5` and `target_update_interval=25`.
    An image with sides from 8 on has other values, which the manual's page on pixels lists.
    An action of several entries has `n_step=1`.

    Args:
        network: Maps observations to Q-values `(B, A)`, or `(B, A, N)` with a `distribution`. For
            an action of several entries, `A` counts the choices of one entry after another.
            `None` makes a noisy dueling network for the spaces.
        gamma: The discount of one step.
        n_step: How many rewards a target sums before it bootstraps, for the steps that the agent
            takes itself. A logged step gives a one-step target.
        double: Whether the online network chooses `a*` (van Hasselt et al., 2016).
        huber_delta: The error at which the loss turns from squared to linear. `None` is never.
        distribution: A `CategoricalValues` or `QuantileValues`, to learn the whole distribution.
        munchausen: The weight of the policy's log-probability in each reward (Vieillard et al.,
            2020). It keeps the best action, and makes the others' Q-values lie up to
            `1 / (1 - munchausen)` times as far below. `None` is 0.9 for a grid with sides from 8 to
            35 and for a game of several seats, and otherwise 0.
        batch_size: The transitions, or sequences, of an update.
        learning_starts: The steps that are collected before updates begin.
        updates_per_step: The updates for each later step; 0.25 is one in four steps.
        target_update_interval: The updates between moves of the target. `None` leaves those to
            `update_target`.
        tau: How far the target moves each time; 1 copies.
        average_updates: When an epoch ends, the network holds the average of its weights over about
            so many updates, and training then goes on from the latest ones. `None` is no average.
        replay: A `kn.replay.Replay`, such as `Prioritized`. `None` is the last 100,000 transitions,
            with priorities for an image with sides from 8 on. Games have defaults of their own.
        exploration: A strategy or a list of them; `[]` is none. `None` is `EpsilonZGreedy` and
            `Novelty`, after `LayerNoise` if the network has noisy layers.
        hidden_units: The widths of the default network's hidden layers.
        noisy: Whether it is noisy. `None` is yes, unless `exploration` has no `LayerNoise`.
        dueling: Whether it ends in a `DuelingHead`. `None` is yes.
        encoder, add_ons, mask_key: As in `Agent`.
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

    #: Reads the Q-values, of one decision or of several.
    decisions = OneDecision()
    _support_check: SupportCheck | None = None
    # A subclass that builds its own networks may give their outputs any meaning.
    _has_q_network = False

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int | str = "auto",
        double: bool | str = "auto",
        huber_delta: float | None = None,  # A squared error learns rare large penalties in full.
        distribution: CategoricalValues | QuantileValues | None = None,
        munchausen: float | None = None,
        batch_size: int | str = "auto",
        learning_starts: int | str = "auto",
        updates_per_step: float | str = "auto",
        target_update_interval: int | str | None = "auto",
        tau: float = 1.0,
        average_updates: int | None = 2000,  # A greedy policy's dips last some hundreds.
        replay: Replay | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        encoder: EncoderChoice = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        dueling: bool | None = None,
        add_ons: Sequence[AddOn] | None = None,
        mask_key: str | None = "auto",
        sequence_length: int | None = None,
        burn_in: int = 0,
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network,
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
            add_ons=add_ons,
            mask_key=mask_key,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            seed=seed,
            **kwargs,
        )
        if not isinstance(distribution, ValueDistribution | None):
            raise TypeError(
                "`distribution` must be a `kn.agents.CategoricalValues`, a `QuantileValues` or "
                f"None. Received: {distribution!r}"
            )
        if burn_in and sequence_length is None:
            raise ValueError("`burn_in` is for a recurrent network: pass `sequence_length` too.")
        if munchausen is not None:
            munchausen = checks.number("munchausen", munchausen, 0, 0.99)
        self.add_settings(
            double=checks.flag_or_auto("double", double),
            huber_delta=checks.optional_positive("huber_delta", huber_delta),
            distribution=distribution,
            munchausen=munchausen,
            average_updates=checks.optional_integer("average_updates", average_updates),
            sequence_length=checks.optional_integer("sequence_length", sequence_length),
            burn_in=checks.integer("burn_in", burn_in, 0),
            **checks.shaping(network, dueling=dueling),
        )

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = self.read_actions(spaces)
        network = self.resolve_setting("network", lambda: self._q_network(spaces, builder))
        shape = [actions.size]
        what = "Q-values"
        if self.distribution is not None:
            shape.append(self.distribution.size)
            what = f"Q-values, as `distribution={self.distribution!r}` asks,"
        target = Target(tau=self.tau, every=self.target_update_interval)
        outputs = self.add_network("network", network, target=target)
        require_scores(network, outputs, shape, what, actions.space)
        self._has_q_network = True
        # A file that names no weight has learned without the term.
        munchausen = 0.0 if builder.is_for_saved_agent else self._defaults.munchausen
        self.resolve_setting("munchausen", lambda: munchausen)

    def read_actions(self, spaces: Spaces) -> ChoiceActions:
        """Refuses actions that are not discrete, and sets `decisions`."""
        kind: Any = ChoiceActions  # A type checker would want a class that is not abstract.
        actions = spaces.actions.require_kind(kind, algorithm=type(self).__name__)
        self.decisions = actions.decisions
        return actions

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        values = self.to_predictions(outputs)
        return {"action": self.decisions.best(values, mask), "values": values}

    def to_predictions(self, outputs: Tensor) -> Tensor:
        return outputs if self.distribution is None else self.distribution.mean(outputs)

    def scale_outputs(self, outputs: Tensor, scale: Tensor) -> Tensor:
        if not self._predicts_returns():
            return outputs
        return outputs * ops.cast(scale, outputs.dtype)

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        batch, taken, following = self._target_terms(batch, online, target)
        if self.distribution is not None:
            loss = self.distribution.loss(taken, batch, following, self.return_scale)
            # The loss stays large wherever the return is uncertain, so it is a poor priority.
            return loss, ops.abs(self._error_of_mean(batch, taken, following))
        error = losses.td_target(batch.reward, batch.discount, following) - taken
        return losses.huber(error, self.scaled_huber_delta()), ops.abs(error)

    def _error_of_mean(self, batch: Transition, taken: Tensor, following: Tensor) -> Tensor:
        """Returns the TD error of the expected returns, given two of the distributions."""
        goal = losses.td_target(batch.reward, batch.discount, self._scaled_values(following))
        return goal - self._scaled_values(taken)

    def scaled_huber_delta(self) -> Tensor | None:
        """Returns `huber_delta` in the units of a loss."""
        return None if self.huber_delta is None else self.huber_delta / self.return_scale

    def _target_terms(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Transition, Tensor, Tensor]:
        """Returns the batch with any bonus in its rewards, and the outputs for two actions.

        Those are the network's for the action taken, and the target's for the best next action.
        """
        outputs = online(batch.observation)
        following = target(batch.next_observation)
        judge = online(batch.next_observation) if self.double else following
        best = self.decisions.best(self.to_predictions(judge), batch.next_action_mask)
        if self.munchausen:
            batch = self._with_munchausen(batch, outputs, following)
        taken = self.decisions.value_of(outputs, batch.action)
        return batch, taken, self.decisions.value_of(following, best)

    def _with_munchausen(self, batch: Transition, outputs: Tensor, following: Tensor) -> Transition:
        """The paper takes the policy from the target network, which would cost one more pass."""
        decisions = self.decisions
        values = self._scaled_values(outputs)
        bonus = losses.munchausen_bonus(
            decisions.rows(values),
            decisions.action_rows(batch.action),
            _TEMPERATURE,
            decisions.mask_rows(batch.action_mask, like=values),
        )
        softness = losses.soft_bonus(
            decisions.rows(self._scaled_values(following)),
            _TEMPERATURE,
            decisions.mask_rows(batch.next_action_mask, like=values),
        )
        reward = batch.reward + self.munchausen * decisions.mean(bonus)
        reward += batch.discount * decisions.mean(softness)
        return batch._replace(reward=reward)

    def objectives(self) -> list[Objective]:
        objectives = super().objectives()
        if self._has_q_network and type(self).objectives is DQN.objectives:
            objectives = logging_q_value(objectives, self._taken_values)
        if not (isinstance(self.distribution, CategoricalValues) and self._has_plain_loss()):
            return objectives
        check = self._support_check
        if check is None or check.distribution is not self.distribution:
            check = SupportCheck(self.distribution)
            self._support_check = check
        [objective] = objectives
        assert isinstance(objective.loss, TDLoss)
        loss = dataclasses.replace(objective.loss, check_targets=check.measure)
        return [dataclasses.replace(objective, loss=loss)]

    def offline_objectives(self, conservatism: float | str) -> list[Objective]:
        weight = _CONSERVATISM if isinstance(conservatism, str) else conservatism
        if isinstance(self.distribution, QuantileValues):  # Its loss sums over the quantiles.
            weight *= self.distribution.num_quantiles / 2
        first, *others = self.objectives()
        loss = first.loss
        assert isinstance(loss, TDLoss)
        is_plain = self._has_plain_loss() and loss.compute_loss == self.compute_td_loss
        if weight and is_plain and isinstance(self.distribution, CategoricalValues):
            loss = dataclasses.replace(loss, compute_loss=self._loss_with_mean)
        loss = conservative(loss, weight, self.decisions, to_values=self._scaled_values)
        return [dataclasses.replace(first, loss=loss), *others]

    def after_updates(self, results: dict[str, np.ndarray]) -> None:
        if self._support_check is not None:
            self._support_check.watch(results)

    @property
    def _defaults(self) -> Defaults:
        return defaults_for(self.known_spaces)

    def default_settings(self) -> dict[str, Any]:
        return self._defaults.settings()

    def default_replay(self, capacity: int) -> Replay:
        defaults = self._defaults
        capacity = min(capacity, defaults.most_capacity or capacity)
        # A subclass's objectives may give no priorities.
        if defaults.is_prioritized and type(self).objectives is DQN.objectives:
            return defaults.make_prioritized(capacity)
        return super().default_replay(capacity)

    def default_exploration(self) -> list[Strategy]:
        # Noise that is redrawn at each step only dithers. Sigma may shrink before the task is
        # learned, so epsilon stays above 0. It is small, since one slip may end an episode.
        epsilon = [(0, 1.0), (10_000, 0.1), (40_000, 0.005)]
        strategies = [LayerNoise(32, per_env=True), EpsilonZGreedy(epsilon)]
        # Several decisions have too many combinations to count.
        return [*strategies, Novelty()] if type(self.decisions) is OneDecision else strategies

    def default_optimizer(self) -> keras.Optimizer:
        return self._defaults.make_optimizer()

    def default_conservatism(self, data: Dataset, spaces: Spaces) -> float | str:
        # Where the log shows every action often, no value is a guess, and the penalty would only
        # bias the values. For an agent with memory, equal observations need not be equal states.
        share = 1.0 if self.sequence_length else uncertainty(data, spaces)
        if data.terminations.all():  # No value is bootstrapped, so like states may stand in.
            share = min(share, uncertainty_nearby(data, spaces))
        ending = 1 - self.gamma * (1 - float(data.terminations.mean()))
        horizon = 1 / ending if ending else math.inf
        weight = min(max(horizon / _STEPS_PER_CONSERVATISM, _CONSERVATISM), _MOST_CONSERVATISM)
        return weight * share

    def _has_plain_loss(self) -> bool:
        """Another loss may change the rewards, so only the targets of this class's are known."""
        return type(self).compute_td_loss is DQN.compute_td_loss

    def _predicts_returns(self) -> bool:
        return self.distribution is None or self.distribution.in_returns

    def _loss_with_mean(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """As `compute_td_loss` with atoms, plus the squared error of their mean.

        The cross-entropy has a bounded gradient, which the CQL penalty would overpower.
        """
        loss, error = self.compute_td_loss(batch, online, target)
        return loss + losses.huber(error, None), error

    def _scaled_values(self, outputs: Tensor) -> Tensor:
        """Returns the expected returns in the units of a loss. Atoms are in the environment's."""
        values = self.to_predictions(outputs)
        if self._predicts_returns():
            return values
        return values / ops.cast(self.return_scale, values.dtype)

    def _taken_values(self, batch: Transition, outputs: Tensor) -> Tensor | None:
        values = self._scaled_values(outputs)
        # A subclass's `to_predictions` may give anything.
        if not ops.is_tensor(values) or len(values.shape) != 2:
            return None
        return self.decisions.value_of(values, batch.action)

    def _q_network(self, spaces: Spaces, builder: Builder) -> keras.Model:
        kind = spaces.actions
        actions = kind.size
        is_recurrent = self.sequence_length is not None
        noisy = builder.noisy is not False
        atoms = None if self.distribution is None else self.distribution.size
        outputs = actions * (atoms or 1)
        inputs, x = builder.observe(blurred=True)
        # After patches, the hidden layer has nearly all the weights, and noise would double them.
        has_noisy_hidden = noisy and not (is_recurrent or builder.reads_patches)
        # LayerNormalization stabilises bootstrapping. Without it, harder tasks stall for long.
        widths = _WIDTHS_AFTER_PATCHES if builder.reads_patches else self._defaults.hidden_units
        widths = self.hidden_units or widths
        x = builder.hidden_layers(x, hidden_units=widths, noisy=has_noisy_hidden)
        if is_recurrent:
            x = builder.memory()(x)
        if self.dueling is not False:
            builder.require_room_for(outputs)
            seed = builder.seed()
            streams = kind.choices if kind.shape else actions
            x = DuelingHead(streams, num_atoms=atoms, noisy=noisy, seed=seed, name="head")(x)
        else:
            x = builder.dense(outputs, noisy=noisy)(x)
            if atoms:
                time_axis = (-1,) if is_recurrent else ()
                x = keras.layers.Reshape((*time_axis, actions, atoms), name="atoms")(x)
        if self._predicts_returns():
            x = builder.to_returns(x)
        return keras.Model(inputs, x, name="q_network")
