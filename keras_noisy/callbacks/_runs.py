"""Decides which curve of a log a `fit` goes on with. Every kind of log uses this one rule."""

import dataclasses
import hashlib
import uuid
import weakref
from collections.abc import Mapping

import keras

from keras_noisy.agents import Agent, Summary

_ID_LENGTH = 12
# The fits that each model has logged in this process.
_FITS: "weakref.WeakKeyDictionary[keras.Model, set[str]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class CurveEnd:
    """The last point of a curve.

    Attributes:
        fit_id: The `fit` that logged it.
        unit: What `step` counts: `"steps"` or `"updates"`.
        fingerprint: A hash of the model's values there. Forks of one checkpoint differ in it.
    """

    run_id: str
    fit_id: str
    unit: str
    step: int
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class Fit:
    """One call of `fit`.

    Attributes:
        fit_id: A `fit` that a backup resumes has the id of the one that was interrupted.
        agent_id: The id that the agent saves. Its forks share it. A plain model has none.
        unit: What its steps count.
        earlier_fits: The ids of the fits that this very model object has logged.
    """

    fit_id: str
    agent_id: str | None
    unit: str
    earlier_fits: set[str]

    def new_run_id(self, suffix: str | None = None) -> str:
        """Returns the id of a curve that begins with this `fit`."""
        return f"{self.agent_id or 'model'}-{suffix or self.fit_id}"

    def curve_to_extend(
        self, ends: Mapping[str, CurveEnd], step: int, fingerprint: str
    ) -> str | None:
        """Returns the key of the curve to go on with from `step`, or `None` for a new curve."""
        same_object = []
        same_values = []
        for key, end in ends.items():
            if end.fit_id == self.fit_id:
                return key
            if end.unit != self.unit or end.step > step:
                continue
            # Without an id, only trained values identify a model: many start with equal ones.
            is_related = end.run_id.startswith(self.agent_id) if self.agent_id else step > 0
            if is_related and end.step == step and end.fingerprint == fingerprint:
                same_values.append(key)
            if end.fit_id in self.earlier_fits and (is_related or not self.agent_id):
                same_object.append(key)
        both = [key for key in same_values if key in same_object]
        same_object.sort(key=lambda key: -ends[key].step)
        return next(iter(both or same_values or same_object), None)


def begin_fit(model: keras.Model, params: Mapping[str, object] | None) -> Fit:
    """Identifies the `fit` that is starting. An agent has restored its backup by now."""
    if isinstance(model, Agent):
        progress = Summary(model).progress
        began = progress.fit_began
        # A callback that is driven by hand has no `fit` around it.
        fit_id = new_id() if began is None else digest(f"{progress.run_id} {began!r}".encode())
        agent_id = progress.run_id[:_ID_LENGTH]
        unit = str((params or {}).get("step_unit", "steps"))
    else:
        fit_id = new_id()
        agent_id = None
        unit = str((params or {}).get("step_unit", "updates"))
    earlier_fits = _FITS.setdefault(model, set())
    earlier_fits.add(fit_id)
    return Fit(fit_id=fit_id, agent_id=agent_id, unit=unit, earlier_fits=earlier_fits)


def new_id() -> str:
    return uuid.uuid4().hex[:_ID_LENGTH]


def digest(*parts: bytes) -> str:
    combined = hashlib.sha256()
    for part in parts:
        combined.update(part)
    return combined.hexdigest()[:_ID_LENGTH]
