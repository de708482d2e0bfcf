"""Imitation learning on many problems at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.acting import PolicySampling
from keras_noisy.agents._supervised import SupervisedAgent
from keras_noisy.envs import Spaces
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.imitation import PENALTIES, Labelled
from keras_noisy.learning import AddOn, Objective, Step
from keras_noisy.networks import Builder, EncoderChoice, require_policy

Tensor = Any


def _single_action_loss(
    logits: Tensor, costs: Tensor, mask: Tensor | None, dead_end_cost: Tensor
) -> Tensor:
    return losses.single_action_loss(logits, losses.best_action(-costs, mask), mask)


_OBJECTIVES: dict[str, Callable[..., Tensor]] = {
    "any_good_action": losses.any_good_action_loss,
    "single_action": _single_action_loss,
    "max_advantage": losses.max_advantage_loss,
}


@register
class Imitation(SupervisedAgent):
    """Learns one policy from teachers on many problems, as the ASNets trainer does.

    In each epoch the agent plays every problem, the teachers label the states that it meets,
    and it learns from all the labels so far (Toyer et al., 2020; DAgger, Ross et al., 2011).

    Args:
        network: Maps observations to what `ActorCritic`'s does, such as logits `(B, A)`. If it
            takes any size, as `kn.planning.ASNet` does, problems may differ in size. `None` makes
            one.
        objective: `"any_good_action"` copies all the cheapest actions, `"single_action"` one of
            them, and `"max_advantage"` lowers the expected cost. Spaces other than `Discrete` have
            one right action: a `Box` learns it by squared error, and others by cross-entropy.
        batch_size: Shared equally among the problems that have data, each share rounded up.
        rollouts_per_epoch: The episodes that are played on each problem. `None` is 25, or fewer
            to make about 75 in all.
        batches_per_epoch: The updates of an epoch.
        l1, l2, group_lasso: The coefficient of each penalty on the weights.
        learning_rate_steps: `(epoch, rate)` pairs. Epochs count from 0, over all `fit` calls.
        hidden_units: The widths of the default network's hidden layers.
        encoder, add_ons, augment, mask_key: As in `Agent`.
        seed: As in `Agent`.

    Examples:
        >>> problem = kn.Problem("CartPole-v1", lambda state, info: int(state[2] + state[3] > 0))
        >>> agent = kn.agents.Imitation(batches_per_epoch=50, seed=0)
        >>> agent.fit([problem], epochs=1, verbose=0).history["step"]
        [50]
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        objective: str = "any_good_action",  # It accepts any of several equally good actions.
        batch_size: int = 64,  # The ASNets papers' value.
        rollouts_per_epoch: int | None = None,
        batches_per_epoch: int = 300,  # The first paper's value.
        l1: float = 0.0,
        l2: float = 0.0,
        group_lasso: float = 0.0,
        learning_rate_steps: Sequence[tuple[int, float]] | None = None,
        encoder: EncoderChoice = None,
        hidden_units: int | Sequence[int] | None = None,
        add_ons: Sequence[AddOn] | None = None,
        augment: bool | str = "auto",
        mask_key: str | None = "auto",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            network,
            batch_size=batch_size,
            rollouts_per_epoch=rollouts_per_epoch,
            batches_per_epoch=batches_per_epoch,
            learning_rate_steps=learning_rate_steps,
            encoder=encoder,
            hidden_units=hidden_units,
            add_ons=add_ons,
            augment=augment,
            mask_key=mask_key,
            seed=seed,
            name=name,
        )
        self.add_settings(
            objective=checks.choice("objective", objective, list(_OBJECTIVES)),
            l1=checks.number("l1", l1),
            l2=checks.number("l2", l2),
            group_lasso=checks.number("group_lasso", group_lasso),
        )

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = spaces.actions
        size = actions.policy_size

        def default() -> keras.Model:
            inputs, x = builder.observe()
            x = builder.hidden_layers(x)
            # A start near the uniform policy lets the first rollouts see the most states.
            x = builder.dense(size, gain=0.01)(x)
            return keras.Model(inputs, x, name="policy_network")

        network = self.resolve_setting("network", default)
        require_policy(network, self.add_network("network", network), actions)
        self._distribution = actions.imitation_distribution()
        self._has_costs = actions.discrete

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return self._distribution.decide(outputs, mask)

    def make_sampler(self) -> Strategy | None:
        if not self._distribution.is_random:
            return None
        return PolicySampling(self._distribution)

    def default_exploration(self) -> list[Strategy]:
        return [LayerNoise()]

    def objectives(self) -> list[Objective]:
        return [Objective("imitation", self._loss)]

    def _loss(self, groups: list[Labelled], step: Step) -> dict[str, Tensor]:
        outputs = self._outputs([group.inputs for group in groups], step)
        errors = [self._errors(own, group) for own, group in zip(outputs, groups, strict=True)]
        terms = {"imitation_loss": tf.reduce_mean(tf.concat(errors, axis=0))}
        for name, penalty in PENALTIES.items():
            coefficient = getattr(self, name)
            value = coefficient * penalty(self.network) if coefficient else 0.0
            terms[f"{name}_penalty"] = tf.cast(value, errors[0].dtype)
        return {"loss": tf.add_n(list(terms.values()))} | terms

    def _outputs(self, batches: list[Tensor], step: Step) -> list[Tensor]:
        """Runs the network on each group's batch, with the same noise for all."""
        run = functools.partial(step.call, "network", training=True, noise=step.noise("network"))
        if not getattr(self.network, "takes_lists", False):
            return [run(batch) for batch in batches]
        # Such a network takes several batches in one pass, if they are equally long.
        lengths = {keras.tree.flatten(batch)[0].shape[0] for batch in batches}
        if len(lengths) == 1:
            return run(batches)
        return [run([batch])[0] for batch in batches]

    def _errors(self, outputs: Tensor, group: Labelled) -> Tensor:
        """Returns the loss of each example."""
        mask = group.action_mask
        if self._has_costs:
            return _OBJECTIVES[self.objective](outputs, group.costs, mask, group.dead_end_cost)
        return self._distribution.imitation_loss(outputs, group, mask)
