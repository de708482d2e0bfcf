"""Measures how much a model's noise changes its greedy actions."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypedDict

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.seeds import fresh_seed
from keras_noisy.layers._inspect import built_random_layers
from keras_noisy.layers._samples import NoiseLayout, Sample, call_with_noise

# Several samples share a call of the model, until their inputs and noise hold this many numbers.
_NUMBERS_PER_CALL = 2**22


class NoiseEffect(TypedDict):
    """What `noise_effect` returns."""

    disagreement: float
    action_gap: float
    spread: float
    layers: dict[str, float]


def noise_effect(
    model: keras.layers.Layer,
    x: Any,
    samples: int = 32,
    seed: int | np.random.Generator | None = None,
    *,
    action_mask: Any = None,
    q_values: Callable[[Any], Any] | None = None,
) -> NoiseEffect:
    """Measures whether the noise still changes the greedy action, and why.

    Noise explores while its spread is comparable to the gap between actions. The model runs in
    inference, and is left as it was. If it gives NaN, so does this function.

    Args:
        model: A built model whose output is `(batch, actions)`: Q-values or logits.
        x: A batch of observations, as the model takes them.
        samples: How many noise samples to try. Each is tried on every row.
        seed: As in `sample_noise`. With a seed, two measurements try the same samples.
        action_mask: True for each legal action, in the shape of the Q-values. An action whose
            value is `-inf` is illegal too. A row with no legal action, such as padding, is skipped.
        q_values: For any other output, a function that turns it into `(batch, ..., actions)`. It
            gets NumPy arrays. For quantiles, it is `lambda z: z.mean(-1)`.

    Returns:
        A dict. `disagreement` is the share of greedy actions that the noise changes. `action_gap`
        is the gap between the best two actions without noise, and `spread` is the standard
        deviation that the noise gives that gap; both are medians over the rows that have a choice.
        `layers` has, for each noisy layer's path, the disagreement that it causes alone.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), kn.layers.NoisyDense(2, sigma0=0)])
        >>> kn.layers.noise_effect(model, np.ones((8, 4)))["disagreement"]
        0.0
    """
    samples = checks.integer("samples", samples, 2)
    layout = NoiseLayout(model)
    paths = list(built_random_layers(model))
    rng = np.random.default_rng(fresh_seed() if seed is None else seed)
    draws = np.concatenate([layout.draw(rng, 1) for _ in range(samples)])
    passes = _Passes(model, x, layout, draws, q_values or _only_output)

    clean = passes.run(noisy_paths=[])
    legal = _legal_actions(clean[0], action_mask)
    clean = _legal_values(clean, legal)
    noisy = _legal_values(passes.run(noisy_paths=paths), legal)
    action_gap, spread = _gap_and_spread(clean, noisy)
    layers = {}
    for path in paths:
        alone = noisy if len(paths) == 1 else _legal_values(passes.run(noisy_paths=[path]), legal)
        layers[path] = _disagreement(clean, alone)
    return NoiseEffect(
        disagreement=_disagreement(clean, noisy),
        action_gap=action_gap,
        spread=spread,
        layers=layers,
    )


class _Passes:
    """Runs a model on one batch with each of several noise samples.

    An eager call costs far more than a small network's arithmetic, so one call takes several
    copies of the batch, each with its own sample. The pass without noise has the same shape, since
    a product's last bits depend on it.
    """

    def __init__(
        self,
        model: keras.layers.Layer,
        x: Any,
        layout: NoiseLayout,
        draws: np.ndarray,
        q_values: Callable[[Any], Any],
    ) -> None:
        self._model = model
        self._x = keras.tree.map_structure(ops.convert_to_numpy, x)
        self._layout = layout
        self._draws = draws
        self._q_values = q_values
        arrays = keras.tree.flatten(self._x)
        if not all(array.ndim and len(array) for array in arrays):
            raise ValueError(
                "`x` must be a batch of at least one observation, with an array for each of the "
                f"model's inputs. Received shapes: {[array.shape for array in arrays][:8]}"
            )
        self._rows = len(arrays[0])
        self._copies = self._count_copies(arrays)

    def run(self, noisy_paths: list[str]) -> np.ndarray:
        """Returns Q-values of shape `(samples, batch, ..., actions)`."""
        groups = np.split(self._draws, len(self._draws) // self._copies)
        if noisy_paths:
            outputs = [each for group in groups for each in self._call(group, noisy_paths)]
        else:
            outputs = self._call(groups[0], noisy_paths) * len(groups)
        return np.array([self._q_values(each) for each in outputs], np.float64)

    def _count_copies(self, arrays: list[np.ndarray]) -> int:
        """Returns how many samples one call takes."""
        noise = self._layout.unpack(self._draws[:1], np)
        if any(array.ndim > 2 for array in keras.tree.flatten(noise)):
            return 1  # Each row would need a whole kernel of its own.
        numbers = sum(array.size for array in arrays) + self._rows * self._layout.size
        most = min(_NUMBERS_PER_CALL // numbers, len(self._draws))
        copies = max((n for n in range(1, most + 1) if len(self._draws) % n == 0), default=1)
        # A model that fixes its batch size, or folds another axis into it, cannot take copies.
        # Any other error comes again in the call that has one copy.
        with contextlib.suppress(Exception):
            self._call(self._draws[:copies], list(noise))
            return copies
        return 1

    def _call(self, draws: np.ndarray, noisy_paths: list[str]) -> list[Any]:
        """Returns the model's outputs for each of `draws`, from one call."""
        copies = len(draws)
        inputs = keras.tree.map_structure(lambda array: np.concatenate([array] * copies), self._x)
        whole = self._layout.unpack(draws, np)
        noise: Sample = {path: whole[path] for path in noisy_paths}
        if copies > 1:
            noise = keras.tree.map_structure(lambda array: array.repeat(self._rows, 0), noise)
        # The scope discards what a call assigns, such as the state of a stateful RNN.
        with keras.StatelessScope():
            outputs = call_with_noise(self._model, inputs, noise)
        parts = [np.split(_to_float64(each), copies) for each in keras.tree.flatten(outputs)]
        return [keras.tree.pack_sequence_as(outputs, each) for each in zip(*parts, strict=True)]


def _to_float64(tensor: Any) -> np.ndarray:
    return ops.convert_to_numpy(tensor).astype(np.float64)


def _only_output(outputs: Any) -> np.ndarray:
    """Returns the outputs as Q-values, where they can mean nothing else."""
    arrays = keras.tree.flatten(outputs)
    if len(arrays) > 1:
        raise ValueError(
            f"The model has {len(arrays)} outputs. Pass a function that picks the Q-values or the "
            "logits, such as `q_values=lambda outputs: outputs[0]`."
        )
    if arrays[0].ndim > 2:
        raise ValueError(
            f"The model's output has the shape {arrays[0].shape}, so its actions may be on either "
            "axis. Pass `q_values=lambda z: z.mean(-1)` for quantiles, `lambda z: "
            "keras.ops.softmax(z) @ support` for logits of atoms, or `lambda q: q` for a sequence."
        )
    return arrays[0]


def _legal_actions(values: np.ndarray, action_mask: Any) -> np.ndarray:
    if values.ndim < 2 or values.shape[-1] < 2:
        raise ValueError(
            f"The model gives one value for each row, in the shape {values.shape}, so there is no "
            "choice for the noise to change. If that value is the logit of a yes or no, pass "
            "`q_values=lambda z: np.concatenate([0 * z, z], -1)`. For the spread of a prediction, "
            "take the deviation of several results of `call_with_noise`."
        )
    legal = ~np.isneginf(values)
    if action_mask is not None:
        action_mask = ops.convert_to_numpy(action_mask).astype(bool)
        if action_mask.shape not in (values.shape, values.shape[-1:]):
            raise ValueError(
                f"`action_mask` must have the shape of the Q-values, {values.shape}. "
                f"Received shape: {action_mask.shape}"
            )
        legal &= action_mask
    if not legal.any():
        raise ValueError("No row has a legal action. `action_mask` is true for the legal ones.")
    return legal


def _legal_values(values: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """Returns `(samples, rows, actions)` for the rows that have a legal action."""
    return np.where(legal, values, -np.inf)[:, legal.any(-1)]


def _disagreement(clean: np.ndarray, noisy: np.ndarray) -> float:
    if np.isnan(clean).any() or np.isnan(noisy).any():
        return math.nan
    return float(np.mean(clean.argmax(-1) != noisy.argmax(-1)))


def _gap_and_spread(clean: np.ndarray, noisy: np.ndarray) -> tuple[float, float]:
    has_choice = np.sum(~np.isneginf(clean[0]), -1) > 1
    if np.isnan(clean).any() or not has_choice.any():
        return math.nan, math.nan
    clean = clean[:, has_choice]
    noisy = noisy[:, has_choice]
    ranking = np.argsort(-clean[0], axis=-1, kind="stable")
    rows = np.arange(len(ranking))

    def gaps(values: np.ndarray) -> np.ndarray:
        return values[:, rows, ranking[:, 0]] - values[:, rows, ranking[:, 1]]

    deviations = np.std(gaps(noisy) - gaps(clean), axis=0)
    return float(np.median(gaps(clean)[0])), float(np.median(deviations))
