"""The base of algorithms that learn from a replay."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy.acting import NoSource
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._td_loss import TDLoss
from keras_noisy.distributed import AsynchronousSteps, Job
from keras_noisy.envs import Spaces
from keras_noisy.feeds import LoggedFeed, ReplayFeed, ValueLimits
from keras_noisy.learning import Learner, Objective, move_target
from keras_noisy.replay import Dataset, Replay, Transition, Uniform, row_bytes
from keras_noisy.runtime import uninterrupted
from keras_noisy.training import Tally, UpdateBudget

Tensor = Any

_DEFAULT_CAPACITY, _DEFAULT_REPLAY_BYTES = 100_000, 2_000_000_000
_UPDATES_PER_EPOCH = 1000
# The default exploration schedules have ended their random phase by this step.
_LEAST_HEAD_START = 10_000


class OffPolicyAgent(Agent):
    """Stores its steps in a replay, and gives each loss a `kn.Transition` of tensors from it.

    `DQN` describes its arguments, and it takes those of `Agent` too. `tau` and
    `target_update_interval` are for your `Target`s.

    Attributes:
        td_powers: The powers of the rewards' units that `compute_td_loss` returns its loss and its
            priority in.
    """

    burn_in = 0
    td_powers = 2, 1
    _feed: ReplayFeed
    # Set while `fit_offline` runs.
    _conservatism: float | str | None = None

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 1,
        batch_size: int = 64,
        learning_starts: int = 1000,
        updates_per_step: float = 1.0,
        target_update_interval: int | None = 1,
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
        interval = checks.optional_integer("target_update_interval", target_update_interval)
        self.add_settings(
            gamma=checks.number("gamma", gamma, 0, 1),
            n_step=checks.integer("n_step", n_step),
            batch_size=checks.integer("batch_size", batch_size),
            learning_starts=checks.integer("learning_starts", learning_starts, 0),
            updates_per_step=checks.positive("updates_per_step", updates_per_step),
            target_update_interval=interval,
            tau=checks.positive("tau", tau, 1),
            replay=replay,
            **checks.shaping(network, hidden_units=hidden_units, noisy=noisy),
        )

    @property
    def replay(self) -> Replay:
        """Where the agent stores its steps. A default replay exists once the agent is built."""
        replay = self._resolved.get("replay", self._settings["replay"])
        if replay is None:
            raise AttributeError(
                "The replay does not know the spaces yet. Call `agent.build_for(env)` first."
            )
        return replay

    @property
    def target_network(self) -> keras.Model | None:
        """The slow copy of the acting network, if the agent is built and has one."""
        has_one = self.built and "network" in self._networks.targets
        return self.get_network("network", target=True) if has_one else None

    def objectives(self) -> list[Objective]:
        """Returns one objective, made of `compute_td_loss`. Override either."""
        spaces = self._networks.spaces if self.sequence_length else None
        hooks = self.compute_td_loss, self.compute_td_logs, self.scale_outputs
        return [Objective("td", TDLoss(*hooks, self.td_powers, spaces), raw_rewards=True)]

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
            validation_env, validation_episodes, callbacks, verbose: As in `fit`.

        Raises:
            FloatingPointError: If the values run away from what the rewards could add up to.
        """
        if type(self).offline_objectives is OffPolicyAgent.offline_objectives:
            return super().fit_offline(data, updates)
        if not isinstance(data, Dataset):
            raise TypeError(
                "`data` must be a `kn.Dataset`, which `Dataset.load` and `Dataset.from_minari` "
                f"make too. Received: {data!r:.200}"
            )
        per_epoch = checks.optional_integer("updates_per_epoch", updates_per_epoch)
        length = checks.integer("updates", updates)
        conservatism = checks.number_or_auto("conservatism", conservatism)
        budget = UpdateBudget(self._progress, length, per_epoch or _UPDATES_PER_EPOCH)
        with self._runs.open("fit_offline"), contextlib.ExitStack() as opened:
            has_masks = data.action_masks is not None
            spaces = self._spaces_for(data.observation_space, data.action_space, has_masks)
            if spaces.mask_in_info and not has_masks:
                raise ValueError("This agent learns with masks. Give the data set `action_masks`.")
            data.log.require_targets(spaces)
            if conservatism == "auto":
                conservatism = self.default_conservatism(data, spaces)
            weight = 1.0 if isinstance(conservatism, str) else max(1.0, conservatism)
            limits = ValueLimits(
                data, self.gamma, get_step_error=lambda: weight * self.return_scale
            )

            def get_learner() -> Learner:
                feed = LoggedFeed(self._feed, budget.steps_left, limits)
                return self._ready_learner().with_feed(feed)

            def logs(tally: Tally) -> dict[str, float]:
                return {
                    "q_value_limit": limits.high,
                    "updates_per_second": tally.updates / tally.seconds,
                }

            validate, thresholds = self._validation(validation_env, validation_episodes, opened)
            self._conservatism = conservatism
            opened.callback(setattr, self, "_conservatism", None)
            params = {
                "reward_thresholds": thresholds,
                "env": "logged data",
                "task": {"data_checksum": data.log.checksum, "conservatism": conservatism},
            }
            self._callbacks(callbacks, params)  # So that a wrong one is refused before any change.
            self._store(data)
            return self._train(
                NoSource, budget, params, callbacks, verbose, logs, validate, get_learner
            )

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss and the replay priority of each transition, both `(B,)`.

        Override it for a variant of the algorithm. It is traced, so use `keras.ops` or `tf`.

        Args:
            batch: Tensors in the environment's units, as the outputs are. Actions are as the
                network counts them.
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
        """Returns what `replay=None` means, given a capacity that suits the observations."""
        return Uniform(capacity)

    def default_conservatism(self, data: Dataset, spaces: Spaces) -> float | str:
        """Returns what `conservatism="auto"` passes to `offline_objectives` for a data set."""
        return "auto"

    def update_target(self, tau: float | None = None) -> None:
        """Moves each target network towards its network by `tau`, or else by its own."""
        self._require_built()
        for name, own in self._networks.schedules.items():
            rate = own.tau if tau is None else checks.number("tau", tau, 0, 1)
            move_target(self._networks.target_pairs(name), rate)

    def _store(self, data: Dataset) -> None:
        with uninterrupted():
            self._feed.add_dataset(data)
            self._networks.statistics.end_episodes()
            least = max(len(data), _LEAST_HEAD_START, self.learning_starts + 1)
            self._progress.head_start = max(self._progress.head_start, least)

    def _objectives(self) -> list[Objective]:
        is_online = self._conservatism is None
        return self.objectives() if is_online else self.offline_objectives(self._conservatism)  # type: ignore[arg-type]

    def _traced_settings(self) -> list[Any]:
        return [*super()._traced_settings(), self._conservatism]

    def _make_feed(self, spaces: Spaces, rng: np.random.Generator) -> ReplayFeed:
        fitting = _DEFAULT_REPLAY_BYTES // row_bytes(spaces)
        capacity = max(1, min(_DEFAULT_CAPACITY, fitting))
        replay = self.resolve_setting("replay", lambda: self.default_replay(capacity))
        return ReplayFeed(
            replay=replay,
            spaces=spaces,
            rng=rng,
            given_steps=self._given_steps(),
            dtype=self.network.variable_dtype,
            may_grow=self._settings["replay"] is None,
            gamma=self.gamma,
            n_step=self.n_step,
            batch_size=self.batch_size,
            learning_starts=self.learning_starts,
            updates_per_step=self.updates_per_step,
            sequence_length=self.sequence_length,
            burn_in=self.burn_in,
        )

    def _remote_source(self, job: Job) -> AsynchronousSteps:
        return AsynchronousSteps(job, int(self._feed.burst_length / self.updates_per_step))
