"""A network's way from a raw observation to its greedy action."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_noisy.agents._encoder import Encoder
from keras_noisy.agents._normalizer import Normalizer
from keras_noisy.agents._recurrent import Recurrent
from keras_noisy.envs._spaces import Spaces
from keras_noisy.layers._inspect import layers_by_path, own_weights
from keras_noisy.layers._noisy import NoisyLayer
from keras_noisy.layers._samples import NoiseLayout
from keras_noisy.runtime._fast_function import FastFunction
from keras_noisy.runtime._snapshot import Snapshot

Tensor = Any
#: Takes a network's outputs and a mask, and returns "action" and whatever exploration needs.
Decide = Callable[[Any, Tensor | None], dict[str, Tensor]]

_NORMALIZATIONS = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
)


class Variant(NamedTuple):
    """Which arguments a policy function takes, for how many rows.

    Their order is: the leaves, the mask, a recurrent state, the noise, and one perturbation.
    """

    rows: int
    masked: bool
    noisy: bool = False
    perturbed: bool = False


class Policy:
    """Builds `network` for `spaces`, and makes fast functions of it.

    Attributes:
        encode: Turns a batch of each leaf into the network's inputs.
        output_shapes: The shapes that the network gives for one observation, without the batch.
        names: What the outputs of its functions are called, once one has been made.
    """

    def __init__(
        self,
        network: keras.Model,
        spaces: Spaces,
        decide: Decide,
        normalizer: Normalizer | None = None,
        recurrent: bool = False,
    ) -> None:
        self.network, self.spaces, self.decide, self.normalizer = (
            network,
            spaces,
            decide,
            normalizer,
        )
        self.recurrent = Recurrent(network) if recurrent else None
        self.encode = Encoder(network, spaces, normalizer, recurrent)
        self.state_size = self.recurrent.state_size if self.recurrent else 0
        try:
            outputs, _ = self.forward(self.example_view(2), np.zeros((2, self.state_size), "f"))
        except Exception as error:
            raise ValueError(
                f"'{network.name}' fails on an input of shape {self.encode.describe()}, which is "
                f"what {spaces.observation_space} gives it: {error}"
            ) from error
        self.output_shapes = keras.tree.map_structure(lambda part: list(part.shape[1:]), outputs)
        self._example_outputs = outputs
        self.noise_layout = NoiseLayout(network)
        self._perturbable = _perturbable_weights(network)
        self.perturbation_size = sum(math.prod(weight.shape) for weight in self._perturbable)
        self.snapshot = Snapshot(network.weights + (normalizer.weights if normalizer else []))
        self.names: list[str] = []
        self._functions: dict[tuple[Variant, str], FastFunction] = {}

    def forward(
        self, leaves: Sequence[Tensor], state: Tensor = None, frozen: bool = False
    ) -> tuple[Any, Tensor]:
        """Returns the network's outputs at inference, and its next state."""
        inputs = self.encode(leaves, frozen)
        if self.recurrent:
            outputs, state = self.recurrent.step(inputs, state)
        else:
            outputs = self.network(inputs, training=False)
        return widen(outputs), state

    def require_scores(self, shape: list[int], what: str) -> None:
        """Refuses a network that does not give one array of `shape` with unsquashed values."""
        if self.output_shapes != shape:
            given = self.output_shapes
            flat = isinstance(given, list) and all(isinstance(size, int) for size in given)
            raise ValueError(
                f"'{self.network.name}' must give {what} of shape {(None, *shape)} for "
                f"{self.spaces.actions.space}. Change its last layer. "
                f"Received: shape {(None, *given) if flat else given}"
            )
        outputs = np.asarray(self._example_outputs, np.float64)
        if shape[-1] > 1 and (outputs >= 0).all() and np.allclose(outputs.sum(-1), 1, atol=1e-3):
            softmax = any(
                isinstance(layer, layers.Softmax)
                or getattr(layer, "activation", None) is keras.activations.softmax
                for layer in layers_by_path(self.network).values()
            )
            if softmax or ((outputs > 0).all() and (outputs[0] != outputs[1]).any()):
                raise ValueError(
                    f"'{self.network.name}' ends in a softmax, but the agent needs raw {what} or "
                    "logits. Remove the softmax from its last layer."
                )

    def function(self, variant: Variant, fallback: str) -> FastFunction:
        """Returns a function of NumPy arrays, whose results are those of `names`."""
        if (variant, fallback) not in self._functions:
            body, examples = self.graph(variant)
            self._functions[variant, fallback] = FastFunction(
                body, examples, self.snapshot, fallback
            )
        return self._functions[variant, fallback]

    def forget_functions(self) -> None:
        self._functions.clear()

    def graph(self, variant: Variant) -> tuple[Callable[..., list[Tensor]], list[np.ndarray]]:
        """Returns the function of tensors, and typical arguments for it."""
        rows, rng = variant.rows, np.random.default_rng(0)
        extras: dict[str, np.ndarray] = {}
        if variant.masked:
            extras["mask"] = rng.random((rows, self.spaces.actions.size)) < 0.8
        if self.recurrent:
            extras["state"] = rng.random((rows, self.state_size), np.float32)
        if variant.noisy:
            extras["noise"] = self.noise_layout.draw(rng, rows)
        if variant.perturbed:
            extras["perturbation"] = rng.random((1, self.perturbation_size), np.float32) / 100
        count = len(self.spaces.leaves)

        def body(*arguments: Tensor) -> list[Tensor]:
            given = dict(zip(extras, arguments[count:], strict=True))
            perturbed = self._perturbed(given["perturbation"]) if variant.perturbed else []
            with keras.StatelessScope(perturbed), self.noise_layout.supplying(given.get("noise")):
                outputs, state = self.forward(arguments[:count], given.get("state"))
            results = self.decide(outputs, given.get("mask"))
            results = {"action": results.pop("action"), **results}
            results |= {"state": state} if self.recurrent else {}
            self.names = list(results)
            return list(results.values())

        return body, [*self.example_view(rows), *extras.values()]

    def example_view(self, rows: int) -> list[np.ndarray]:
        """Returns a batch of each leaf, within its space."""
        rng, view = np.random.default_rng(0), []
        for leaf in self.spaces.leaves:
            space, shape = leaf.space, (rows, *leaf.space.shape)
            if leaf.choices:
                values = space.start + rng.random(shape) * np.reshape(leaf.choices, shape[1:]) // 1
            else:
                low, high = getattr(space, "low", 0), getattr(space, "high", 1)
                values = np.clip(2 * rng.random(shape), low, high)
            view.append(values.astype(space.dtype))
        return view

    def _perturbed(self, perturbation: Tensor) -> list[tuple[keras.Variable, Tensor]]:
        pairs, start = [], 0
        for weight in self._perturbable:
            end = start + math.prod(weight.shape)
            offset = ops.cast(ops.reshape(perturbation[0, start:end], weight.shape), weight.dtype)
            pairs.append((weight, weight.value + offset))
            start = end
        return pairs


def widen(outputs: Any) -> Any:
    """Casts half-precision outputs to float32, in which targets and losses are computed."""
    return keras.tree.map_structure(
        lambda x: ops.cast(x, "float32") if "16" in keras.backend.standardize_dtype(x.dtype) else x,
        outputs,
    )


def _perturbable_weights(network: keras.Model) -> list[keras.Variable]:
    fixed: set[int] = set()
    for layer in layers_by_path(network).values():
        if isinstance(layer, _NORMALIZATIONS):
            fixed.update(map(id, own_weights(layer)))
        elif isinstance(layer, NoisyLayer) and layer.built:
            fixed.update(id(sigma) for _, sigma in layer._means_and_sigmas().values())
    return [weight for weight in network.trainable_weights if id(weight) not in fixed]
