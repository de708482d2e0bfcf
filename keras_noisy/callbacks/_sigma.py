"""What the sigma callbacks share: when they write, and for which model."""

import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import keras
import tensorflow as tf

from keras_noisy.agents import Agent
from keras_noisy.callbacks._clock import Clock, checked_step
from keras_noisy.callbacks._runs import Fit, begin_fit
from keras_noisy.callbacks._watched import Watched
from keras_noisy.layers import noise_effect

#: What Keras hands to a hook.
Logs = dict[str, Any]
#: Where a callback writes one run.
Curve = TypeVar("Curve")


def run_name(run: object) -> str | None:
    if run is None:
        return None
    if not (isinstance(run, str | numbers.Integral) and str(run).strip()):
        raise ValueError(f"`run` must be a name, an integer or None. Received: run={run!r}")
    return str(run)


class _Written(NamedTuple):
    """The last call of `write` for one model."""

    model: "weakref.ref[keras.Model]"
    step: int
    curve: Any


class SigmaCallback(keras.callbacks.Callback, Generic[Curve]):
    """Logs sigma from Keras's hooks, or from `write`. A subclass says where it goes.

    A user's own loop may leave out any hook but `on_epoch_end`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watched: Watched | None = None
        self._curve: Curve | None = None
        self._start: tuple[int, Any] | None = None
        self._first_step = 0
        self._layer_logs: Logs = {}
        self._written: list[_Written] = []

    def write(
        self,
        model: keras.Model,
        step: int,
        target: keras.Model | None = None,
        observations: Any = None,
        *,
        logs: Mapping[str, Any] | None = None,
        action_mask: Any = None,
        q_values: Callable[[Any], Any] | None = None,
    ) -> Logs:
        """Logs a model now, from your own training loop. Call it at step 0 too.

        The values are on disk when it returns. Each model has its own curve, and a step below the
        last one begins a new curve. Sigma is written once for a step.

        Args:
            model: A built model, or an agent.
            step: The place on the x-axis.
            target: Its target network, if you want that sigma too.
            observations: A batch on which to measure `kn.layers.noise_effect`. That draws from no
                random stream of yours.
            logs: Numbers of your own, such as `{"episode_return": 200}`.
            action_mask, q_values: As in `kn.layers.noise_effect`.

        Returns:
            `logs`, with `sigma/online/PATH` and `sigma/target/PATH`. With `observations`, also
            `noise_disagreement`, `action_gap`, `noise_spread` and `layer_disagreement/PATH`.
        """
        if not tf.executing_eagerly():
            raise ValueError("`write` reads the weights now, so call it outside `tf.function`.")
        _require_model("model", model)
        if target is not None:
            _require_model("target", target)
        if isinstance(model, Agent) and not (target is None and observations is None):
            raise ValueError(
                "An agent has its own target network, and its runs log the effect of its noise. "
                "Leave out `target` and `observations`."
            )
        step = checked_step(step)
        found = dict(logs or {})
        if observations is not None:
            found |= _effect_logs(model, observations, action_mask, q_values)
        watched = Watched(model, target)
        self._add_point(self._curve_for_write(watched, step), watched, step, found)
        return found | watched.sigma_logs()

    def close(self) -> None:
        """Ends the curves of `write`. It is needed only after a warning that values are kept."""
        written = self._written
        self._written = []
        for each in written:
            self._close(each.curve)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.on_train_end()
        if self.model is None:
            raise ValueError(
                f"{type(self).__name__} has no model. Pass one to `keras.callbacks.CallbackList` "
                "as `model=`, or call `write(model, step)` in place of the hooks."
            )
        self._prepare()
        self._watched = Watched(self.model)
        self._clock = Clock(self.model)
        self._start = self._clock.at_start(), self._read(self._watched)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._curve is None:
            self._start = None  # A callback later in the list may have restored a backup.
            self._running()

    def on_layer_logs(self, measure: Callable[[], Logs]) -> None:
        """An agent calls this before `on_epoch_end`. `measure` gives `layer_disagreement/PATH`."""
        self._layer_logs = measure()

    def on_train_end(self, logs: Logs | None = None) -> None:
        curve = self._curve
        self._curve = None
        self._watched = None
        self._start = None
        self._layer_logs = {}
        if curve is not None:
            self._close(curve)

    def on_train_abort(self) -> None:
        self.on_train_end()

    def _running(self, logs: Logs | None = None) -> tuple[Curve, Watched]:
        """Returns the curve and the model of the hooks. The first call logs where they began."""
        if self._watched is None or self._watched.model is not self.model:
            self.on_train_begin()
        watched = self._watched
        assert watched is not None
        if self._curve is None:
            step, reading = self._start or (self._clock.at_start(), self._read(watched))
            self._curve = self._open(begin_fit(self.model, self.params), step, reading)
            self._first_step = step
        if logs and "step" in logs and not isinstance(self.model, Agent):
            step = checked_step(logs["step"])
            if step < self._first_step:  # The loop counts otherwise than the optimizer does.
                self._close(self._curve)
                fit = begin_fit(self.model, self.params)
                self._curve = self._open(fit, step, self._read(watched))
                self._first_step = step
        return self._curve, watched

    def _curve_for_write(self, watched: Watched, step: int) -> Curve:
        curve = None
        has_fallen = False
        for each in self._written.copy():
            is_same = each.model() is watched.model
            if is_same or each.model() is None:
                self._written.remove(each)
                if is_same and step >= each.step:
                    curve = each.curve
                else:
                    has_fallen |= is_same
                    self._close(each.curve)
        if curve is None:
            self._prepare()
            fit = begin_fit(watched.model, {"step_unit": "steps"})
            if has_fallen:  # It goes on with none of the curves that this model had before.
                fit.earlier_fits.intersection_update({fit.fit_id})
            curve = self._open(fit, step, self._read(watched))
        self._written.append(_Written(weakref.ref(watched.model), step, curve))
        return curve

    # A subclass defines these.

    def _prepare(self) -> None:
        """Refuses a destination that cannot be written."""
        raise NotImplementedError

    def _read(self, watched: Watched) -> Any:
        """Returns what `_open` needs to know of the model as it is now."""
        raise NotImplementedError

    def _open(self, fit: Fit, step: int, reading: Any) -> Curve:
        """Finds or begins the curve of `fit`, and writes its starting point."""
        raise NotImplementedError

    def _add_point(self, curve: Curve, watched: Watched, step: int, logs: Logs) -> None:
        raise NotImplementedError

    def _close(self, curve: Curve) -> None:
        raise NotImplementedError


def _require_model(name: str, model: object) -> None:
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"`{name}` must be a Keras model. Received: {model!r:.200}")
    if not model.built:
        raise ValueError(
            f"`{name}` has no weights yet. Give '{model.name}' a `keras.Input`, or call it once."
        )


def _effect_logs(
    model: keras.Model, observations: Any, action_mask: Any, q_values: Callable[[Any], Any] | None
) -> Logs:
    # Each call tries the same samples, so only the model and the observations move the curves.
    effect = noise_effect(model, observations, seed=0, action_mask=action_mask, q_values=q_values)
    logs = {
        "noise_disagreement": effect["disagreement"],
        "action_gap": effect["action_gap"],
        "noise_spread": effect["spread"],
    }
    for path, share in effect["layers"].items():
        logs[f"layer_disagreement/{path}"] = share
    return logs
