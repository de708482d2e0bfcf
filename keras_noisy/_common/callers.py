"""Warnings that point at the user's own line."""

import inspect
import warnings

_BETWEEN = ("keras_noisy", "keras", "contextlib")


def warn_at_caller(message: str) -> None:
    """Warns from the nearest frame outside the library, however many lie in between."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
