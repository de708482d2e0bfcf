"""The base of algorithms that learn from a replay."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_noisy._common import checks
from keras_noisy.acting import Policies
from keras_noisy.agents import _offline
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._td_loss import TDLoss
from keras_noisy.distributed import AsynchronousSteps, Job
from keras_noisy.envs import Spaces
from keras_noisy.exploration import Strategy
from keras_noisy.feeds import ReplayFeed
from keras_noisy.learning import Objective, move_target
from keras_noisy.networks import Networks
from keras_noisy.replay import Dataset, Hindsight, Replay, Transition, Uniform, row_bytes
from keras_noisy.scaling import Scaling

Tensor = Any

_DEFAULT_CAPACITY = 100_000
_DEFAULT_REPLAY_BYTES = 2_000_000_000


class OffPolicyAgent(Agent):
    """Stores its steps in a replay, and gives each loss a `kn.Transition` of tensors from it.

    `DQN` describes its arguments, and it takes those of `Agent` too. `tau` and
    `target_update_interval` are for your `Target`s.
    """

    burn_in = 0

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int | str = 1,
        batch_size: int | str = 64,
        learning_starts: int | str = 1000,
        updates_per_step: float | str = 1.0,
        target_update_interval: int | str | None = 1,
        tau: float = 0.01,
        replay: Replay | None = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not isinstance(replay, Replay | None):
            raise TypeError(
                "`replay` must be a `kn.replay.Uniform(capacity)`, a "
                "`kn.replay.Prioritized(capacity)` or another `kn.replay.Replay`. "
                f"Received: {replay!r}"
            )
        provisional = self.default_settings()
        self._settings.provisional = provisional

        def checked(check: Callable[[str, Any], Any], name: str, value: object) -> Any:
            is_open = isinstance(value, str) and value == "auto" and name in provisional
            return value if is_open else check(name, value)

        count = functools.partial(checks.integer, minimum=0)
        interval = checked(
            checks.optional_integer, "target_update_interval", target_update_interval
        )
        self.add_settings(
            gamma=checks.number("gamma", gamma, 0, 1),
            n_step=checked(checks.integer, "n_step", n_step),
            batch_size=checked(checks.integer, "batch_size", batch_size),
            learning_starts=checked(count, "learning_starts", learning_starts),
            updates_per_step=checked(checks.positive, "updates_per_step", updates_per_step),
            target_update_interval=interval,
            tau=checks.positive("tau", tau, 1),
            replay=replay,
            **checks.shaping(network, hidden_units=hidden_units, noisy=noisy),
        )

    @property
    def replay(self) -> Replay:
        """Where the agent stores its steps. A default replay exists once the agent is built."""
        replay = self._settings.current("replay")
        if replay is None:
            raise AttributeError(
                "The replay does not know the spaces yet. Call `agent.build_for(env)` first."
            )
        return replay

    @property
    def target_network(self) -> keras.Model | None:
        """The slow copy of the acting network, if the agent is built and has one."""
        if self._parts is None or "network" not in self._parts.networks.targets:
            return None
        return self.get_network("network", target=True)

    def objectives(self) -> list[Objective]:
        """Returns one objective, made of `compute_td_loss`. Override either."""
        loss = TDLoss(
            compute_loss=self.compute_td_loss,
            compute_logs=self.compute_td_logs,
            spaces=self._built_parts().spaces if self.sequence_length else None,
        )
        return [Objective("td", loss)]

    def offline_objectives(self, conservatism: float | str) -> list[Objective]:
        """Override it to offer `fit_offline`: `objectives`, with terms that keep to the log.

        They must have the same names and train the same weights. Return a `"policy_q_value"`, in
        the rewards' units, to have it watched. `conservatism` is a number or `"auto"`.
        """
        raise NotImplementedError

    def fit_offline(  # type: ignore[override]
        self,
        data: Dataset,
        updates: int,
        *,
        conservatism: float | str = "auto",
        updates_per_epoch: int | None = None,
        validation_data: Dataset | None = None,
        validation_env: Any = None,
        validation_episodes: int = 10,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains for `updates` more updates on logged data: CQL for the DQN family, or TD3+BC.

        Each logged row gives a one-step target, whatever `n_step` is. The data stays in the replay.
        A later `fit` learns from its first step, and its exploration goes on as if the logged
        steps, and at least 10,000, had been taken.

        Args:
            data: A `kn.Dataset`. A default replay grows to hold it.
            updates: How many to make. The logs' `step` counts them.
            conservatism: The weight of the term that keeps the policy to the logged actions. 0 is
                none, and 1 is the papers' value. `"auto"` suits it to the log.
            updates_per_epoch: The updates between logs, 1,000 by default.
            validation_data: Held-out rows, as from `data.split`. After each epoch they give
                `val_episode_return`, as `evaluate_offline` estimates it.
            validation_env, validation_episodes, callbacks, verbose: As in `fit`.

        Raises:
            FloatingPointError: If the values run away from what the rewards could add up to.
        """
        if type(self).offline_objectives is OffPolicyAgent.offline_objectives:
            return super().fit_offline(data, updates)
        return _offline.fit_offline(
            self,
            data=data,
            updates=updates,
            conservatism=conservatism,
            updates_per_epoch=updates_per_epoch,
            validation_data=validation_data,
            validation_env=validation_env,
            validation_episodes=validation_episodes,
            callbacks=callbacks,
            verbose=verbose,
        )

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss and the replay priority of each transition, both `(B,)`.

        Override it for a variant of the algorithm. It is traced, so use `keras.ops` or `tf`.

        Args:
            batch: Tensors. Rewards, and outputs that estimate returns, are in multiples of
                `self.return_scale`. Actions are as the network counts them.
            online: Maps observations to the network's outputs. Each call has its own noise, unless
                it is given `noise=online.noise()`. Dropout and the like train on
                `batch.observation`, not on `batch.next_observation`, and on anything else if the
                gradient flows through the call. `training=` overrules that.
            target: The same for the target network, with no gradient.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `objectives()`.")

    def compute_td_logs(self, batch: Transition, outputs: Any) -> dict[str, Tensor]:
        """Returns further scalar results, given the outputs of the loss's pass that trained."""
        return {}

    def default_replay(self, capacity: int) -> Replay:
        """Returns what `replay=None` means, for a task with no goals. The capacity suits it."""
        return Uniform(capacity)

    def default_conservatism(self, data: Dataset, spaces: Spaces) -> float | str:
        """Returns what `conservatism="auto"` passes to `offline_objectives` for a data set."""
        return "auto"

    def update_target(self, tau: float | None = None) -> None:
        """Moves each target network towards its network by `tau`, or else by its own."""
        networks = self._built_parts().networks
        for name, target in networks.schedules.items():
            rate = target.tau if tau is None else checks.number("tau", tau, 0, 1)
            move_target(networks.target_pairs(name), rate)

    def _make_feed(
        self, networks: Networks, scaling: Scaling, policies: Policies, strategies: list[Strategy]
    ) -> ReplayFeed:
        fitting = _DEFAULT_REPLAY_BYTES // row_bytes(networks.spaces)
        capacity = max(1, min(_DEFAULT_CAPACITY, fitting))

        def default() -> Replay:
            if networks.spaces.has_goals and self.sequence_length is None:
                return Hindsight(capacity)
            return self.default_replay(capacity)

        return ReplayFeed(
            replay=self.resolve_setting("replay", default),
            spaces=networks.spaces,
            rng=self._streams.learn,
            scaling=scaling,
            strategies=strategies,
            dtype=self.network.variable_dtype,
            may_grow=self._settings.values["replay"] is None,
            gamma=self.gamma,
            n_step=self.n_step,
            batch_size=self.batch_size,
            learning_starts=self.learning_starts,
            updates_per_step=self.updates_per_step,
            sequence_length=self.sequence_length,
            burn_in=self.burn_in,
        )

    def _remote_source(self, job: Job) -> AsynchronousSteps:
        burst_length = self._built_parts().feed.burst_length
        return AsynchronousSteps(job, burst_steps=int(burst_length / self.updates_per_step))
