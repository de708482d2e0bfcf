"""A network's way from a raw observation to its greedy action."""

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_noisy.envs import View
from keras_noisy.exploration import Traits
from keras_noisy.layers import NoiseLayout, NoisyLayer, layers_by_path, own_weights
from keras_noisy.networks import Network
from keras_noisy.runtime import (
    CompileOptions,
    FastFunction,
    Mode,
    Snapshot,
    WeightsVersion,
    as_tensors,
    beside,
    compiling,
    on_arrays,
    trace,
)
from keras_noisy.scaling import Folds, Scaling

Tensor = Any
#: A network's outputs: a tensor, or a nest of them.
Outputs = Any
#: Takes a network's outputs and a mask, and returns "action" and whatever exploration needs.
Decide = Callable[[Outputs, Tensor | None], dict[str, Tensor]]

_NORMALIZATIONS = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
)


_TRACING = threading.RLock()


class Variant(NamedTuple):
    """Which arguments a policy function takes, for how many rows.

    Their order is: the leaves, the mask, a recurrent state, the noise, and one perturbation.
    A `lagging` one reads the weights that `copy_weights` saw. One that `explores` runs a user's
    network as an update does: in scaled units, and shielded from wild readings.
    """

    rows: int
    masked: bool
    noisy: bool = False
    perturbed: bool = False
    lagging: bool = False
    explores: bool = False


@dataclasses.dataclass(eq=False, kw_only=True)
class Policy:
    """Makes fast functions of a network and its algorithm's `decide`.

    Args:
        network: The network that acts.
        decide: The algorithm's hook.
        scaling: Knows the units of the network's weights and outputs.
        snapshot: Holds the weights that all those read.
        options: Say how the policy runs where NumPy cannot run it.
        stand_ins: Pairs of a weight and a variable that is read in its place.

    Attributes:
        names: What the results of its functions are called. "action" comes first.
    """

    network: Network
    decide: Decide
    scaling: Scaling
    snapshot: Snapshot
    options: CompileOptions
    stand_ins: Sequence[tuple[keras.Variable, tf.Variable]] = ()

    def __post_init__(self) -> None:
        self.spaces = self.network.spaces
        self.recurrent = self.network.recurrent is not None
        self.noise_layout = NoiseLayout(self.network.model)
        self._perturbable = _perturbable_weights(self.network.model)
        self.perturbation_size = sum(math.prod(weight.shape) for weight in self._perturbable)
        self._folds = self.scaling.folds.within(self.network.model)
        self._functions: dict[tuple[Variant, Mode], FastFunction] = {}
        self._copies: list[tf.Variable] = []
        self._write_copies: Callable[[], object] | None = None
        decided = self.decide(self.network.example_outputs, None)
        wanted = (2, *self.spaces.actions.shape)
        shapes = keras.tree.map_structure(np.shape, decided)
        if not isinstance(shapes, dict) or shapes.get("action") != wanted:
            raise ValueError(
                f'For two observations, `decide` must return a dict whose "action" has shape '
                f"{wanted}, as {self.spaces.actions.space} needs. Received: shapes {shapes}"
            )
        self.names = list(dict.fromkeys(["action", *decided]))

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process makes its own traces."""
        return vars(self) | {"_functions": {}, "_copies": [], "_write_copies": None}

    @property
    def traits(self) -> Traits:
        return Traits(
            actions=self.spaces.actions,
            outputs=self.names,
            noisy_layers=self.noise_layout.size > 0,
            leaves=self.spaces.leaves,
        )

    def predict(
        self, observations: object, batch_size: int, convert: Callable[[Outputs], Outputs]
    ) -> Outputs:
        """Returns `convert` of the clean outputs, for a user's batch of steps or of sequences."""
        view = self.spaces.checked(observations, axes=1 + self.recurrent)
        pieces = []
        for start in range(0, max(1, len(view[0])), batch_size):
            with beside(self.snapshot.source):
                leaves = as_tensors([x[start : start + batch_size] for x in view])
                outputs, _ = self.network.run(self.network.encode(leaves), training=False, noise={})
                pieces.append(convert(self.scaling.returns.for_user(outputs)))
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *pieces)

    def decide_on(
        self, arguments: View, sizes: tuple[int, ...] = (1, 8, 64), lagging: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns what `decide` gives with no noise, for any number of rows of a view and a state.

        A batch is cut and padded to one of `sizes`, so that few functions are traced.
        """
        count = len(arguments[0])
        masked = len(arguments) > len(self.spaces.leaves) + self.recurrent
        rows = next((size for size in sizes if size >= count), sizes[-1])
        call = self.function(Variant(rows=rows, masked=masked, lagging=lagging)).call
        if count == rows:
            return dict(zip(self.names, call(*arguments), strict=False))
        if not count:  # A made-up row gives the results their shapes.
            _, arguments = self.graph(Variant(rows=1, masked=masked))
        pieces = [
            call(*(x.take(np.arange(start, start + rows), 0, mode="wrap") for x in arguments))
            for start in range(0, max(1, count), rows)
        ]
        return {
            name: np.concatenate([np.atleast_1d(piece[place]) for piece in pieces])[:count]
            for place, name in enumerate(self.names)
        }

    def step(self, arguments: View) -> tuple[np.ndarray, np.ndarray]:
        """Returns a recurrent policy's greedy action and its next state, for one row."""
        variant = Variant(rows=1, masked=self.spaces.mask_key is not None)
        results = self.function(variant).call(*arguments)
        require_defined(results)
        return self.spaces.actions.clip(results[0]), results[-1]

    def probabilities(self, view: View) -> np.ndarray:
        """Returns the softmax of the "logits", for each entry of a `MultiDiscrete` in turn."""
        results = self.decide_on(view)
        require_defined(list(results.values()))
        return self.spaces.actions.probabilities(results["logits"])

    def try_on(self, view: View, perturbation: np.ndarray | None) -> dict[str, np.ndarray]:
        """Returns what `decide` gives from a zero state, with or without a perturbation."""
        rows = len(view[0])
        arguments = list(view)
        if self.recurrent:
            arguments.append(np.zeros((rows, self.network.state_size), np.float32))
        if perturbation is not None:
            arguments.append(perturbation)
        masked = self.spaces.mask_key is not None
        variant = Variant(rows=rows, masked=masked, perturbed=perturbation is not None)
        return dict(zip(self.names, self.function(variant).call(*arguments), strict=False))

    def function(self, variant: Variant) -> FastFunction:
        """Returns a function of NumPy arrays, which gives those of `names` and any next state."""
        mode = self.options.mode
        explores = variant.explores or variant.noisy or variant.perturbed
        variant = variant._replace(explores=explores and bool(self._folds))
        key = variant, mode
        if key not in self._functions:
            with _TRACING, compiling():
                if key not in self._functions:  # Another thread may have made it meanwhile.
                    body, examples = self.graph(variant)
                    self._functions[key] = FastFunction(
                        body,
                        examples,
                        snapshot=self.snapshot,
                        fallback=mode,
                        held=variant.noisy + variant.perturbed,
                    )
        return self._functions[key]

    def copy_weights(self) -> None:
        """Lets a compiled policy go on acting while a burst changes the variables."""

        def write_copies() -> list[Tensor]:
            for own, weight in zip(self._copies, self.snapshot.source, strict=True):
                own.assign(weight.value, read_value=False)
            return [tf.constant(True)]

        if self._write_copies is None:
            weights = self.snapshot.source
            with beside(weights):
                self._copies = [tf.Variable(x.value, trainable=False) for x in weights]
            self._write_copies = on_arrays(trace(write_copies, []))
        self._write_copies()

    def with_own_weights(self) -> "Policy":
        """Returns a like policy whose `snapshot.source` are copies, which training leaves alone."""
        weights = self.snapshot.source
        with beside(weights):
            copies = [keras.Variable(x.numpy(), dtype=x.dtype, trainable=False) for x in weights]
        return dataclasses.replace(
            self,
            snapshot=Snapshot(copies, WeightsVersion()),
            stand_ins=[(weight, own.value) for weight, own in zip(weights, copies, strict=True)],
        )

    def forget_functions(self) -> None:
        self._functions.clear()

    def graph(self, variant: Variant) -> tuple[Callable[..., list[Tensor]], list[np.ndarray]]:
        """Returns the function of tensors, and typical arguments for it."""
        rows = variant.rows
        rng = np.random.default_rng(0)
        extras: dict[str, np.ndarray] = {}
        if variant.masked:
            extras["mask"] = rng.random((rows, self.spaces.actions.size)) < 0.8
        if self.recurrent:
            extras["state"] = rng.random((rows, self.network.state_size), np.float32)
        if variant.noisy:
            extras["noise"] = self.noise_layout.draw(rng, rows)
        if variant.perturbed:
            extras["perturbation"] = rng.random((1, self.perturbation_size), np.float32) / 100
        leaves = len(self.spaces.leaves)
        returns = self.scaling.returns

        def body(*arguments: Tensor) -> list[Tensor]:
            given = dict(zip(extras, arguments[leaves:], strict=True))
            # These lists hold pairs of a weight and the value that is read in its place.
            lagging = list(self.stand_ins)
            perturbed = []
            folds = self._folds if variant.explores else Folds([], [])
            if variant.lagging:
                lagging = list(zip(self.snapshot.source, self._copies, strict=True))
            with keras.StatelessScope(lagging):
                scaled = list(folds.scaled_weights().values())
            if variant.perturbed:
                with keras.StatelessScope(lagging + scaled):
                    perturbed = self._perturbed(given["perturbation"])
            with (
                keras.StatelessScope(lagging + scaled + perturbed),
                self.noise_layout.supplying(given.get("noise")),
                folds.reading_scaled_weights(),
                returns.in_policy(),
            ):
                outputs, state = self.network.forward(arguments[:leaves], given.get("state"))
            with keras.StatelessScope(lagging):
                decided = self.decide(returns.for_policy(outputs), given.get("mask"))
            results = [decided[name] for name in self.names]
            if self.recurrent:
                results.append(state)
            return results

        return body, [*self.spaces.example(rows), *extras.values()]

    def _perturbed(self, perturbation: Tensor) -> list[tuple[keras.Variable, Tensor]]:
        pairs = []
        start = 0
        for weight in self._perturbable:
            end = start + math.prod(weight.shape)
            offset = ops.cast(ops.reshape(perturbation[0, start:end], weight.shape), weight.dtype)
            pairs.append((weight, weight.value + offset))
            start = end
        return pairs


def require_defined(results: Sequence[np.ndarray]) -> None:
    """Refuses a policy's results, the action first, if no action follows from them."""
    floats = [result for result in results if result.dtype.kind == "f"]
    if any(np.isnan(result).any() for result in floats) or np.isinf(results[0]).any():
        raise FloatingPointError(
            "The network's outputs are not finite for this observation, so there is no action. "
            "Look for a logarithm, a root or a division in the network, and check its weights."
        )


def _perturbable_weights(network: keras.Model) -> list[keras.Variable]:
    fixed: set[int] = set()
    for layer in layers_by_path(network).values():
        if isinstance(layer, _NORMALIZATIONS):
            fixed.update(map(id, own_weights(layer)))
        elif isinstance(layer, NoisyLayer) and layer.built:
            fixed.update(id(sigma) for _, sigma in layer.means_and_sigmas().values())
    return [weight for weight in network.trainable_weights if id(weight) not in fixed]
