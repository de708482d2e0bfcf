"""Keeps the scale of an output that estimates returns up to date, and moves its weights along."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.layers import OutputUnits, ReturnScale
from keras_noisy.networks import Network
from keras_noisy.scaling import _moves as moves
from keras_noisy.scaling import _probe as probe
from keras_noisy.scaling._affine import Affine, Counterparts, Values, assign, with_counterparts
from keras_noisy.scaling._intercept import intercepting
from keras_noisy.scaling._moves import Phase
from keras_noisy.scaling._probe import Codes, Writers

#: Values that lie this many scales from their level have too few digits left in float32.
FAR_LEVEL = 256.0
# Once the returns are this many times smaller, the values that were learned mean nothing.
_JUMP = 16.0

#: An algorithm's `scale_outputs`.
ScaleOutputs = Callable[[Any, Any], Any]


class Move(NamedTuple):
    """The units that outputs are to have, and a loss's offset before and after the move."""

    units: OutputUnits
    old_offset: float
    offset: float


class _Change(NamedTuple):
    """What the numbers near 1 are multiplied by, and what is then added to them."""

    factor: float
    amount: float


class Output:
    """Where numbers near 1 become returns, which are `number * scale + level`.

    Attributes:
        layer: Holds the scale and the level.
        networks: Those whose outputs these are.
        is_inherited: Whether they had learned before this agent began to measure.
        gave_returns: Whether a network that has learned elsewhere gives returns, and not numbers.
    """

    gave_returns = False

    def __init__(self, layer: ReturnScale, networks: list[Network]) -> None:
        self.layer = layer
        self.networks = networks
        self.is_inherited = False

    @property
    def count(self) -> float:
        return self.layer.read().seen

    @property
    def writers(self) -> list[Writers] | None:
        """The layers that the numbers come out of, or `None` if weights cannot rescale them."""
        raise NotImplementedError

    @property
    def affines(self) -> list[Affine]:
        return [affine for writers in self.writers or () for affine in writers.affines]

    def follow(self, move: Move, phase: Phase, copies: Sequence[Counterparts]) -> bool:
        """Moves the statistics, and returns whether it wrote any weight."""
        old = self.layer.read()
        new = self._own(move.units)
        is_due = moves.is_off(old.peak, new.peak) or old.scale != new.scale or not old.seen
        is_due = is_due or abs(new.level - old.level) > new.scale or move.offset != move.old_offset
        if not is_due or (phase is Phase.KEEPING and not new.peak):
            return False
        is_learning = phase is Phase.LEARNING
        # Until a reward has come, the outputs have no units to keep.
        keeps_scale = phase is Phase.KEEPING or (is_learning and 0 < old.peak <= _JUMP * new.peak)
        # Bootstrapping finds the values' common level slowest of all. So an update starts by
        # moving it with the mean reward, which changes no action.
        follows_mean = is_learning and old.level and new.level
        if self.is_inherited:  # Its values are those of a policy that is already good.
            follows_mean = is_learning and abs(new.level - old.level) > FAR_LEVEL * new.scale
        keeps_level = keeps_scale and not follows_mean
        if keeps_scale and self.writers is None:
            if not is_learning:
                return False
            keeps_scale = False
            keeps_level = False
            if self.layer.power == 1 and new.peak < _JUMP * old.peak:
                new = new._replace(scale=float(moves.eased(old.scale, new.scale)))
        factor = old.scale / new.scale if keeps_scale else 1.0
        amount = (old.level - new.level) / new.scale if keeps_level else 0.0
        self._move(old, new, move, _Change(factor, amount), copies)
        return True

    def _own(self, units: OutputUnits) -> OutputUnits:
        return OutputUnits(*np.array(units, self.layer.variable_dtype).tolist())

    def _move(
        self,
        old: OutputUnits,
        new: OutputUnits,
        move: Move,
        change: _Change,
        copies: Sequence[Counterparts],
    ) -> None:
        raise NotImplementedError

    def _rewrite(self, factor: float, amount: float, copies: Sequence[Counterparts]) -> None:
        """Makes the writers give their outputs times `factor`, plus `amount`."""
        if factor == 1 and not amount:
            return
        values: Values = {}
        for writers in self.writers or ():
            for affine in writers.affines:
                for each in with_counterparts(affine, copies):
                    each.scale_outputs(values, factor)
                    if affine is writers.shifting and each.bias is not None:
                        each.shift_outputs(values, amount)
        assign(values)


class InsideOutput(Output):
    """A `ReturnScale` layer within a network, which so gives returns itself."""

    @functools.cached_property
    def writers(self) -> list[Writers] | None:
        if self.layer.power != 1:
            return None
        found = probe.find_writers(
            self.networks[0].model, self._inputs, lambda x, factor, amount: x * factor + amount
        )
        return None if found is None else [found]

    def _inputs(self, weights: Values) -> tf.Tensor:
        inputs = []

        def note(call: Callable[..., Any], numbers: tf.Tensor) -> tf.Tensor:
            inputs.append(numbers)
            return call(numbers)

        with intercepting([(self.layer, note)]):
            _run_on_example(self.networks[0], weights)
        return inputs[0]

    def _move(
        self,
        old: OutputUnits,
        new: OutputUnits,
        move: Move,
        change: _Change,
        copies: Sequence[Counterparts],
    ) -> None:
        if change.amount and any(writers.shifting is None for writers in self.writers or ()):
            new = new._replace(level=old.level)
        self._rewrite(change.factor, change.amount, copies)
        for layer in (self.layer, *(x[id(self.layer)] for x in copies if id(self.layer) in x)):
            layer.write(new)


class OutsideOutput(Output):
    """The scale of networks that give scaled numbers, which the agent then multiplies.

    Their bias holds the level, but for the offset that a loss takes off.
    """

    def __init__(
        self, layer: ReturnScale, networks: list[Network], scalings: list[ScaleOutputs]
    ) -> None:
        super().__init__(layer, networks)
        self._scalings = scalings

    @functools.cached_property
    def writers(self) -> list[Writers] | None:
        found = list(map(writers_of, self.networks, self._scalings))
        return [x for x in found if x is not None] if all(found) else None

    def _move(
        self,
        old: OutputUnits,
        new: OutputUnits,
        move: Move,
        change: _Change,
        copies: Sequence[Counterparts],
    ) -> None:
        if not old.seen and self.is_inherited and self._lacks(move.offset):
            old = old._replace(level=old.level + move.offset)
            change = change._replace(amount=change.amount + move.offset / new.scale)
            move = move._replace(old_offset=move.offset)
        old_bias = (old.level - move.old_offset) / old.scale
        new_bias = (new.level - move.offset) / new.scale
        amount = change.amount + new_bias - change.factor * old_bias
        self._rewrite(*self._for_weights(change.factor, amount, old, new), copies)
        self.layer.write(new)

    def _lacks(self, offset: float) -> bool:
        """Whether weights from another agent give their values less the offset, as these will."""
        biases = [x.shifting.bias for x in self.writers or () if x.shifting is not None]
        return any(
            abs(bias.numpy().mean()) < abs(offset) / 2 for bias in biases if bias is not None
        )

    def _for_weights(
        self, factor: float, amount: float, old: OutputUnits, new: OutputUnits
    ) -> tuple[float, float]:
        """Takes a change of the scaled numbers, and returns that of the writers' outputs."""
        return factor, amount


class FoldedOutput(OutsideOutput):
    """A user's last layers, which give returns, and learn in scaled units as `FoldedInput` does."""

    gave_returns = True

    def to_scaled(self, affine: Affine, values: Values) -> None:
        affine.scale_outputs(values, 1 / self.layer.statistics[0])

    def to_raw(self, affine: Affine, values: Values) -> None:
        affine.scale_outputs(values, self.layer.statistics[0])

    def scale_result(self, outputs: tf.Tensor) -> tf.Tensor:
        """Takes what a writer gave with scaled weights, and returns what the raw ones give."""
        return outputs * tf.cast(self.layer.statistics[0], outputs.dtype)

    def _own(self, units: OutputUnits) -> OutputUnits:
        return super()._own(units._replace(scale=float(moves.nearest_power_of_two(units.scale))))

    def _for_weights(
        self, factor: float, amount: float, old: OutputUnits, new: OutputUnits
    ) -> tuple[float, float]:
        return factor * new.scale / old.scale, amount * new.scale


def writers_of(network: Network, scale_outputs: ScaleOutputs) -> Writers | None:
    """Returns the layers that a network's returns come straight out of."""

    def expected(outputs: Any, factor: float, amount: float) -> Any:
        return shifted(scale_outputs(outputs, tf.constant(factor)), amount, scale_outputs)

    return probe.find_writers(network.model, functools.partial(_run_on_example, network), expected)


def shifted(outputs: Any, amount: Any, scale_outputs: ScaleOutputs) -> Any:
    """Adds `amount` to those of the outputs that are returns: those that a scale multiplies."""
    doubled = scale_outputs(tf.nest.map_structure(tf.ones_like, outputs), tf.constant(2.0))
    return tf.nest.map_structure(
        lambda x, probed: x + tf.cast(probed == 2, x.dtype) * tf.cast(amount, x.dtype),
        outputs,
        doubled,
    )


def _run_on_example(network: Network, weights: Values) -> Any:
    """Raw made-up observations may lie far from 1, so this passes numbers near 1 in their place."""
    leaves = probe.coded_leaves(network, Codes(1), places={})
    rng = np.random.default_rng(0)
    for index, leaf in enumerate(leaves):
        if leaf.dtype.kind == "f":
            leaves[index] = rng.random(leaf.shape).astype(leaf.dtype)
    return probe.forward(network, leaves, weights)
