"""Noise on continuous actions."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._pink import next_pink, restart_pink
from keras_noisy.exploration._strategy import Context, Needs, Strategy


@register
class GaussianNoise(Strategy):
    """Adds independent normal noise to a continuous action.

    Args:
        stddev: In the network's units, in which each range is [-1, 1]. A number, or
            `(step, value)` points.
    """

    needs = Needs(actions=Box)
    stddev = Scheduled()
    _stddev: Schedule
    _config_names: tuple[str, ...] = ("stddev",)

    def __init__(self, stddev: ScheduleLike) -> None:
        self.stddev = stddev

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        return actions + context.rng.normal(0, self._stddev(context.step), actions.shape)

    def logs(self, step: int) -> dict[str, float]:
        return {"action_noise_stddev": self._stddev(step)}


@register
class OrnsteinUhlenbeck(GaussianNoise):
    """Adds `x` to a continuous action, where `x = (1 - theta) x + stddev z` starts at 0.

    Args:
        stddev: As in `GaussianNoise`.
        theta: How fast `x` returns to 0.
    """

    _config_names = ("stddev", "theta")

    def __init__(self, stddev: ScheduleLike, theta: float = 0.15) -> None:
        super().__init__(stddev)
        self.theta = checks.number("theta", theta, 0, 1)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        shape = (context.num_envs, context.action_size)
        context.memory(self).setdefault("drift", np.zeros(shape))[list(envs)] = 0

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        memory = context.memory(self)
        memory["drift"] = super().choose(context, (1 - self.theta) * memory["drift"])
        return actions + memory["drift"]


@register
class PinkNoise(GaussianNoise):
    """Adds temporally correlated (1/f) Gaussian noise (Eberhard et al., 2023).

    Independent draws cancel out within a few steps. This noise has equal power at each time scale
    from one step to some hundreds, so it needs no time constant that suits the task.

    Args:
        stddev: As in `GaussianNoise`.
        share: The fraction of episodes with pink noise. The others get white noise. `"auto"`
            is one over the action dimension: a sustained push on many joints at once
            seldom finds anything, and often tips a body over.
    """

    _config_names = ("stddev", "share")

    def __init__(self, stddev: ScheduleLike, share: float | str = 1.0) -> None:
        super().__init__(stddev)
        self.share = share if share == "auto" else checks.number("share", share, 0, 1)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        share = 1 / context.action_size if self.share == "auto" else float(self.share)
        restart_pink(context, context.memory(self), envs, share, size=context.action_size)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        return actions + self._stddev(context.step) * next_pink(context, context.memory(self))


@register
class PrecisionNoise(Strategy):
    """Adds normal noise of covariance `scale * inverse(L L^T)`, for NAF's Cholesky factor `L`.

    The noise is widest in the directions in which Q falls least.

    Args:
        scale: A number, or `(step, value)` points.
    """

    needs = Needs(actions=Box, outputs=("cholesky",))
    scale = Scheduled()
    _scale: Schedule
    _config_names = ("scale",)

    def __init__(self, scale: ScheduleLike) -> None:
        self.scale = scale

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        normal = context.rng.standard_normal((*actions.shape, 1))
        offset = np.linalg.solve(context.outputs["cholesky"].swapaxes(1, 2), normal)[..., 0]
        return actions + self._scale(context.step) ** 0.5 * offset

    def logs(self, step: int) -> dict[str, float]:
        return {"precision_noise_scale": self._scale(step)}
