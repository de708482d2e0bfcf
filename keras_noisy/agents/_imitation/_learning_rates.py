"""Checks a list of learning-rate steps."""

from collections.abc import Mapping
from typing import Any

from keras_noisy._common import checks


def checked_steps(steps: Any) -> tuple[tuple[int, float], ...] | None:
    """Returns `(epoch, rate)` pairs, sorted."""
    if steps is None:
        return None
    try:
        pairs = sorted(
            (checks.integer("epoch", epoch, 0), checks.number("rate", rate))
            for epoch, rate in (steps.items() if isinstance(steps, Mapping) else steps)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`learning_rate_steps` must be (epoch, rate) pairs, such as [(0, 1e-3), (10, 1e-4)], "
            f"with no negative number. Received: learning_rate_steps={steps!r}"
        ) from error
    if len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"`learning_rate_steps` must give each epoch one rate. Received: {steps!r}"
        )
    return tuple(pairs)
