"""An agent's counters, and what a backup must know of the running `fit`."""

import copy
import dataclasses
import uuid
from typing import Any

from keras_noisy.training._evidence import Evidence

# A state has these entries only where they differ from the values here.
_IF_SET = {"fit_monitors": None, "fit_description": None, "head_start": 0}


@dataclasses.dataclass
class Progress:
    """How far an agent has been trained, over all its `fit` calls.

    Attributes:
        measured: The last value of each log that an epoch may have no data for.
        fit_end: Where the running `fit` will end, so that a backup can finish it.
        fit_began: Its starting time, so that loggers can tell its rows from an earlier run's.
        fit_bests: The best value that each of its monitoring callbacks has seen.
        fit_monitors: What else each of those remembers, such as the best weights.
        fit_description: What tells its backup from that of another `fit`.
        head_start: The steps that exploration's schedules skip, for what logged data has taught.
        stopping: Whether a callback has asked it to stop.
        resumed: Whether it began from a backup, so that some steps may be logged already.
        last_began: The `fit_began` of the last `fit` in this process.
        logs_updates: Whether the x-axis of the last run's curves counts updates, and not steps.
        run_id: Logs tell runs apart by it. A file keeps it, and no seed decides it.
        evidence: What the steps in this process have offered to learn from.
    """

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    epochs: int = 0
    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    fit_end: int | None = None
    fit_began: float | None = None
    fit_bests: list[float | None] | None = None
    fit_monitors: list[dict[str, Any]] | None = None
    fit_description: dict[str, Any] | None = None
    head_start: int = 0

    def __post_init__(self) -> None:
        # These are no fields, so they are not part of the state.
        self.stopping = False
        self.resumed = False
        self.last_began: float | None = None
        self.logs_updates = False
        self.run_id = uuid.uuid4().hex
        self.evidence = Evidence()

    @property
    def log_step(self) -> int:
        """The position on the x-axis of the curves."""
        return self.updates if self.logs_updates else self.env_steps

    @property
    def schedule_step(self) -> int:
        """The step that exploration's schedules see."""
        return self.env_steps + self.head_start

    def forget_fit(self) -> None:
        """Clears what belongs to one `fit`."""
        self.last_began = self.fit_began or self.last_began
        self.fit_end = None
        self.fit_began = None
        self.fit_bests = None
        self.fit_monitors = None
        self.fit_description = None

    def get_state(self) -> dict[str, Any]:
        state = dataclasses.asdict(self)
        return {key: value for key, value in state.items() if value or key not in _IF_SET}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(_IF_SET | copy.deepcopy(state))
