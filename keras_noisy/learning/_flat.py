"""Lets a burst keep many small weights in one vector.

Under XLA, a small network's update is spent on starting kernels, and Adam with a target network
starts four for each weight. On one vector they are four in all, which also compile faster. The
variables remain the truth: a burst reads them at its start, and writes them at its end.
"""

import math
from collections.abc import Sequence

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
_BY_WEIGHT = "clipnorm", "weight_decay", "shrinkage", "use_ema", "gradient_accumulation_steps"
# Past this mean size of a weight, the copying costs more than the kernels that it saves.
_MOST_MEAN_SIZE = 8192


class _Vector:
    """A working copy of `variables`, end to end. `copy` is a variable to hold it, if one exists."""

    def __init__(
        self, variables: Sequence[keras.Variable], copy: keras.Variable | None = None
    ) -> None:
        self.variables = variables
        self._sizes = [math.prod(variable.shape) for variable in variables]
        if copy is None:
            copy = keras.Variable("zeros", (sum(self._sizes),), "float32", name="flat")
        self.copy = copy

    def load(self) -> None:
        self.copy.assign(flatten([variable.value for variable in self.variables], tf.float32))

    def pieces(self) -> dict[int, tf.Tensor]:
        """Returns the stretch of each variable, by its `id`."""
        pieces = tf.split(self.copy.value, self._sizes)
        return dict(zip(map(id, self.variables), pieces, strict=True))

    def store(self) -> None:
        for variable, piece in zip(self.variables, self.pieces().values(), strict=True):
            variable.value.assign(tf.reshape(piece, variable.shape), read_value=False)


class FlatWeights:
    """The trained weights, their optimizer slots and their targets, as a few vectors.

    Attributes:
        copies: The variables that hold the vectors.
        covered: The `id` of each variable that a vector stands for.
    """

    def __init__(self, networks: Networks, optimizers: Optimizers) -> None:
        self._networks = networks
        self._optimizers = optimizers
        self._weights = {name: _Vector(own) for name, own in optimizers.trained.items()}
        self._vectors = list(self._weights.values())
        # Each objective gets an optimizer for its vector, whose slots stand for the real ones.
        self._vector_optimizers = {name: optimizers.copy_for(name) for name in self._weights}
        for name, optimizer in self._vector_optimizers.items():
            optimizer.build([self._weights[name].copy])
            for slot in optimizer.variables:
                if slot.ndim:
                    real_slots = optimizers.slots(name, ending=slot.name.rpartition("flat")[2])
                    self._vectors.append(_Vector(real_slots, copy=slot))
        trained = {id(variable) for own in optimizers.trained.values() for variable in own}
        self._targets: dict[str, _Vector] = {}
        for name in networks.targets:
            pairs = networks.target_pairs(name)
            targets = [target for target, online in pairs if id(online) in trained]
            if targets:
                self._targets[name] = _Vector(targets)
        self._vectors += self._targets.values()
        self.copies = [vector.copy for vector in self._vectors]
        self.covered = {id(variable) for vector in self._vectors for variable in vector.variables}

    @staticmethod
    def suits(optimizers: Optimizers, written: set[int]) -> bool:
        """Whether the results would be the same. `written` has the handles that losses write."""
        groups = optimizers.trained.values()
        trained = [variable for own in groups for variable in own]
        return (
            type(optimizers.shown) in _ENTRYWISE
            and not any(getattr(optimizers.shown, name, None) for name in _BY_WEIGHT)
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
        for name, optimizer in self._vector_optimizers.items():
            optimizer.iterations.assign(self._optimizers[name].iterations)

    def store(self) -> None:
        for vector in self._vectors:
            vector.store()

    def show_all(self) -> None:
        """Writes the weights and the targets to the variables, where the models read them.

        No update reads what an earlier one wrote there, so XLA turns these writes into slices.
        """
        for vector in (*self._weights.values(), *self._targets.values()):
            vector.store()

    def show_to_later_objectives(self, objective: str) -> None:
        """As `show_all`, for the weights that an objective has just changed."""
        if objective != list(self._weights)[-1]:
            self._weights[objective].store()

    def step_optimizer(self, objective: str, gradients: list[tf.Tensor]) -> None:
        joined = flatten(gradients, tf.float32)
        self._vector_optimizers[objective].apply([joined], [self._weights[objective].copy])
        self._optimizers[objective].iterations.assign_add(1)

    def target_pairs(self, network: str) -> list[tuple[keras.Variable, tf.Tensor]]:
        """As `Networks.target_pairs`, with one pair of vectors for all the trained weights."""
        pairs = self._networks.target_pairs(network)
        apart = [(target, online) for target, online in pairs if id(target) not in self.covered]
        if network not in self._targets:
            return apart
        pieces: dict[int, tf.Tensor] = {}
        for vector in self._weights.values():
            pieces |= vector.pieces()
        joined = [pieces[id(online)] for target, online in pairs if id(target) in self.covered]
        return [*apart, (self._targets[network].copy, tf.concat(joined, 0))]
