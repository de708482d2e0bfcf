"""Adaptive noise on all of a network's weights."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.exploration._random_choice import EpsilonGreedy
from keras_noisy.exploration._strategy import Context, Needs, Probe, Strategy, Traits

_FINAL_EPSILON = 0.01
_CONTINUOUS_DISTANCE = 0.2


@register
class ParameterNoise(Strategy):
    """Plays each episode with perturbed weights, `w + stddev * z` (Plappert et al., 2018).

    Each environment has its own `z`. The trained weights are never touched, and normalisation
    layers are not perturbed. Every 50 steps, `stddev` grows if the perturbed policy is closer to
    the unperturbed one than `target_distance`, and otherwise shrinks. Distance is the KL divergence
    between the softmax of the Q-values, or the root mean square difference of continuous actions.

    Args:
        initial_stddev: The scale at the start.
        target_distance: `None` is 0.2 for continuous actions. For `K` discrete ones it is
            `-log(1 - epsilon + epsilon / K)`, with the sub-exploration's `epsilon`, or else 0.01.
        adaptation_rate: The factor of each change; 1 fixes the scale.
        random_steps: How long the automatic sub-exploration acts at random.
        sub_exploration: A strategy that is applied on top, or `None`. For discrete actions,
            `"auto"` is epsilon-greedy: 1 for `random_steps`, then 0.01.

    Attributes:
        stddev: The current scale.
    """

    sets_perturbation = True
    _config_names = (
        "initial_stddev",
        "target_distance",
        "adaptation_rate",
        "random_steps",
        "sub_exploration",
    )

    def __init__(
        self,
        initial_stddev: float = 0.02,
        target_distance: float | None = None,
        adaptation_rate: float = 1.01,
        random_steps: int = 1000,
        sub_exploration: Strategy | str | None = "auto",
    ) -> None:
        if target_distance is not None:
            checks.positive("target_distance", target_distance)
        if not isinstance(sub_exploration, Strategy):
            checks.choice("sub_exploration", sub_exploration, ("auto", None))
        self._initial_stddev = checks.positive("initial_stddev", initial_stddev)
        self.stddev = self._initial_stddev
        self.target_distance = target_distance
        self.adaptation_rate = checks.number("adaptation_rate", adaptation_rate, 1)
        self._random_steps = checks.integer("random_steps", random_steps, 0)
        self._sub_exploration = sub_exploration
        self._sub: Strategy | None = None
        self._distance = math.nan
        self._target = math.nan

    @property
    def initial_stddev(self) -> float:
        """The scale at the start."""
        return self._initial_stddev

    @property
    def random_steps(self) -> int:
        """How long the automatic sub-exploration acts at random."""
        return self._random_steps

    @property
    def sub_exploration(self) -> Strategy | str | None:
        """The strategy that is applied on top, as it was given."""
        return self._sub_exploration

    @property
    def adapts(self) -> bool:  # type: ignore[override]
        return self.adaptation_rate != 1

    def attach(self, traits: Traits) -> list[Strategy]:
        # Continuous actions can be compared themselves. Choices are compared by their values.
        self._compares_values = not traits.actions.continuous
        if self._compares_values:
            traits.require(Needs(outputs=("values",)), type(self).__name__)
        self._sub = self._make_sub_exploration()
        if self._sub is None:
            return [self]
        return [self, *self._sub.attach(traits)]

    def _make_sub_exploration(self) -> Strategy | None:
        if isinstance(self._sub_exploration, Strategy):
            return self._sub_exploration
        if self._sub_exploration is None or not self._compares_values:
            return None
        if self._random_steps == 0:
            return EpsilonGreedy(_FINAL_EPSILON)
        return EpsilonGreedy([(self._random_steps - 1, 1.0), (self._random_steps, _FINAL_EPSILON)])

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        size = context.perturbation_size
        if context.perturbation is None:
            context.perturbation = np.zeros((context.num_envs, size), np.float32)
        else:
            context.perturbation = context.perturbation.copy()
        context.perturbation[list(envs)] = self._draw(context.rng, len(envs), size)

    def _draw(self, rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
        return rng.standard_normal((rows, size), np.float32) * np.float32(self.stddev)

    def adapt(self, probe: Probe) -> None:
        mask, run = probe.states()
        clean = run(None)
        perturbed = run(self._draw(probe.rng, 1, probe.perturbation_size))
        if self._compares_values:
            log_p = _log_softmax(clean["values"], mask)
            log_q = _log_softmax(perturbed["values"], mask)
            distance = np.sum(np.exp(log_p) * (log_p - log_q), -1).mean()
            epsilon = self._epsilon(probe.step)
            target = -math.log(1 - epsilon + epsilon / log_p.shape[-1])
        else:
            distance = np.sqrt(np.mean(np.square(clean["action"] - perturbed["action"])))
            target = _CONTINUOUS_DISTANCE
        self._target = self.target_distance or target
        self.stddev *= self.adaptation_rate ** (1 if distance <= self._target else -1)
        # Adaptation balances distances above and below the target, so log a running geometric mean.
        distance = max(float(distance), 1e-12)
        shown = distance if math.isnan(self._distance) else self._distance
        self._distance = shown**0.95 * distance**0.05

    def _epsilon(self, step: int) -> float:
        """Returns the share of random actions that the perturbation should be as strong as."""
        if self._sub is None:
            return _FINAL_EPSILON
        return self._sub.logs(step).get("epsilon") or _FINAL_EPSILON

    def logs(self, step: int) -> dict[str, float]:
        return {
            "parameter_noise_stddev": self.stddev,
            "parameter_noise_distance": self._distance,
            "parameter_noise_target": self._target,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ParameterNoise":
        return cls(**keras.saving.deserialize_keras_object(config))

    def get_state(self) -> dict[str, Any]:
        return {"stddev": self.stddev, "distance": self._distance, "target": self._target}

    def set_state(self, state: dict[str, Any]) -> None:
        self.stddev = state["stddev"]
        self._distance = state["distance"]
        self._target = state["target"]


def _log_softmax(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    values = values.astype(np.float64)
    if mask is not None:
        values = np.where(mask, values, -1e30)
    values -= values.max(-1, keepdims=True)
    return values - np.log(np.exp(values).sum(-1, keepdims=True))
