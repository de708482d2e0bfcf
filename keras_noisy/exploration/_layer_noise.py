"""Exploration by the noise of noisy layers."""

import math
from collections.abc import Sequence
from typing import Any

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.exploration._strategy import Context, Needs, Strategy

# Noise for many steps is drawn at once, up to this many values.
_VALUES_A_DRAW = 16_384


@register
class LayerNoise(Strategy):
    """Acts with a sample of the noisy layers' noise, a separate one in each environment.

    Args:
        resample: When a sample is redrawn: `"step"`, `"episode"`, or after this many steps,
            counted over all environments.
        per_env: Counts those steps in each environment instead.

    Examples:
        >>> agent = kn.agents.DQN(exploration=kn.exploration.LayerNoise("episode"))
    """

    needs = Needs(noisy_layers=True)
    sets_noise = True
    _config_names = ("resample", "per_env")

    def __init__(self, resample: str | int = "step", *, per_env: bool = False) -> None:
        self.resample = resample
        self.per_env = checks.flag("per_env", per_env)

    @property
    def resample(self) -> str | int:
        """When a sample is redrawn."""
        return self._resample

    @resample.setter
    def resample(self, value: str | int) -> None:
        self._resample = checks.choice_or_integer("resample", value, ("step", "episode"))

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        if context.noise is None:
            self._redraw(context)
        elif self._resample == "episode":
            context.noise = context.noise.copy()
            context.noise[list(envs)] = context.noise_layout.draw(context.rng, len(envs))

    def on_step_begin(self, context: Context) -> None:
        if self._resample == "step":
            self._redraw(context)
        elif isinstance(self._resample, int):
            memory = context.memory(self)
            if memory["age"] >= self._resample:
                self._redraw(context)
            memory["age"] += 1 if self.per_env else context.num_envs

    def _redraw(self, context: Context) -> None:
        memory = context.memory(self)
        if not memory.get("drawn"):
            rows = context.num_envs
            steps = max(1, _VALUES_A_DRAW // (rows * context.noise_layout.size))
            drawn = context.noise_layout.draw(context.rng, steps * rows)
            memory["drawn"] = list(drawn.reshape(steps, rows, -1))
        context.noise = memory["drawn"].pop()
        memory["age"] = 0

    def config_for_worker(self, sharing: int) -> dict[str, Any]:
        if isinstance(self._resample, str) or self.per_env:
            return self.get_config()
        return self.get_config() | {"resample": math.ceil(self._resample / sharing)}
