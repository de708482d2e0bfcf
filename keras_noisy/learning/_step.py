"""All that a traced loss may use: the networks, and random draws that the host makes."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.layers import Sample
from keras_noisy.learning._plan import Request, Supplier
from keras_noisy.networks import Networks, Unrolled
from keras_noisy.scaling import ReturnScaling

#: A tensor, or a nest of them.
Nest = Any


class _Pass(NamedTuple):
    training: bool
    penalties: list[tf.Tensor]


class Penalties:
    """Collects the regularizer losses of the networks that an objective trains.

    Attributes:
        trained: The names of those networks.
    """

    def __init__(self, networks: Networks, trained: Collection[str] = ()) -> None:
        self.trained = trained
        self._networks = networks
        self._passes: dict[str, list[_Pass]] = {}

    def add_pass(self, name: str, training: bool, penalties: list[tf.Tensor]) -> None:
        if name in self.trained:
            self._passes.setdefault(name, []).append(_Pass(training, penalties))

    def terms(self) -> list[tf.Tensor]:
        """Returns what to add to the loss. The penalty of each weight counts once."""
        terms: list[tf.Tensor] = []
        counted: set[int] = set()
        for name, passes in self._passes.items():
            chosen = [each for each in passes if each.training] or passes[:1]
            terms += [penalty / len(chosen) for each in chosen for penalty in each.penalties]
            weights = self._networks.get(name).model.trainable_weights
            terms += [-w.regularizer(w) for w in weights if w.regularizer and id(w) in counted]
            counted.update(map(id, weights))
        return terms


class Step:
    """Runs the agent's networks, and draws random numbers, within one update. A loss gets one.

    A loss is traced, so it must make the same calls every time. Draws come from the agent's
    saved stream, so that a run repeats and resumes exactly.
    """

    def __init__(
        self,
        networks: Networks,
        returns: ReturnScaling,
        supplier: Supplier,
        penalties: Penalties | None = None,
    ) -> None:
        self._networks = networks
        self._returns = returns
        self._supplier = supplier
        self._penalties = penalties or Penalties(networks)

    @property
    def return_scale(self) -> tf.Tensor:
        """What the batch's rewards were divided by, or 1. Divide a user's numbers by it too."""
        return self._returns.scale

    def to_returns(self, values: tf.Tensor) -> tf.Tensor:
        """Converts values, as a loss has them, to the environment's units, for instance to log."""
        scale = tf.cast(self._returns.scale, values.dtype)
        return values * scale + tf.cast(self._returns.offset, values.dtype)

    def online(
        self,
        name: str,
        observation: Nest,
        *inputs: tf.Tensor,
        training: bool | None = None,
        noise: Sample | None = None,
    ) -> Nest:
        """Returns the outputs of a network.

        Args:
            name: The network's name.
            observation: Raw observations, as in the batch.
            *inputs: Those that `add_network` declared, such as an action.
            training: Whether Dropout and the like are on. `None` is on if this objective trains
                the network, and its gradient flows through this pass.
            noise: For its noisy layers. `None` draws a new sample, and `{}` uses the means.
        """
        encoded, noise = self._encode(name, observation, inputs, noise)
        with tf.name_scope("online"):
            return self.call(name, encoded, training=training, noise=noise)

    def unroll(
        self,
        name: str,
        observation: Nest,
        state: tf.Tensor | None,
        starts: tf.Tensor | None,
        *,
        training: bool | None = None,
        noise: Sample | None = None,
    ) -> tuple[Nest, tf.Tensor | None]:
        """As `online`, for a rollout's rows and a network that may be recurrent.

        Args:
            name, observation, training, noise: As in `online`.
            state: For each row, the state that it starts from if it is among the `starts`. The
                others go on from the row before. `None` is zeros.
            starts: Booleans `(sequences, time)`, which also say how the rows form sequences.

        Returns:
            The outputs, and the state after each row. A network with no memory has `None`.
        """
        size = self._networks.get(name).state_size
        if not size:
            return self.online(name, observation, training=training, noise=noise), None
        assert starts is not None
        encoded, noise = self._encode(name, observation, (), noise)
        if state is None:
            state = tf.zeros((math.prod(starts.shape), size))
        with tf.name_scope("online"):
            return self.call(name, Unrolled(encoded, state, starts), training=training, noise=noise)

    def target(
        self, name: str, observation: Nest, *inputs: tf.Tensor, noise: Sample | None = None
    ) -> Nest:
        """As `online`, for the network's target. The outputs have no gradient."""
        network = self._networks.get(name, target=True)
        encoded, noise = self._encode(name, observation, inputs, noise)
        with tf.name_scope("target"), self._returns.in_loss():
            outputs, _ = network.run(encoded, training=False, noise=noise)
            outputs = self._returns.for_loss(name, outputs)
            return keras.tree.map_structure(tf.stop_gradient, outputs)

    def call(
        self, name: str, inputs: Nest, *, training: bool | None = None, noise: Sample | None = None
    ) -> Nest:
        """As `online`, on inputs that are already what the model takes."""
        is_open = training is None and name in self._penalties.trained
        if is_open:
            training = self._supplier.next_pass_trains()
        if noise is None:
            noise = self.noise(name)
        with self._returns.in_loss():
            outputs, penalties = self._networks.get(name).run(inputs, bool(training), noise)
        if isinstance(inputs, Unrolled):
            outputs = self._returns.for_loss(name, outputs[0]), outputs[1]
        else:
            outputs = self._returns.for_loss(name, outputs)
        self._penalties.add_pass(name, bool(training), penalties)
        if is_open:
            self._supplier.note_pass([x for x in tf.nest.flatten(outputs) if x.dtype.is_floating])
        return outputs

    def noise(self, name: str, batch_size: int = 1) -> Sample:
        """Returns one sample of a network's noise, to share between passes and with its target.

        `batch_size` matters only to layers with `per_sample=True`.
        """
        layout = self._networks.get(name).noise_layout(batch_size)
        if not layout.size:
            return {}
        request = Request("noise", size=layout.size, sampler=layout.draw, network=name)
        with tf.name_scope("noise"):
            return layout.unpack(self._supplier.draw(request))

    def normal(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns standard normal float32 values."""
        return self._plain("standard_normal", shape)

    def uniform(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns float32 values in [0, 1)."""
        return self._plain("random", shape)

    def _plain(self, method: str, shape: Sequence[int]) -> tf.Tensor:
        size = math.prod(shape)
        request = Request(method, size=size, sampler=functools.partial(_draw, method, size))
        return tf.reshape(self._supplier.draw(request), shape)

    def _encode(
        self, name: str, observation: Nest, inputs: Sequence[tf.Tensor], noise: Sample | None
    ) -> tuple[Nest, Sample]:
        network = self._networks.get(name)
        if network.inputs is None or len(inputs) != len(network.inputs):
            raise ValueError(
                f"The network {name!r} was added with inputs={network.inputs}. Received: an "
                f"observation and {len(inputs)} more"
            )
        leaves = [leaf.pick(observation) for leaf in network.spaces.leaves]
        if noise is None:
            noise = self.noise(name, batch_size=leaves[0].shape[0])
        return network.encode(leaves, inputs), noise


def _draw(method: str, size: int, rng: np.random.Generator, rows: int) -> np.ndarray:
    return getattr(rng, method)((rows, size), np.float32)
