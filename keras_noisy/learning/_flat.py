"""Lets a burst keep many small weights in one vector.

Under XLA, a small network's update is spent on starting kernels, and Adam with a target network
starts four for each weight. On one vector they are four in all, which also compile faster. The
variables remain the truth: a burst reads them at its start, and writes them at its end.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers as stock

from keras_noisy.learning._decaying_adam import DecayingAdam
from keras_noisy.learning._optimizers import Optimizers
from keras_noisy.networks import Networks
from keras_noisy.runtime import flatten

# These optimizers are elementwise, so one flat vector gives the same result as separate weights.
_ENTRYWISE = DecayingAdam, stock.Adam, stock.RMSprop, stock.SGD
# Settings that look at each weight as a whole, or keep further state.
_BY_WEIGHT = "clipnorm", "weight_decay", "use_ema", "gradient_accumulation_steps"
# Past this mean size of a weight, the copying costs more than the kernels that it saves.
_MOST_MEAN_SIZE = 8192


class _Vector:
    """A working copy of `variables`, end to end."""

    def __init__(self, variables: Sequence[keras.Variable], copy: Any = None) -> None:
        self.variables, self._sizes = variables, [math.prod(v.shape) for v in variables]
        shape = (sum(self._sizes),)
        self.copy = keras.Variable("zeros", shape, "float32", name="flat") if copy is None else copy

    def load(self) -> None:
        self.copy.assign(flatten([v.value for v in self.variables], tf.float32))

    def pieces(self) -> dict[int, tf.Tensor]:
        pieces = tf.split(self.copy.value, self._sizes)
        return dict(zip(map(id, self.variables), pieces, strict=True))

    def store(self) -> None:
        for variable, piece in zip(self.variables, self.pieces().values(), strict=True):
            variable.value.assign(tf.reshape(piece, variable.shape), read_value=False)


class FlatWeights:
    """The trained weights, their optimizer slots and their targets, as a few vectors.

    Attributes:
        copies: The vectors, and whatever else it alone writes.
        covered: The `id` of each variable that a vector stands for.
    """

    def __init__(self, networks: Networks, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._weights = {name: _Vector(own) for name, own in optimizers.trained.items()}
        self._twins = {name: optimizers.copy_for(name) for name in self._weights}
        self._vectors = list(self._weights.values())
        for name, twin in self._twins.items():
            twin.build([self._weights[name].copy])
            for slot in (v for v in twin.variables if v.ndim):
                own = optimizers.slots(name, ending=slot.name.rpartition("flat")[2])
                self._vectors.append(_Vector(own, slot))
        trained = {id(v) for own in optimizers.trained.values() for v in own}
        self._targets: dict[str, tuple[_Vector, list[int]]] = {}
        for name in networks.targets:
            if pairs := [x for x in networks.target_pairs(name) if id(x[1]) in trained]:
                slow, fast = zip(*pairs, strict=True)
                self._targets[name] = _Vector(slow), list(map(id, fast))
        self._vectors += [vector for vector, _ in self._targets.values()]
        self.copies = [vector.copy for vector in self._vectors]
        self.covered = {id(v) for vector in self._vectors for v in vector.variables}

    @staticmethod
    def suits(optimizers: Optimizers, written: set[int]) -> bool:
        """Whether the results would be the same. `written` has the handles that losses write."""
        shown, groups = optimizers.shown, optimizers.trained.values()
        trained = [v for own in groups for v in own]
        return (
            type(shown) in _ENTRYWISE
            and not any(getattr(shown, name) for name in _BY_WEIGHT)
            and optimizers.can_copy()
            and all(groups)
            and len(set(map(id, trained))) == len(trained)
            and all(v.dtype == "float32" and v.constraint is None for v in trained)
            and not any(v.overwrite_with_gradient for v in trained)
            and not any(id(v.value.handle) in written for v in trained)
            and sum(math.prod(v.shape) for v in trained) <= _MOST_MEAN_SIZE * len(trained)
        )

    def load(self) -> None:
        for vector in self._vectors:
            vector.load()
        for name, twin in self._twins.items():
            twin.iterations.assign(self._optimizers[name].iterations)

    def store(self) -> None:
        for vector in self._vectors:
            vector.store()

    def show(self, objective: str | None = None) -> None:
        """Writes an objective's weights, or else all and the targets, to where models read them.

        No update reads what an earlier one wrote there, so XLA turns these writes into slices.
        """
        every = [*self._weights.values(), *(vector for vector, _ in self._targets.values())]
        for vector in every if objective is None else [self._weights[objective]]:
            vector.store()

    def descend(self, objective: str, gradients: list[tf.Tensor]) -> None:
        joined = flatten(gradients, tf.float32)
        self._twins[objective].apply([joined], [self._weights[objective].copy])
        self._optimizers[objective].iterations.assign_add(1)

    def move_target(self, network: str, rate: tf.Tensor) -> None:
        if network in self._targets:
            slow, sources = self._targets[network]
            pieces = {k: x for own in self._weights.values() for k, x in own.pieces().items()}
            fast = tf.concat([pieces[source] for source in sources], 0)
            slow.copy.assign((1 - rate) * slow.copy.value + rate * fast)
