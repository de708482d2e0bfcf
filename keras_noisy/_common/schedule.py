"""A setting that changes with the number of environment steps."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from keras_noisy._common import checks

ScheduleLike = float | Sequence[tuple[float, float]]


class Schedule:
    """A constant, or `(step, value)` points: interpolated linearly, and constant past the ends."""

    def __init__(self, name: str, given: Any, low: float = 0.0, high: float = math.inf) -> None:
        self._is_constant = not isinstance(given, list | tuple)
        points = [(0, given)] if self._is_constant else given
        if not points or not all(isinstance(p, list | tuple) and len(p) == 2 for p in points):
            raise ValueError(
                f"`{name}` must be a number, or (step, value) points such as "
                f"[(0, 1.0), (10_000, 0.05)]. Received: {name}={given!r}"
            )
        self._steps = [checks.integer(f"step of {name}", step, 0) for step, _ in points]
        self._values = [checks.number(name, value, low, high) for _, value in points]
        if sorted(set(self._steps)) != self._steps:
            raise ValueError(f"The steps of `{name}` must increase. Received: {name}={given!r}")

    def __call__(self, step: int) -> float:
        steps = self._steps
        values = self._values
        if step >= steps[-1]:
            return values[-1]
        after = bisect.bisect_right(steps, step)
        if after == 0:
            return values[0]
        share = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
        return values[after - 1] + share * (values[after] - values[after - 1])

    @property
    def config(self) -> ScheduleLike:
        if self._is_constant:
            return self._values[0]
        return list(zip(self._steps, self._values, strict=True))


class Scheduled:
    """An attribute that takes a number or points, and keeps the `Schedule` as `_<name>`."""

    def __init__(self, low: float = 0.0, high: float = math.inf) -> None:
        self._low = low
        self._high = high

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return getattr(instance, f"_{self._name}").config

    def __set__(self, instance: object, value: ScheduleLike) -> None:
        setattr(instance, f"_{self._name}", Schedule(self._name, value, self._low, self._high))
