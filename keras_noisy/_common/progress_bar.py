"""What `fit` and `evaluate` print."""

import math
import shutil
import sys
import textwrap

import tqdm

from keras_noisy._common import checks

# The most telling logs come first, since a narrow terminal has no room for the last ones.
_SHOWN = (
    "episode_return",
    "val_episode_return",
    "success_rate",
    "loss",
    "policy_q_value",
    "epsilon",
)
_WITH_TOTAL = "{n}/{total} {unit}s |{bar:10}| {elapsed}<{remaining}{postfix}"
_WITHOUT_TOTAL = "{n} {unit}s, {elapsed}{postfix}"
# The columns that the bar's line may take before its logs.
_BAR_COLUMNS = 54


def checked_verbose(verbose: int | str) -> int:
    """Returns 0, 1 or 2. `"auto"` is the bar in a terminal or a notebook, and lines in a log."""
    if checks.choice("verbose", verbose, ("auto", 0, 1, 2)) != "auto":
        return int(verbose)
    is_watched = sys.stdout.isatty() or "ipykernel" in sys.modules
    return 1 if is_watched else 2


class ProgressBar:
    """One bar for a whole run (`verbose=1`), a line an epoch (2), or nothing (0)."""

    def __init__(self, verbose: int | str, total: int | None, unit: str) -> None:
        self.verbose = checked_verbose(verbose)
        self._total = total
        self._unit = unit
        self._done = 0
        self._bar: tqdm.tqdm | None = None
        if self.verbose == 1:
            size = shutil.get_terminal_size()  # tqdm shows nothing in a terminal of unknown size.
            self._bar = tqdm.tqdm(
                total=total,
                unit=unit,
                bar_format=_WITH_TOTAL if total else _WITHOUT_TOTAL,
                file=sys.stdout,
                ncols=size.columns - 1 if sys.stdout.isatty() else None,
                nrows=size.lines,
                miniters=1,
            )

    def advance(self, done: int) -> None:
        """Notes how many units are done in all."""
        self._done = min(done, self._total or done)
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)

    def report(self, logs: dict[str, float]) -> None:
        """Shows an epoch's main logs, without those that the epoch did not measure."""
        measured = [name for name in _SHOWN if not math.isnan(logs.get(name, math.nan))]
        if self._bar is not None:
            text = " ".join(f"{name}={logs[name]:.4g}" for name in measured)
            if self._bar.ncols:  # tqdm would cut a line that is too long in the middle of a number.
                room = max(1, self._bar.ncols - _BAR_COLUMNS)
                text = textwrap.shorten(text, room, placeholder="", break_long_words=False)
            self._bar.set_postfix_str(text, refresh=False)
        elif self.verbose == 2:
            count = f"{self._done}/{self._total}" if self._total else self._done
            values = [f"{name}: {logs[name]:.4g}" for name in measured]
            print(f"{count} {self._unit}s", *values, sep=" - ", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
