"""What the training loop gets its experience from, and the form of that experience."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._comparison import Comparison
from keras_noisy.envs import Fault


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        step: Where it ended, counted from the start of its experience.
        info: The last value that its steps gave for each logged key of `info`.
    """

    episode_return: float
    length: int
    step: int
    info: dict[str, float] | None = None


class GameResult(NamedTuple):
    """A finished game of several seats.

    Attributes:
        returns: Those of all its seats.
        opponent, own_return: If the agent had only one seat: who had the others, and its return.
    """

    returns: tuple[float, ...]
    opponent: str | None
    own_return: float | None


class Experience(NamedTuple):
    """Consecutive steps of one group of environments.

    Attributes:
        data: What the agent learns from, or `None`. From a `Collector` it is `(time, env, ...)`
            columns: the spaces' `fields` and `next_fields`, `action`, `reward`, `terminated`,
            `truncated`, `valid`, and `noise` and `state` if those are kept. Workers may send
            gradients instead, and a teacher sends labels.
        steps: The number of transitions.
        episodes: The episodes that ended.
        disagreement: The share of the actions that differ from the clean policy's.
        fault: What was wrong with the step after these, if anything.
        stream: Tells groups of environments apart.
        measures: Further values for the epoch's logs.
        comparison: What the noisy layers did to some of the steps, if any were compared.
        info_keys: The logged keys of `info` that these environments have given so far.
        chosen: The actions that the agent chose, if a user's loop may have taken others.
        games: The games of several seats that ended.
        slack: How many steps its stream may bring beyond those that were asked for, besides one
            for each further row.
    """

    data: Any
    steps: int
    episodes: list[Episode]
    disagreement: float
    fault: Fault | None = None
    stream: Hashable = 0
    measures: tuple[tuple[str, float], ...] = ()
    comparison: Comparison | None = None
    info_keys: tuple[str, ...] = ()
    chosen: np.ndarray | None = None
    games: tuple[GameResult, ...] = ()
    slack: int = 0


class Source:
    """Where an agent's experience comes from: a `Collector`, a user's loop, workers or teachers.

    Attributes:
        actor: The actor whose steps it gathers, if that actor runs in this process.
        plays: Whether it gathers anything at all.
        received: The experience that `take` will hand over.
        opened: What the loop closes when the run ends.
    """

    actor: Actor | None = None
    plays = True

    def __init__(self) -> None:
        self.received: list[Experience] = []
        self.opened = contextlib.ExitStack()

    @property
    def disturbed(self) -> bool:
        """Whether its open episodes were cut short, so that `collect` begins new ones."""
        return False

    def collect(self, steps: int, first_step: int) -> None:
        """Gathers up to about `steps` steps. Ctrl-C may interrupt it."""
        raise NotImplementedError

    def take(self) -> list[Experience]:
        """Hands over what was gathered, without waiting."""
        received = self.received
        self.received = []
        return received


class NoSource(Source):
    """For learning from logged data alone."""

    plays = False
