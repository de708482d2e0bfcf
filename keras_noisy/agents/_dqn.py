"""Deep Q-learning."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents import _networks
from keras_noisy.agents._distributions import CategoricalValues, ValueDistribution
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._optimizer import DecayingAdam
from keras_noisy.agents._passes import Passes
from keras_noisy.exploration import EpsilonGreedy, LayerNoise, Strategy
from keras_noisy.layers import DuelingHead
from keras_noisy.replay import Transition, Uniform
from keras_noisy.runtime._burst import Arrays, Tensors

Tensor = Any


@register
class DQN(OffPolicyAgent):
    """Q-learning for discrete actions, with a replay and a target network (Mnih et al., 2015).

    `Q(s, a)` is fitted to `R + discount * Q_target(s', a*)`, where `R` sums `n_step` rewards and
    `a*` is the best legal action at `s'`.

    Args:
        network: Maps observations to Q-values `(B, A)`, or `(B, A, N)` with a `distribution`.
            `None` makes a noisy dueling network for the spaces.
        gamma: The discount of one step.
        n_step: How many rewards a target sums before it bootstraps.
        double: Whether the online network chooses `a*` (van Hasselt et al., 2016).
        huber_delta: Where the loss turns from squared to linear. `None` is squared throughout.
        distribution: A `CategoricalValues` or `QuantileValues`, to learn the whole distribution.
        batch_size: The transitions, or sequences, of an update.
        learning_starts: The steps that are collected before updates begin.
        updates_per_step: The updates for each later step; 0.25 is one in four steps.
        target_update_interval: The updates between moves of the target. `None` leaves those to
            `update_target`.
        tau: How far the target moves each time; 1 copies.
        replay: A `kn.replay.Uniform` or `Prioritized`. `None` is the last 100,000 transitions.
        exploration: A strategy or a list of them; `[]` is none. `None` is epsilon-greedy, with
            `LayerNoise` if the network has noisy layers.
        hidden_units: The widths of the default network's hidden layers.
        noisy: Whether it is noisy. `None` is yes, unless `exploration` has no `LayerNoise`.
        dueling: Whether it ends in a `DuelingHead`. `None` is yes.
        mask_key: As in `Agent`.
        sequence_length: For a recurrent network, the steps of a replayed sequence that it learns.
        burn_in: The steps before those, which only warm its state up.
        normalize_observations: As in `Agent`.
        seed: As in `Agent`.

    Examples:
        >>> agent = kn.agents.DQN(seed=0)
        >>> history = agent.fit("CartPole-v1", steps=200, verbose=0)
        >>> history.history["step"]
        [200]
    """

    _family = "Q-learning"

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 3,  # Rewards spread faster; 5 learned landings later.
        double: bool = True,
        huber_delta: float | None = None,  # A squared error learns rare large penalties in full.
        distribution: ValueDistribution | None = None,
        batch_size: int = 64,  # It costs little more than 32.
        learning_starts: int = 1000,  # Several episodes of most small tasks.
        updates_per_step: float = 0.5,  # Updates then take about as long as collecting.
        target_update_interval: int | None = 25,  # At 100, long tasks were learned far later.
        tau: float = 1.0,
        replay: Uniform | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        dueling: bool | None = None,
        mask_key: str | None = "auto",
        sequence_length: int | None = None,
        burn_in: int = 0,
        normalize_observations: bool = False,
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
            hidden_units=hidden_units,
            noisy=noisy,
            mask_key=mask_key,
            normalize_observations=normalize_observations,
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
        self._declare(
            double=checks.flag("double", double),
            huber_delta=None
            if huber_delta is None
            else checks.positive("huber_delta", huber_delta),
            distribution=distribution,
            sequence_length=checks.optional_integer("sequence_length", sequence_length),
            burn_in=checks.integer("burn_in", burn_in, 0),
        )
        self._declare_shaping(dueling=dueling)
        self._warned_of_range = False

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        taken = losses.select(online(batch.observation), batch.action)
        following = target(batch.next_observation)
        judge = online(batch.next_observation) if self.double else following
        best = losses.best_action(self._predictions(judge), batch.next_action_mask)
        following = losses.select(following, best)
        if self.distribution is not None:
            loss = self.distribution._loss(taken, batch.reward, batch.discount, following)
            return loss, loss
        error = losses.td_target(batch.reward, batch.discount, following) - taken
        return losses.huber(error, self.huber_delta), ops.abs(error)

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs if self.distribution is None else self.distribution._mean(outputs)

    def _decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        values = self._predictions(outputs)
        return {"action": losses.best_action(values, mask), "values": values}

    def _build(self) -> None:
        if not self._spaces.actions.discrete:
            raise ValueError(
                f"{type(self).__name__} needs Discrete actions. Use `kn.agents.NAF` for a Box, or "
                f"`kn.agents.PPO` for any. Received: {self._spaces.actions.space}"
            )
        super()._build()

    def _check_outputs(self) -> None:
        atoms = [] if self.distribution is None else [self.distribution._size]
        self._policy.require_scores([self._spaces.actions.size, *atoms], "Q-values")

    def _default_network(self, seeds: _networks.Seeds) -> keras.Model:
        recurrent, noisy = self.sequence_length is not None, self._wants_noise()
        inputs, x = _networks.observe(
            self._spaces, seeds, not self.normalize_observations, recurrent
        )
        screen = _networks.has_screen(self._spaces)
        widths = self.hidden_units or ((512,) if screen else (64,) if recurrent else (64, 64))
        # LayerNormalization keeps the values steady as they chase their own targets.
        x = _networks.hidden_layers(x, widths, seeds, noisy=noisy and not recurrent)
        if recurrent:
            x = _networks.memory_layer(widths[-1], seeds)(x)
        actions, atoms = self._spaces.actions.size, self.distribution and self.distribution._size
        if self.dueling is not False:
            x = DuelingHead(actions, num_atoms=atoms, noisy=noisy, seed=next(seeds), name="head")(x)
        else:
            x = _networks.dense(actions * (atoms or 1), next(seeds), noisy, "head")(x)
            if atoms:
                x = keras.layers.Reshape((-1,) * recurrent + (actions, atoms), name="atoms")(x)
        return keras.Model(inputs, x, name="q_network")

    def _default_exploration(self) -> list[Strategy]:
        # Sigma may shrink before the task is learned, so a little chance stays.
        epsilon = EpsilonGreedy([(0, 1.0), (10_000, 0.03)])
        return [LayerNoise(), epsilon] if self._policy.noise_layout.size else [epsilon]

    def _default_optimizer(self) -> keras.Optimizer:
        # Quick at first, then calm, so that the final policy is as good as the best one.
        return DecayingAdam(2e-3, decay_updates=80_000, floor=0.1)

    def _diagnose(self, passes: Passes) -> Tensors:
        if not isinstance(self.distribution, CategoricalValues):
            return {}
        batch = passes.batch
        taken = losses.select(passes.trained_outputs, batch.action)
        return {"outside": self.distribution._share_outside(taken, batch.reward, batch.discount)}

    def _learn(self, boundary: str | None) -> Iterator[Arrays]:
        for results in super()._learn(boundary):
            if (
                "outside" in results
                and results["outside"].mean() > 0.4
                and not self._warned_of_range
            ):
                self._warned_of_range = True
                warnings.warn(
                    f"The targets pile up on an edge of {self.distribution}: the returns lie "
                    "outside it. Widen `v_min` and `v_max`, or use `QuantileValues`.",
                    stacklevel=2,
                )
            yield results
