"""Lets an agent train in one run at a time."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar

from keras_noisy.learning import Objective

_OPENING = threading.Lock()


class _Closable(Protocol):
    def close(self) -> None: ...


_Resource = TypeVar("_Resource", bound=_Closable)


@dataclasses.dataclass(frozen=True)
class ExpectedBackup:
    """What a backup must be of, for the `fit` that is starting to take it.

    Attributes:
        description: The JSON values that a rerun of the same program would repeat.
        last_began: When this agent began its last `fit`, which it may always finish.
    """

    description: dict[str, Any]
    last_began: float | None

    def is_own(self, saved_progress: dict[str, Any]) -> bool:
        """Whether this very agent wrote the backup."""
        return self.last_began is not None and saved_progress["fit_began"] == self.last_began

    def differences(self, saved_progress: dict[str, Any]) -> dict[str, Any]:
        """Returns the backup's value of each thing in which its `fit` differs from this one."""
        saved = saved_progress.get("fit_description", {})
        return {key: value for key, value in saved.items() if self.description.get(key) != value}


class OpenRun:
    """One call of `fit` or `fit_offline`, or one `Interaction`. A `with` block closes it.

    Callbacks call the agent's methods, and those read here what the run expects of them.

    Attributes:
        objectives: Returns what the run minimises. With `None` that is the algorithm's usual ones.
        expected_backup: Set while a backup is restored.
        has_open_episodes: Whether a new state would not fit the steps that are under way.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.thread = threading.get_ident()
        self.is_open = True
        self.objectives: Callable[[], list[Objective]] | None = None
        self.expected_backup: ExpectedBackup | None = None
        self.has_open_episodes = True
        self._resources = contextlib.ExitStack()

    def closing(self, resource: _Resource) -> _Resource:
        """Returns `resource`, and closes it at the end of the run."""
        self._resources.callback(resource.close)
        return resource

    @contextlib.contextmanager
    def between_episodes(self) -> Iterator[None]:
        self.has_open_episodes = False
        try:
            yield
        finally:
            self.has_open_episodes = True

    @contextlib.contextmanager
    def expecting(self, backup: ExpectedBackup) -> Iterator[None]:
        self.expected_backup = backup
        try:
            yield
        finally:
            self.expected_backup = None

    def close(self) -> None:
        self.is_open = False
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class RunLock:
    """Knows an agent's open run, by a weak reference, so that a dropped one blocks nothing."""

    def __init__(self) -> None:
        self._last: weakref.ref[OpenRun] | None = None

    @property
    def current(self) -> OpenRun | None:
        run = None if self._last is None else self._last()
        return run if run is not None and run.is_open else None

    @property
    def objectives(self) -> Callable[[], list[Objective]] | None:
        run = self.current
        return None if run is None else run.objectives

    @property
    def expected_backup(self) -> ExpectedBackup | None:
        run = self.current
        return None if run is None else run.expected_backup

    def open(self, method: str) -> OpenRun:
        """Starts a run, or raises if one is open."""
        with _OPENING:
            self.require_idle(method)
            run = OpenRun(method)
            self._last = weakref.ref(run)
        return run

    def require_idle(self, method: str) -> None:
        """Refuses a call of `method` while a run is open."""
        run = self.current
        if run is None:
            return
        if run.method == "interact":
            way_on = "Call `close()` on that run first."
        elif run.thread != threading.get_ident():
            way_on = "Wait for that thread, or give each thread an agent of its own."
        else:
            way_on = "Call it afterwards. A callback may call `set_weights`."
        raise ValueError(
            f"This agent is learning in `{run.method}`, and `{method}` would mix two runs. {way_on}"
        )

    def require_own_thread(self, method: str) -> None:
        """As `require_idle`, but lets the callbacks of a `fit` call `method`."""
        run = self.current
        if run is not None and (run.method == "interact" or run.thread != threading.get_ident()):
            self.require_idle(method)

    def require_between_episodes(self, method: str) -> None:
        """As `require_idle`, but lets a callback call `method` at the start or the end of a run."""
        run = self.current
        if run is not None and (run.has_open_episodes or run.thread != threading.get_ident()):
            self.require_idle(method)
