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
from keras_noisy.runtime import FastFunction, Snapshot, as_tensors, compiling, on_arrays, trace

Tensor = Any
#: Takes a network's outputs and a mask, and returns "action" and whatever exploration needs.
Decide = Callable[[Any, Tensor | None], dict[str, Tensor]]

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
    A `lagging` one reads the weights that `copy_weights` saw.
    """

    rows: int
    masked: bool
    noisy: bool = False
    perturbed: bool = False
    lagging: bool = False


@dataclasses.dataclass(eq=False)
class Policy:
    """Makes fast functions of a network and its algorithm's `decide`.

    Args:
        network: The network that acts.
        decide: The algorithm's.
        snapshot: Holds the weights that those two read.
        fallback: Returns how it runs where NumPy cannot run it, as `FastFunction` takes that.
        unscale: Returns the network's outputs in the environment's units.

    Attributes:
        names: What the results of its functions are called. "action" comes first.
    """

    network: Network
    decide: Decide
    snapshot: Snapshot
    fallback: Callable[[], str]
    unscale: Callable[[Any], Any]

    def __post_init__(self) -> None:
        network, decide = self.network, self.decide
        self.spaces, self.recurrent = network.spaces, network.recurrent is not None
        self.noise_layout = NoiseLayout(network.model)
        self._perturbable = _perturbable_weights(network.model)
        self.perturbation_size = sum(math.prod(weight.shape) for weight in self._perturbable)
        self._functions: dict[tuple[Variant, str], FastFunction] = {}
        self._copies: list[tf.Variable] = []
        decided, wanted = decide(network.example_outputs, None), (2, *self.spaces.actions.shape)
        shapes = keras.tree.map_structure(np.shape, decided)
        if not isinstance(shapes, dict) or shapes.get("action") != wanted:
            raise ValueError(
                f'For two observations, `decide` must return a dict whose "action" has shape '
                f"{wanted}, as {self.spaces.actions.space} needs. Received: shapes {shapes}"
            )
        self.names = list(dict.fromkeys(["action", *decided]))

    @property
    def traits(self) -> Traits:
        return Traits(self.spaces.actions, self.names, self.noise_layout.size > 0)

    def predict(self, observations: Any, batch_size: int, convert: Callable[[Any], Any]) -> Any:
        """Returns `convert` of the clean outputs, for a user's batch of steps or of sequences."""
        view, pieces = self.spaces.checked(observations, axes=1 + self.recurrent), []
        for start in range(0, max(1, len(view[0])), batch_size):
            inputs = self.network.encode(as_tensors([x[start : start + batch_size] for x in view]))
            pieces.append(convert(self.unscale(self.network.run(inputs, False, {})[0])))
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *pieces)

    def decide_on(
        self, arguments: View, sizes: tuple[int, ...] = (1, 8, 64), lagging: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns what `decide` gives with no noise, for any number of rows of a view and a state.

        A batch is cut and padded to one of `sizes`, so that few functions are traced.
        """
        count, masked = len(arguments[0]), len(arguments) > len(self.spaces.leaves) + self.recurrent
        rows = next((size for size in sizes if size >= count), sizes[-1])
        call = self.function(Variant(rows, masked, lagging=lagging)).call
        if count == rows:
            return dict(zip(self.names, call(*arguments), strict=False))
        arguments = arguments if count else self.graph(Variant(1, masked))[1]
        pieces = [
            call(*(x.take(np.arange(start, start + rows), 0, mode="wrap") for x in arguments))
            for start in range(0, max(1, count), rows)
        ]
        columns = zip(*pieces, strict=True)
        joined = (np.concatenate(list(map(np.atleast_1d, parts)))[:count] for parts in columns)
        return dict(zip(self.names, joined, strict=False))

    def probabilities(self, view: View) -> np.ndarray:
        """Returns the softmax of the "logits", for each entry of a `MultiDiscrete` in turn."""
        results = self.decide_on(view)
        require_defined(list(results.values()))
        return self.spaces.actions.probabilities(results["logits"])

    def try_on(self, view: View, perturbation: Any) -> dict[str, np.ndarray]:
        """Returns what `decide` gives from a zero state, with or without a perturbation."""
        rows, extra = len(view[0]), [] if perturbation is None else [perturbation]
        state = [np.zeros((rows, self.network.state_size), np.float32)] * self.recurrent
        variant = Variant(rows, self.spaces.mask_key is not None, perturbed=bool(extra))
        results = self.function(variant).call(*view, *state, *extra)
        return dict(zip(self.names, results, strict=False))

    def function(self, variant: Variant) -> FastFunction:
        """Returns a function of NumPy arrays, which gives those of `names` and any next state."""
        key = variant, self.fallback()
        if key not in self._functions:
            with _TRACING, compiling():
                if key not in self._functions:  # Another thread may have made it meanwhile.
                    (body, examples), held = self.graph(variant), variant.noisy + variant.perturbed
                    self._functions[key] = FastFunction(body, examples, self.snapshot, key[1], held)
        return self._functions[key]

    def copy_weights(self) -> None:
        """Lets a compiled policy go on acting while a burst changes the variables."""

        def copy() -> list[Tensor]:
            for own, weight in zip(self._copies, self.snapshot.source, strict=True):
                own.assign(weight.value, read_value=False)
            return [tf.constant(True)]

        if not self._copies:
            self._copies = [tf.Variable(x.value, trainable=False) for x in self.snapshot.source]
            self._copy = on_arrays(trace(copy, []))
        self._copy()

    def forget_functions(self) -> None:
        self._functions.clear()

    def graph(self, variant: Variant) -> tuple[Callable[..., list[Tensor]], list[np.ndarray]]:
        """Returns the function of tensors, and typical arguments for it."""
        rows, rng = variant.rows, np.random.default_rng(0)
        extras: dict[str, np.ndarray] = {}
        if variant.masked:
            extras["mask"] = rng.random((rows, self.spaces.actions.size)) < 0.8
        if self.recurrent:
            extras["state"] = rng.random((rows, self.network.state_size), np.float32)
        if variant.noisy:
            extras["noise"] = self.noise_layout.draw(rng, rows)
        if variant.perturbed:
            extras["perturbation"] = rng.random((1, self.perturbation_size), np.float32) / 100
        count = len(self.spaces.leaves)

        def body(*arguments: Tensor) -> list[Tensor]:
            given = dict(zip(extras, arguments[count:], strict=True))
            pairs = zip(self.snapshot.source, self._copies, strict=True) if variant.lagging else ()
            lagging = list(pairs)
            with keras.StatelessScope(lagging):
                perturbed = self._perturbed(given["perturbation"]) if variant.perturbed else []
            noise = self.noise_layout.supplying(given.get("noise"))
            with keras.StatelessScope(lagging + perturbed), noise:
                outputs, state = self.network.forward(arguments[:count], given.get("state"))
            with keras.StatelessScope(lagging):
                results = self.decide(self.unscale(outputs), given.get("mask"))
            return [results[name] for name in self.names] + [state] * self.recurrent

        return body, [*self.spaces.example(rows), *extras.values()]

    def _perturbed(self, perturbation: Tensor) -> list[tuple[keras.Variable, Tensor]]:
        pairs, start = [], 0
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
