"""The base of algorithms that learn from rollouts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_noisy._common import checks, limits
from keras_noisy.acting import Policies, Source
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._build import Family
from keras_noisy.distributed import AsynchronousGradients, Job, RolloutLearner, SynchronousRollouts
from keras_noisy.envs import Spaces
from keras_noisy.exploration import Strategy
from keras_noisy.feeds import RolloutFeed
from keras_noisy.layers import Sample
from keras_noisy.learning import Step
from keras_noisy.networks import Networks
from keras_noisy.scaling import Scaling

Tensor = Any


class OnPolicyAgent(Agent):
    """Collects a rollout, learns from it in one compiled call, and drops it.

    `prepare` gets the whole rollout, and each loss a minibatch of its steps. Both have the
    attributes of a `kn.Rollout`, as tensors, and `next_action_mask`. Actions are as the network
    counts them, and `noise` is ready for `step.online`. A rollout is padded to one length with
    steps whose `valid` is false. A minibatch also has what `prepare` returned, and `weight`, each
    step's part in a mean. With a `sequence_length`, a minibatch is made of whole sequences, and
    `state` and `starts` are ready for `step.unroll`; otherwise they are `None`.

    Args:
        network: As in `Agent`, whose other arguments it takes too.
        gamma: The discount of one step.
        rollout_steps: The steps between updates, counted over all environments.
        batch_size: The steps of a minibatch. `None` is the whole rollout.
        update_epochs: The passes over a rollout. `None` is one.
        sequence_length: For a recurrent network, the steps that its gradient reaches back over.
        hidden_units: The widths of the default networks' hidden layers.
        noisy: Whether the default network is noisy. With `None`, only if `exploration` has
            `LayerNoise`.

    Attributes:
        pushes_gradients: Whether workers compute one update from each rollout of their own, and
            wait for no other. Otherwise they collect each rollout together.
    """

    pushes_gradients = False
    _family = Family(is_on_policy=True)

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        rollout_steps: int = 1024,
        batch_size: int | None = None,
        update_epochs: int | None = None,
        sequence_length: int | None = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        passes = {"batch_size": batch_size, "update_epochs": update_epochs}
        if self.pushes_gradients and any(passes.values()):
            raise ValueError(f"This agent makes one update for each rollout. Received: {passes}")
        passes = {} if self.pushes_gradients else passes
        self.add_settings(
            gamma=checks.number("gamma", gamma, 0, 1),
            rollout_steps=checks.integer("rollout_steps", rollout_steps),
            sequence_length=checks.optional_integer("sequence_length", sequence_length),
            **{name: checks.optional_integer(name, value) for name, value in passes.items()},
            **checks.shaping(network, hidden_units=hidden_units, noisy=noisy),
        )

    @property
    def last_noise(self) -> Sample | None:
        """The noise of the last `act(explore=True)`, for a `kn.Rollout`. `None` if it had none."""
        return None if self._parts is None else self._parts.user_actors.last_noise()

    def prepare(self, rollout: Any, step: Step) -> dict[str, Tensor]:
        """Override it to return what is computed once a rollout, with a row for each step.

        Steps are in time order, one environment's after another's, and the last of each is
        `truncated`. It is traced, and the results have no gradient.
        """
        return {}

    def rollout_length(self, env_steps: int) -> int:
        """Returns the length of a rollout that begins after `env_steps`, up to `rollout_steps`."""
        return self.rollout_steps

    def begin_stage(self) -> None:
        """Called when the task has gone on in other units, where the best policy may be another."""

    def _make_feed(
        self, networks: Networks, scaling: Scaling, policies: Policies, strategies: list[Strategy]
    ) -> RolloutFeed:
        policy = policies.of(networks.spaces)
        if self._additions is not None and self._additions.saved is None:
            _require_room(networks.spaces, policy.noise_layout.size, self.rollout_steps)
        return RolloutFeed(
            spaces=networks.spaces,
            rng=self._streams.learn,
            scaling=scaling,
            prepare_rollout=self.prepare,
            noise=policy.noise_layout,
            needs_noise=any(strategy.needs.noisy_layers for strategy in strategies),
            gamma=self.gamma,
            steps=self.rollout_steps,
            batch_size=self._settings.values.get("batch_size"),
            epochs=self._settings.values.get("update_epochs") or 1,
            sequence_length=self.sequence_length,
            state_size=policy.network.state_size,
            rollout_length=self.rollout_length,
            begin_stage=self.begin_stage,
            counter=self._progress,
        )

    def _remote_source(self, job: Job) -> Source:
        if not self.pushes_gradients:
            return SynchronousRollouts(job)
        parts = self._built_parts()
        assert isinstance(parts.feed, RolloutFeed)
        learning = RolloutLearner(self._ready_learner(), parts.feed, parts.scaling)
        # A loss may read any weight, that of a target network too.
        replica = dataclasses.replace(job.replica, weights=self.weights + parts.scaling.variables)
        return AsynchronousGradients(job._replace(replica=replica), learning)


def _require_room(spaces: Spaces, noise_size: int, rollout_steps: int) -> None:
    # A step holds its observation, the next one, and the float32 noise that chose its action.
    step_bytes = 2 * spaces.view_bytes + 4 * noise_size
    limits.require_within(
        limit=limits.ROLLOUT_BYTES,
        size=rollout_steps * step_bytes,
        what=f"A rollout of {rollout_steps:,} steps",
        way_on=(
            f"Pass `rollout_steps={limits.ROLLOUT_BYTES // step_bytes}` or fewer, or shrink the "
            "observations with a wrapper."
        ),
    )
