"""Keeps an agent's running statistics up to date with the steps that it collects."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Box

from keras_noisy.envs import Leaf, Spaces, View
from keras_noisy.layers import layers_by_path
from keras_noisy.networks._images import is_image
from keras_noisy.networks._normalizer import Normalizer
from keras_noisy.networks._units import EXPECTED_REWARD, Returns, ReturnScale, Standardize
from keras_noisy.runtime import Arrays, WeightsVersion

# Writing the statistics costs as much as several steps, so steps are buffered until they would add
# this fraction to the count, or reach the step or byte limit.
_GROWTH, _MOST_STEPS, _MOST_BYTES = 1 / 8, 4096, 32_000_000
# How many steps to monitor unscaled inputs and returns for, and the ranges that give no warning.
_WATCHED_STEPS, _NEAR_INPUTS, _NEAR_RETURNS = 10_000, (0.01, 100.0), (0.1, 3000.0)
_SCALING_LAYERS = "BatchNormalization", "Embedding", "Normalization", "Rescaling", "Standardize"
_ENDS = "reward", "terminated", "truncated"


@dataclasses.dataclass(eq=False)
class Statistics:
    """Updates the scaling layers, and warns if unscaled inputs or returns are far from 1.

    Attributes:
        normalizer: Standardises observations outside the networks.
        inputs, returns: The layers to keep up to date. Statistics are read from each list's first.
        least_scale: A floor for the scale of the returns, or `"auto"`.
        watched: The `normalize_` arguments that were left at "auto" and have no effect.
        version: Advanced whenever the statistics are written.
    """

    spaces: Spaces
    normalizer: Normalizer | None
    inputs: list[Standardize]
    returns: list[ReturnScale]
    gamma: float
    least_scale: float | str
    watched: set[str]
    version: WeightsVersion

    def __post_init__(self) -> None:
        for layer in self.inputs:
            box = self.spaces.leaves[layer.part].space
            bounds = (np.reshape(x, layer.shape).astype(np.float64) for x in (box.low, box.high))
            object.__setattr__(layer, "bounds", tuple(bounds))  # Keras would track a tuple.
        self._watched_steps, self._warned_of_digits = 0, False
        self._waiting: list[tuple[Any, Arrays]] = []
        self._open_sums: dict[Any, float] = {}

    def return_scale(self) -> Any:
        """Returns the scale of the returns as a tensor, or 1 if they are not scaled."""
        return self.returns[0].statistics[0] if self.returns else 1.0

    def is_unready(self) -> bool:
        """Whether returns are to be scaled, but every reward so far has been 0."""
        return bool(self.returns) and not Returns(*self.returns[0].read()).peak

    def wanted(self, steps: Arrays) -> Arrays:
        """Returns the columns of `steps` that the statistics need."""
        parts = {layer.part for layer in self.inputs}
        if self.normalizer is not None or "normalize_observations" in self.watched:
            parts = set(range(len(self.spaces.leaves)))
        names = (*(self.spaces.fields[part] for part in sorted(parts)), *_ENDS, "valid")
        return {name: steps[name] for name in names if name in steps}

    def start(self, view: View) -> None:
        """Initialises empty statistics, so that even the first action is independent of units."""
        if self.normalizer is not None:
            self.normalizer.start(view)
            self.version.advance()
        self._update_inputs(view, counts=False)

    def normalize(self, steps: Arrays) -> None:
        """Updates the `normalizer` immediately, if there is one."""
        if self.normalizer is not None:
            names = self.spaces.fields[: len(self.spaces.leaves)]
            self.normalizer.update([steps[name][steps["valid"]] for name in names])
            self.version.advance()

    def add(self, steps: Arrays, stream: Any = 0) -> None:
        """Buffers `(time, env, ...)` columns, and updates the statistics if enough are waiting."""
        if not (self.inputs or self.returns or self.watched):
            return
        steps = self.wanted(steps)
        if not self._waiting:
            self._look()
        self._waiting.append((stream, steps))
        self._steps_left -= steps["valid"].size
        self._bytes_left -= sum(column.nbytes for column in steps.values())
        # A reward larger than any return so far must not reach an update unscaled.
        is_new = bool(self.returns) and np.abs(steps["reward"]).max(initial=0) > self._peak
        if is_new or min(self._steps_left, self._bytes_left) <= 0:
            self.flush()

    def flush(self) -> None:
        """Merges the buffered steps into the statistics."""
        waiting, self._waiting = self._waiting, []
        if not any(steps["valid"].any() for _, steps in waiting):
            return
        view = {
            part: np.concatenate([steps[name][steps["valid"]] for _, steps in waiting])
            for part, name in enumerate(self.spaces.fields)
            if name in waiting[0][1]
        }
        self._update_inputs(view)
        if "reward" in waiting[0][1] and (self.returns or self.watched):
            parts = [part for pair in waiting for part in self._running_sums(*pair)]
            sums, rewards, ends = map(np.concatenate, zip(*parts, strict=True))
            if self.returns:
                known = Returns(*self.returns[0].read())
                floor = self.least_scale
                if isinstance(floor, str):
                    floor = known.automatic_floor(rewards)
                merged = known.merged(sums, rewards, ends, floor)
                self._assign(self.returns, np.array(merged, float))
            self._watch(view, sums)

    def end_episodes(self) -> None:
        """Flushes the buffered steps. Later steps belong to new episodes."""
        self.flush()
        self._open_sums = {}

    def discard_waiting(self) -> None:
        """Leaves the buffered steps out of the statistics."""
        self._waiting = []

    def _look(self) -> None:
        known = Returns(*self.returns[0].read()) if self.returns else Returns()
        count = (
            known.steps if self.returns else self.inputs[0].read()[4].max() if self.inputs else -1
        )
        self._steps_left = _MOST_STEPS if count < 0 else min(_MOST_STEPS, _GROWTH * count)
        self._bytes_left, self._peak = _MOST_BYTES, known.peak * (1 + 1e-6)

    def _update_inputs(self, view: Any, counts: bool = True) -> None:
        for part in {layer.part for layer in self.inputs}:
            layers = [layer for layer in self.inputs if layer.part == part]
            self._assign(layers, layers[0].merged(view[part], counts))
            if not self._warned_of_digits and layers[0].rounds_away(view[part]):
                self._warned_of_digits = True
                warnings.warn(
                    f"An entry of '{self.spaces.leaves[part].name}' varies so little for its size "
                    "that float32 rounds most of the variation away. Subtract its offset in the "
                    "environment.",
                    stacklevel=2,
                )

    def _assign(self, layers: Sequence[Standardize | ReturnScale], values: np.ndarray) -> None:
        for layer in layers:
            layer.statistics.value.assign(values.astype(layer.statistics.dtype))
        self.version.advance()

    def _running_sums(self, stream: Any, steps: Arrays) -> list[tuple[np.ndarray, ...]]:
        """Returns, for each environment, what `Returns.merged` takes."""
        parts: list[tuple[np.ndarray, ...]] = []
        for env, valid in enumerate(steps["valid"].T):
            rewards, terminated, truncated = (steps[name][valid, env] for name in _ENDS)
            rewards, total = rewards.astype(np.float32), self._open_sums.get((stream, env), 0.0)
            sums, kept = [], (self.gamma * ~(terminated | truncated)).tolist()
            for reward, factor in zip(rewards.tolist(), kept, strict=True):
                sums.append(total + reward)
                total = factor * sums[-1]
            self._open_sums[stream, env] = total
            parts.append((np.array(sums), rewards.astype(np.float64), 1 - self.gamma * ~terminated))
        return parts

    def _watch(self, view: dict[int, np.ndarray], sums: np.ndarray) -> None:
        far = {}
        if "normalize_observations" in self.watched:
            leaves = enumerate(self.spaces.leaves)
            boxes = [view[part].astype(np.float64) for part, leaf in leaves if has_units(leaf)]
            size = max((np.sqrt(np.square(x).mean(0)).max() for x in boxes), default=0)
            if size and not _NEAR_INPUTS[0] <= size <= _NEAR_INPUTS[1]:
                far["normalize_observations"] = f"its largest input is about {size:.3g}"
        if "normalize_rewards" in self.watched:
            size = np.abs(sums).max()
            floor = EXPECTED_REWARD if isinstance(self.least_scale, str) else self.least_scale
            if size and not _NEAR_RETURNS[0] <= max(size, floor) <= _NEAR_RETURNS[1]:
                far["normalize_rewards"] = f"its discounted returns reach {size:.3g}"
        if far:
            arguments = " and ".join(f"`{name}=True`" for name in far)
            warnings.warn(
                f"Your network may learn badly in these units: {' and '.join(far.values())}. Pass "
                f"{arguments} to the agent, or False if that is as you meant it.",
                stacklevel=2,
            )
        self._watched_steps += len(sums)
        self.watched = self.watched - set(far) if self._watched_steps < _WATCHED_STEPS else set()


def has_units(leaf: Leaf) -> bool:
    """Whether a part of an observation is a quantity: a `Box`, but not of flags or of pixels."""
    space = leaf.space
    if not isinstance(space, Box):
        return False
    flags = space.low.min(initial=0) >= 0 and space.high.max(initial=0) <= 1
    pixels = space.dtype == np.uint8 and is_image(leaf)
    return space.dtype.kind == "f" or not (flags or pixels)


def layers_of(kind: Any, models: Sequence[Any]) -> list[Any]:
    """Returns the layers of a kind in `models`, each once."""
    layers = {id(x): x for model in models for x in layers_by_path(model).values()}
    return [layer for layer in layers.values() if isinstance(layer, kind)]


def scales_its_inputs(model: keras.Model) -> bool:
    return any(type(layer).__name__ in _SCALING_LAYERS for layer in layers_by_path(model).values())
