"""All that a traced loss may use: the networks, and random draws that the host makes."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.layers import Sample
from keras_noisy.networks import Networks, Unrolled, in_scaled_units
from keras_noisy.runtime import Arrays, Tensors

Tensor = Any
#: Takes a generator and a number of rows, and returns that many flat draws.
Sampler = Callable[[np.random.Generator, int], np.ndarray]


class Plan:
    """What a dry run of one loss asked for, so that the real runs can be given it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.samplers: dict[str, Sampler] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        #: For each pass that left `training` open, whether it trains.
        self.training: list[bool] = []
        #: A stand-in for each result, for an update that skips the loss.
        self.zeros: Arrays = {}

    @property
    def noise_keys(self) -> list[str]:
        """The keys of `draw` that hold the noise of layers."""
        return [key for key in self.counts if key.startswith(f"@{self.name}/noise/")]

    def draw(self, rng: np.random.Generator, updates: int) -> Arrays:
        """Returns `(updates, draws, size)` values of each kind."""
        return {
            key: self.samplers[key](rng, updates * count).reshape(updates, count, -1)
            for key, count in self.counts.items()
        }


class Step:
    """Runs the agent's networks, and draws random numbers, within one update. A loss gets one.

    A loss is traced, so it must make the same calls every time. Draws come from the agent's
    saved stream, so that a run repeats and resumes exactly.
    """

    def __init__(self, networks: Networks, plan: Plan, drawn: Any, trains: Any = ()) -> None:
        # With nothing `drawn` this is the dry run, which fills the plan.
        self._networks, self._plan, self._drawn, self._trains = networks, plan, drawn, trains
        self._taken = plan.counts if drawn is None else collections.Counter()
        self._passes: dict[str, list[tuple[bool, list[Tensor]]]] = {}
        self._open_outputs: list[list[Tensor]] = []
        self._tape = tf.GradientTape(watch_accessed_variables=False)

    @property
    def return_scale(self) -> Tensor:
        """What the batch's rewards were divided by, or 1. Divide a user's numbers by it too."""
        return self._networks.statistics.return_scale()

    def online(
        self,
        name: str,
        observation: Any,
        *inputs: Tensor,
        training: bool | None = None,
        noise: Sample | None = None,
    ) -> Any:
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
        observation: Any,
        state: Tensor | None,
        starts: Tensor | None,
        *,
        training: bool | None = None,
        noise: Sample | None = None,
    ) -> tuple[Any, Tensor | None]:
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
        state = tf.zeros((math.prod(starts.shape), size)) if state is None else state
        with tf.name_scope("online"):
            return self.call(name, Unrolled(encoded, state, starts), training=training, noise=noise)

    def target(
        self, name: str, observation: Any, *inputs: Tensor, noise: Sample | None = None
    ) -> Any:
        """As `online`, for the network's target. The outputs have no gradient."""
        network = self._networks.get(name, target=True)
        encoded, noise = self._encode(name, observation, inputs, noise)
        with tf.name_scope("target"), in_scaled_units(self._networks.statistics.returns):
            return keras.tree.map_structure(tf.stop_gradient, network.run(encoded, False, noise)[0])

    def call(
        self, name: str, inputs: Any, *, training: bool | None = None, noise: Sample | None = None
    ) -> Any:
        """As `online`, on inputs that are already what the model takes."""
        is_open = training is None and name in self._trains
        if is_open:
            training = self._drawn is None or self._plan.training[len(self._open_outputs)]
        noise = self.noise(name) if noise is None else noise
        with in_scaled_units(self._networks.statistics.returns):
            outputs, penalties = self._networks.get(name).run(inputs, bool(training), noise)
        self._passes.setdefault(name, []).append((bool(training), penalties))
        if is_open:
            self._open_outputs.append([x for x in tf.nest.flatten(outputs) if x.dtype.is_floating])
            if self._drawn is None:
                self._tape.watch(self._open_outputs[-1])
        return outputs

    def noise(self, name: str, batch_size: int = 1) -> Sample:
        """Returns one sample of a network's noise, to share between passes and with its target.

        `batch_size` matters only to layers with `per_sample=True`.
        """
        layout = self._networks.get(name).noise_layout(batch_size)
        if not layout.size:
            return {}
        return layout.unpack(self._take(f"noise/{name}", layout.size, layout.draw))

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Returns standard normal float32 values."""
        return self._plain("standard_normal", shape)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Returns float32 values in [0, 1)."""
        return self._plain("random", shape)

    def _plain(self, method: str, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        return tf.reshape(self._take(method, size, functools.partial(_draw, method, size)), shape)

    def _take(self, kind: str, size: int, sampler: Sampler) -> Tensor:
        key = f"@{self._plan.name}/{kind}/{size}"
        index, self._taken[key] = self._taken[key], self._taken[key] + 1
        if self._drawn is None:
            self._plan.samplers[key] = sampler
            return tf.fill((1, size), 0.5)
        return self._drawn[key][index : index + 1]

    def _encode(self, name: str, observation: Any, inputs: Any, noise: Any) -> tuple[Any, Sample]:
        network = self._networks.get(name)
        if network.inputs is None or len(inputs) != len(network.inputs):
            raise ValueError(
                f"The network {name!r} was added with inputs={network.inputs}. Received: an "
                f"observation and {len(inputs)} more"
            )
        leaves = [leaf.pick(observation) for leaf in network.spaces.leaves]
        noise = self.noise(name, leaves[0].shape[0]) if noise is None else noise
        return network.encode(leaves, inputs), noise

    def _complete_plan(self, loss: Tensor, results: Tensors) -> None:
        """Ends the dry run, which `_tape` has recorded."""
        gradients = self._tape.gradient(loss, self._open_outputs) if self._open_outputs else []
        self._plan.training = [any(part is not None for part in own) for own in gradients]
        self._plan.zeros = {k: np.zeros(x.shape, x.dtype.name) for k, x in results.items()}

    def _penalties(self) -> list[Tensor]:
        """Returns the regularizer losses of the trained networks. Each weight's counts once."""
        found: list[Tensor] = []
        counted: set[int] = set()
        for name in (name for name in self._passes if name in self._trains):
            passes = self._passes[name]
            own = [losses for training, losses in passes if training] or [passes[0][1]]
            found += [loss / len(own) for losses in own for loss in losses]
            weights = self._networks.get(name).model.trainable_weights
            found += [-w.regularizer(w) for w in weights if w.regularizer and id(w) in counted]
            counted.update(map(id, weights))
        return found


def _draw(method: str, size: int, rng: np.random.Generator, rows: int) -> np.ndarray:
    return getattr(rng, method)((rows, size), np.float32)
