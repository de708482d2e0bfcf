"""Rainbow."""

from typing import Any

import keras

from keras_noisy._common.parts import register
from keras_noisy.agents._distributions import CategoricalValues, QuantileValues
from keras_noisy.agents._dqn import DQN
from keras_noisy.agents._dqn_defaults import defaults_for
from keras_noisy.networks import has_screen
from keras_noisy.replay import Uniform

# As in the Rainbow for short runs of van Hasselt et al. (2019).
_N_STEP_FOR_SCREENS = 20


@register
class Rainbow(DQN):
    """DQN with all six additions of Hessel et al. (2018) switched on.

    It takes the arguments of `DQN`. Each part has its switch: `noisy=False`, `dueling=False`,
    `double=False`, `n_step=1`, `replay=kn.replay.Uniform(capacity)` and `distribution=None`.
    On a screen, its default `n_step` is 20.

    Args:
        network: Maps observations to `(B, A, N)`, for the `N` of the distribution.
        distribution: Quantiles by default, which need no range of values.

    Examples:
        >>> agent = kn.agents.Rainbow(distribution=kn.agents.CategoricalValues(51, 0, 100))
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        distribution: CategoricalValues | QuantileValues | None = QuantileValues(16),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(network, distribution=distribution, **kwargs)

    def default_settings(self) -> dict[str, Any]:
        settings = super().default_settings() | {"double": True}
        spaces = self.known_spaces
        sums_steps = settings["n_step"] > 1  # With several decisions, it does not.
        if sums_steps and spaces is not None and has_screen(spaces):
            settings["n_step"] = _N_STEP_FOR_SCREENS
        return settings

    def default_replay(self, capacity: int) -> Uniform:
        return defaults_for(self.known_spaces).make_prioritized(capacity)
