"""The logs that say whether the noisy layers still change actions, and why."""

import functools
import math
from collections.abc import Callable

import numpy as np

from keras_noisy.acting import Comparison, Experience, LayerProbe, Policy
from keras_noisy.training._metrics import Logs
from keras_noisy.training._watcher import Watcher

# An epoch's comparisons are thinned to half whenever they number this many.
_MOST_COMPARISONS = 256


class _EpochSample:
    """An epoch's comparisons. All count in the disagreement, and an even selection is kept."""

    def __init__(self) -> None:
        self.kept: list[Comparison] = []
        self._count = 0
        self._stride = 1
        self._steps = 0
        self._changed = 0.0

    def add(self, comparison: Comparison) -> None:
        self._steps += comparison.steps
        self._changed += comparison.steps * comparison.disagreement
        if self._count % self._stride == 0:
            self.kept.append(comparison)
        self._count += 1
        if len(self.kept) == _MOST_COMPARISONS:
            self.kept = self.kept[::2]
            self._stride *= 2

    def logs(self) -> Logs:
        if not self.kept:
            return {}
        logs = {"noise_disagreement": self._changed / self._steps}
        gaps = [each.gaps for each in self.kept if each.gaps is not None]
        if gaps:
            logs["action_gap"] = _median(np.concatenate(gaps))
        shifts = [each.shifts for each in self.kept if each.shifts is not None]
        if shifts:
            logs["noise_spread"] = _root_mean_square(np.concatenate(shifts))
        return logs


class NoiseLogs(Watcher):
    """Logs `noise_disagreement`, `action_gap` and `noise_spread`, from the actors' comparisons.

    Args:
        get_noisy_policy: Returns the policy, or `None` if it does not act with its layers' noise.
        offer_layer_logs: Called at an epoch's end with a function, which returns
            `layer_disagreement/PATH` for each layer. That costs a trace, so only callbacks ask.
    """

    def __init__(
        self,
        get_noisy_policy: Callable[[], Policy | None],
        offer_layer_logs: Callable[[Callable[[], Logs]], None],
    ) -> None:
        self._get_noisy_policy = get_noisy_policy
        self._offer_layer_logs = offer_layer_logs
        self._probe: LayerProbe | None = None
        self._keys: list[str] = []
        self._sample = _EpochSample()

    def observe(self, experience: Experience) -> None:
        if experience.comparison is not None:
            self._sample.add(experience.comparison)

    def end_epoch(self) -> Logs:
        sample = self._sample
        self._sample = _EpochSample()
        logs = dict.fromkeys(self._keys, math.nan) | sample.logs()
        self._keys = list(logs)
        if logs:
            self._offer_layer_logs(functools.cache(lambda: self._layer_logs(sample.kept)))
        return logs

    def _layer_logs(self, comparisons: list[Comparison]) -> Logs:
        policy = self._get_noisy_policy()
        # Any noise changes a continuous action, so each layer's share would be 1.
        if policy is None or policy.spaces.actions.dtype.kind == "f":
            return {}
        self._probe = self._probe or LayerProbe(policy)
        shares = dict.fromkeys(self._probe.paths, math.nan)
        if comparisons:
            columns = zip(*(each.arguments for each in comparisons), strict=True)
            shares = self._probe.disagreements([np.concatenate(parts) for parts in columns])
        return {f"layer_disagreement/{path}": share for path, share in shares.items()}


def _median(values: np.ndarray) -> float:
    return float(np.median(values)) if values.size else math.nan


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean()) if values.size else math.nan
