"""Draws minibatches in which every problem has an equal share, and scores them."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_noisy import losses
from keras_noisy.agents._imitation._dataset import Examples
from keras_noisy.agents._policy import widen
from keras_noisy.envs._spaces import MASK
from keras_noisy.runtime._burst import Arrays, Tensors

if TYPE_CHECKING:
    from keras_noisy.agents._imitation._agent import Imitation

_BURST_BYTES = 32_000_000


def _single_action_loss(logits: Any, costs: Any, mask: Any, dead_end_cost: Any) -> Any:
    return losses.single_action_loss(logits, losses.best_action(-costs, mask), mask)


OBJECTIVES: dict[str, Any] = {
    "any_good_action": losses.any_good_action_loss,
    "single_action": _single_action_loss,
    "max_advantage": losses.max_advantage_loss,
}


class Batches:
    """The minibatches of some problems that all have data.

    Problems of one layout form a group, which goes through the network in one pass. A group's
    inputs are named `GROUP.POLICY/FIELD`, with the number of the agent's policy for its sizes.

    Attributes:
        shared: What is the same in every update: the fixed parts of the observations.
        length: How many updates make a burst.
    """

    def __init__(self, agent: "Imitation", data: Iterable[Examples]) -> None:
        data = list(data)
        self._noise_layout = agent._policy.noise_layout
        self._share = math.ceil(agent.batch_size / len(data))
        by_layout: dict[Any, list[Examples]] = {}
        for examples in data:
            by_layout.setdefault(examples.layout, []).append(examples)
        self._groups: dict[str, list[Examples]] = {}
        self.shared: Arrays = {}
        for index, group in enumerate(by_layout.values()):
            policy = agent._policy_of(group[0].spaces)
            prefix = f"{index}.{list(agent._policies.values()).index(policy)}"
            self._groups[prefix] = group
            self.shared |= {f"{prefix}/{field}": x[None] for field, x in group[0].fixed.items()}
        self.length = agent._burst_length()
        if agent.steps_per_execution == "auto":
            size = self._share * sum(x.row.itemsize for x in data) + 4 * self._noise_layout.size
            self.length = max(1, min(self.length, _BURST_BYTES // size))

    def draw(self, rng: np.random.Generator, count: int) -> Arrays:
        """Returns the inputs of `count` updates."""
        inputs: Arrays = {}
        for prefix, group in self._groups.items():
            rows = np.concatenate([x.draw(rng, (count, self._share)) for x in group], axis=1)
            inputs |= {f"{prefix}/{name}": rows[name] for name in rows.dtype.names or ()}
        if self._noise_layout.size:
            inputs["noise"] = self._noise_layout.draw(rng, count)[:, None]
        return inputs


def score(agent: "Imitation", inputs: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean objective of one update's inputs, and the network's regularizer losses."""
    groups: dict[str, Tensors] = {}
    for name, tensor in inputs.items():
        if "/" in name:
            prefix, field = name.split("/")
            groups.setdefault(prefix, {})[field] = tensor
    network, encoded = agent.network, []
    for prefix, fields in groups.items():
        policy = list(agent._policies.values())[int(prefix.partition(".")[2])]
        rows, names = fields["costs"].shape[0], policy.spaces.fields[: len(policy.spaces.leaves)]
        leaves = [tf.broadcast_to(fields[name], (rows, *fields[name].shape[1:])) for name in names]
        encoded.append(policy.encode(leaves))
    alike = len({fields["costs"].shape[0] for fields in groups.values()}) == 1
    together = len(groups) > 1 and alike and getattr(network, "_takes_lists", False)
    outputs: list[tf.Tensor] = []
    regularizers = []
    for batch in [encoded] if together else encoded:
        with agent._policy.noise_layout.supplying(inputs.get("noise")):
            logits = widen(network(batch, training=True))
        outputs += logits if together else [logits]
        dtype = outputs[0].dtype
        parts = [tf.cast(tf.reduce_sum(part), dtype) for part in network.losses]
        regularizers.append(sum(parts, tf.zeros((), dtype)))
    values = [
        OBJECTIVES[agent.objective](logits, x["costs"], x.get(MASK), x["dead_end_cost"])
        for logits, x in zip(outputs, groups.values(), strict=True)
    ]
    # Each pass reports the weights' regularizers again, and the mean counts them once.
    return tf.reduce_mean(tf.concat(values, 0)), tf.reduce_mean(regularizers)
