"""Conservative Q-learning, as an addition to any loss of a discrete Q-network."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_noisy import losses
from keras_noisy.actions import OneDecision
from keras_noisy.agents._td_loss import TDLoss
from keras_noisy.replay import Transition

Tensor = Any


def conservative(
    td: TDLoss, weight: float, decisions: OneDecision, to_values: Callable[[Any], Tensor]
) -> TDLoss:
    """Adds `weight` times the CQL penalty. `to_values` gives Q-values in the units of a loss."""

    def values_of(outputs: Tensor) -> Tensor:
        values = to_values(outputs)
        return ops.mean(values, 2) if len(values.shape) == 3 else values  # A posterior's draws.

    def penalty(batch: Transition, outputs: Tensor) -> Tensor:
        values = values_of(outputs)
        mask = decisions.mask_rows(batch.action_mask, like=values)
        action = decisions.action_rows(batch.action)
        return decisions.mean(losses.conservative_penalty(decisions.rows(values), action, mask))

    def compute_loss(
        batch: Transition, online: Any, target: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        loss, priority = td.compute_loss(batch, online, target)
        return loss + weight * penalty(batch, online.outputs), priority

    def compute_logs(batch: Transition, outputs: Tensor) -> dict[str, Tensor]:
        mean_penalty = ops.mean(penalty(batch, outputs))
        return td.compute_logs(batch, outputs) | {"conservative_penalty": mean_penalty}

    def value_logs(batch: Transition, outputs: Tensor) -> dict[str, Tensor]:
        values = values_of(outputs)
        best = decisions.best(values, batch.action_mask)
        return {
            "q_value": ops.mean(decisions.value_of(values, batch.action)),
            "policy_q_value": ops.mean(decisions.value_of(values, best)),
        }

    return dataclasses.replace(
        td, compute_loss=compute_loss, compute_logs=compute_logs, value_logs=value_logs
    )
