"""Learning rates that change in steps, at given epochs."""

from collections.abc import Iterable, Mapping

import keras

from keras_noisy._common import checks

Steps = tuple[tuple[int, float], ...]


def checked_steps(steps: Iterable[tuple[int, float]] | Mapping[int, float] | None) -> Steps | None:
    """Returns `(epoch, rate)` pairs, sorted."""
    if steps is None:
        return None
    given = steps.items() if isinstance(steps, Mapping) else steps
    try:
        pairs = sorted(
            (checks.integer("epoch", epoch, 0), checks.number("rate", rate))
            for epoch, rate in given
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


def take_step(steps: Steps, epoch: int, optimizer: keras.Optimizer) -> None:
    """Sets the learning rate at a listed epoch, or on a new optimizer.

    Between those epochs, a callback may change it.
    """
    if isinstance(optimizer.get_config()["learning_rate"], dict):
        raise ValueError(
            "`learning_rate_steps` cannot change an optimizer that has a schedule. Compile with a "
            "number as its learning rate, or leave `learning_rate_steps` out."
        )
    reached = {start: rate for start, rate in steps if start <= epoch}
    is_new_optimizer = int(optimizer.iterations) == 0
    if reached and (epoch in reached or is_new_optimizer):
        optimizer.learning_rate = reached[max(reached)]
