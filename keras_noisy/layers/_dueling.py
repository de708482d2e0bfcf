"""The dueling Q head."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.layers._arguments import Activation, Regularizer
from keras_noisy.layers._head import Head
from keras_noisy.layers._noisy import Shape, Tensor


@register
class DuelingHead(Head):
    """Q-values from a state-value stream and an advantage stream (Wang et al., 2016).

    `Q = V + A - mean(A)`, or `- max(A)`, over the actions. Inputs are `(batch, ..., features)`.
    Outputs are `(batch, ..., num_actions)`, with a last axis of `num_atoms` if that is given.

    Args:
        num_actions: Number of discrete actions. A list has the number of choices of each of several
            decisions. They share the value, each has an advantage stream of its own, and their
            Q-values lie one after another on the axis of the actions.
        hidden_units: If given, each stream has its own hidden layer of this width.
        activation: Activation of those hidden layers.
        aggregation: `"mean"` or `"max"`.
        num_atoms: Outputs for each action, for a distributional agent. No softmax is applied.
        noisy: Whether the sub-layers are `NoisyDense`. They are named `value` and `advantage`,
            and `value_hidden` and `advantage_hidden`.
        sigma0: As in `NoisyDense`.
        kernel_regularizer: Regularizer of every sub-layer's kernel.
        seed: Seeds the initial weights and the noise.
        **kwargs: `factorized`, `per_sample` and `sigma_regularizer`, and `Layer`'s arguments.

    Examples:
        >>> head = kn.layers.DuelingHead(3, noisy=True)
        >>> tuple(head(np.ones((2, 8))).shape)
        (2, 3)
    """

    def __init__(
        self,
        num_actions: int | Sequence[int],
        *,
        hidden_units: int | None = None,
        activation: Activation = "relu",
        aggregation: str = "mean",
        num_atoms: int | None = None,
        noisy: bool = False,
        sigma0: float | None = None,
        kernel_regularizer: Regularizer = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            noisy=noisy, sigma0=sigma0, kernel_regularizer=kernel_regularizer, seed=seed, **kwargs
        )
        self.num_actions = _checked_actions(num_actions)
        self._choices = tuple(np.ravel(self.num_actions).tolist())
        self.hidden_units = checks.optional_integer("hidden_units", hidden_units)
        self.activation = keras.activations.get(activation)
        self.aggregation = checks.choice("aggregation", aggregation, ("mean", "max"))
        self.num_atoms = checks.optional_integer("num_atoms", num_atoms)
        if aggregation == "max" and num_atoms is not None:
            raise ValueError(
                'With `num_atoms`, use aggregation="mean": a maximum taken atom by atom belongs '
                'to no action. Received: aggregation="max"'
            )
        self.input_spec = keras.InputSpec(min_ndim=2)

    def build(self, input_shape: Shape) -> None:
        if self.hidden_units:
            units = self.hidden_units
            self.value_hidden = self._dense("value_hidden", input_shape, units, self.activation)
            self.advantage_hidden = self._dense(
                "advantage_hidden", input_shape, units, self.activation
            )
            input_shape = (*input_shape[:-1], self.hidden_units)
        atoms = self.num_atoms or 1
        self.value = self._dense("value", input_shape, atoms)
        self.advantage = self._dense("advantage", input_shape, sum(self._choices) * atoms)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        value = inputs
        advantage = inputs
        if self.hidden_units:
            value = self.value_hidden(value, training=training)
            advantage = self.advantage_hidden(advantage, training=training)
        value = self.value(value, training=training)
        advantage = self.advantage(advantage, training=training)
        axis = -1
        if self.num_atoms:
            axis = -2
            value = ops.expand_dims(value, axis)
            leading = (-1, *ops.shape(inputs)[1:-1])
            advantage = ops.reshape(advantage, (*leading, sum(self._choices), self.num_atoms))
        if len(self._choices) == 1:
            return value + self._centred(advantage, axis)
        return value + self._centred_by_decision(advantage, axis)

    def _centred(self, advantage: Tensor, axis: int) -> Tensor:
        centre = ops.mean if self.aggregation == "mean" else ops.max
        return advantage - centre(advantage, axis=axis, keepdims=True)

    def _centred_by_decision(self, advantage: Tensor, axis: int) -> Tensor:
        """Decisions in a row with as many choices are centred together, which takes fewer ops."""
        leading = (-1, *ops.shape(advantage)[1:axis])
        atoms = (self.num_atoms,) if self.num_atoms else ()
        pieces = []
        start = 0
        for choices, alike in itertools.groupby(self._choices):
            decisions = len(list(alike))
            columns = slice(start, start + decisions * choices)
            piece = advantage[..., columns, :] if atoms else advantage[..., columns]
            piece = self._centred(ops.reshape(piece, (*leading, decisions, choices, *atoms)), axis)
            pieces.append(ops.reshape(piece, (*leading, decisions * choices, *atoms)))
            start = columns.stop
        return pieces[0] if len(pieces) == 1 else ops.concatenate(pieces, axis)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        atoms = (self.num_atoms,) if self.num_atoms else ()
        return (*input_shape[:-1], sum(self._choices), *atoms)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_actions": self.num_actions,
            "hidden_units": self.hidden_units,
            "activation": keras.activations.serialize(self.activation),
            "aggregation": self.aggregation,
            "num_atoms": self.num_atoms,
        }


def _checked_actions(given: Any) -> int | tuple[int, ...]:
    if not np.ndim(given):
        return checks.integer("num_actions", given)
    if not len(given):
        raise ValueError(f"`num_actions` must list at least one decision. Received: {given!r}")
    return tuple(checks.integer("num_actions", count) for count in given)
