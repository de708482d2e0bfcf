"""An agent's random streams."""

from typing import Any

import numpy as np

from keras_noisy._common.seeds import derive_seed

# A purpose's seed follows from its place here, so the order is file format.
_PURPOSES = ("explore", "learn", "act", "networks", "envs", "evaluation", "validation")


class Streams:
    """Separate generators from one seed, so that no use of one shifts another.

    Attributes:
        explore: For the strategies, while the agent trains.
        learn: For sampling batches, and for the losses' draws.
        act: For the strategies, in a user's calls of `act`.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.explore = np.random.default_rng(self.seed_for("explore"))
        self.learn = np.random.default_rng(self.seed_for("learn"))
        self.act = np.random.default_rng(self.seed_for("act"))

    def seed_for(self, purpose: str, step: int = 0) -> int:
        return derive_seed(self.seed, _PURPOSES.index(purpose), step)

    def get_state(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "explore": self.explore.bit_generator.state,
            "learn": self.learn.bit_generator.state,
            "act": self.act.bit_generator.state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        self.explore.bit_generator.state = state["explore"]
        self.learn.bit_generator.state = state["learn"]
        self.act.bit_generator.state = state["act"]
