"""What a policy network's outputs mean."""

from typing import Any

import keras
import numpy as np

Tensor = Any


class Distribution:
    """Reads a policy network's outputs as a distribution over actions in the network's form.

    `draw` and `sample` run in NumPy, while the agent acts. The other methods are traced. Each
    `mask` is booleans `(B, A)`, or `None`.
    """

    #: Whether an agent explores by sampling from the distribution.
    is_random = True
    #: The weight of the entropy bonus, where the user gives none.
    entropy_coef = 0.0
    #: Holds what the distribution learns. The agent trains and saves it beside the network.
    layer: keras.layers.Layer | None = None

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Returns the most likely "action", and whatever else `sample` needs."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the random numbers for `sample`. They do not depend on the outputs."""
        raise NotImplementedError

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        """Returns random actions, given the results of `decide` and `draw`."""
        raise NotImplementedError

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the log-probability of each row's action, `(B,)`."""
        raise NotImplementedError

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Returns each row's entropy, `(B,)`."""
        raise NotImplementedError

    def overshoot(self, outputs: Tensor) -> Tensor | None:
        """Returns each row's squared distance from the range of the actions, if they have one."""
        return None

    def imitation_loss(self, outputs: Tensor, labels: Any, mask: Tensor | None) -> Tensor:
        """Returns each row's loss, `(B,)`. `labels` has the columns of `Actions.labels`."""
        raise NotImplementedError
