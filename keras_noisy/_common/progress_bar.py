"""What `fit` and `evaluate` print."""

import contextlib
import itertools
import math
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import keras

from keras_noisy._common import checks

_SHOWN = (
    "episode_return",
    "val_episode_return",
    "success_rate",
    "loss",
    "policy_q_value",
    "epsilon",
)
_BAR_WIDTH = 38


class ProgressBar:
    """One bar for a whole run (`verbose=1`), a line an epoch (2), or nothing (0).

    `"auto"` is the bar in a terminal or a notebook, and lines in a log file.
    """

    def __init__(self, verbose: Any, total: int | None, unit: str) -> None:
        self.verbose = checks.choice("verbose", verbose, ("auto", 0, 1, 2))
        if verbose == "auto":
            self.verbose = 1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 2
        self._total, self._unit, self._done = total, unit, 0
        self._bar = keras.utils.Progbar(
            total, interval=0.1, stateful_metrics=_SHOWN, unit_name=unit
        )
        self._values: list[tuple[str, float]] = []

    def advance(self, done: int) -> None:
        self._done = min(done, self._total or done)
        if self.verbose == 1:
            self._bar.update(self._done, self._values, finalize=False)

    def report(self, logs: dict[str, float]) -> None:
        shown = [(key, logs[key]) for key in _SHOWN if key in logs]
        self._values = [(key, value) for key, value in shown if not math.isnan(value)]
        if self.verbose == 1 and sys.stdout.isatty():
            # A line that wraps cannot be redrawn, so what does not fit is left out.
            room = (
                shutil.get_terminal_size().columns
                - _BAR_WIDTH
                - 2 * len(str(self._total or self._done))
            )
            widths = itertools.accumulate(len(f" - {k}: {v:.4e}") for k, v in self._values)
            self._values = self._values[: sum(width < room for width in widths)]
        if self.verbose == 2:
            values = "".join(f" - {key}: {value:.4g}" for key, value in self._values)
            total = f"/{self._total}" if self._total else ""
            print(f"{self._done}{total} {self._unit}s{values}", flush=True)

    @contextlib.contextmanager
    def noting(self, text: str) -> Iterator[None]:
        """Shows `text` beside the bar during a long wait, and erases it afterwards."""
        is_shown = self.verbose == 1 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        if is_shown:
            print(note := f" {text}...", end="", flush=True)
        try:
            yield
        finally:
            if is_shown:
                print("\b" * len(note) + " " * len(note) + "\b" * len(note), end="", flush=True)

    def close(self) -> None:
        if self.verbose == 1:
            self._bar.update(self._done, self._values, finalize=True)
