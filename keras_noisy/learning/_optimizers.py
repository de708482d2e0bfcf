"""The optimizer state of each objective."""

import collections
from typing import Any

import keras
import numpy as np
from keras.optimizers import LossScaleOptimizer

from keras_noisy.learning._decaying_adam import DecayingAdam
from keras_noisy.learning._objective import Objective
from keras_noisy.networks import Networks

#: For each objective, the indices of the agent's variables that its optimizer has slots for.
Layout = dict[str, list[int]]


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def rate_in_effect(optimizer: keras.Optimizer) -> float:
    inner = inner_optimizer(optimizer)
    return float(inner.learning_rate) * float(
        inner._share() if isinstance(inner, DecayingAdam) else 1
    )


def require_one_rate(optimizer: keras.Optimizer | None) -> None:
    """Refuses a `MultiOptimizer`, since logs, callbacks and objectives all go by one rate."""
    if hasattr(inner_optimizer(optimizer), "optimizers"):
        raise ValueError(
            "An agent takes one optimizer with one learning rate. To train some weights at "
            "another rate, give them an `Objective` with a `learning_rate_scale`. "
            f"Received: {type(inner_optimizer(optimizer)).__name__}"
        )


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    copy = type(optimizer).from_config(optimizer.get_config())
    vars(inner_optimizer(copy)).update(_settings(optimizer))
    return copy


class Optimizers:
    """Gives a lone objective the user's optimizer, and each of several a copy of it.

    A copy reads its learning rate from the original, which then only counts the updates.

    Attributes:
        objectives, trained: Each objective, and the variables that it trains, by name.
    """

    def __init__(self, shown: keras.Optimizer) -> None:
        self.shown = shown
        self._own: dict[str, keras.Optimizer] = {}
        self._built_for: dict[str, list[keras.Variable]] = {}
        self._set_aside: list[tuple[keras.Variable, np.ndarray]] = []

    def __getitem__(self, name: str) -> keras.Optimizer:
        return self._own[name]

    @property
    def variables(self) -> list[keras.Variable]:
        copies = [own for own in self._own.values() if own is not self.shown]
        return [variable for optimizer in (self.shown, *copies) for variable in optimizer.variables]

    def build(
        self,
        objectives: Any,
        networks: Networks,
        trainable: list[Any],
        every: list[Any],
        saved: Layout,
    ) -> None:
        """Makes what is missing, and passes the original's settings on to the copies.

        `every` is all the agent's variables. Those in `saved` get state even if they are frozen.
        """
        names = {x.name for x in keras.tree.flatten(objectives) if isinstance(x, Objective)}
        if not (isinstance(objectives, list | tuple) and 0 < len(objectives) == len(names)):
            raise ValueError(
                "`objectives` must return a list of `kn.agents.Objective`, each with a name of "
                f"its own. Received: {objectives!r:.200}"
            )
        self.objectives: dict[str, Objective] = {x.name: x for x in objectives}
        self.trained = {x.name: _trained_by(x, networks, trainable) for x in objectives}
        self._scales = {x.name: x.learning_rate_scale for x in objectives}
        lone = len(objectives) == 1 and objectives[0].learning_rate_scale == 1
        for name, variables in self.trained.items():
            if name not in self._own:
                self._own[name] = self.shown if lone else self._copy(name)
            if not lone:
                vars(inner_optimizer(self._own[name])).update(_settings(self.shown))
            if variables and not self._own[name].built:
                chosen = set(saved.get(name, ())) | set(_places(variables, every))
                self._built_for[name] = [v for place, v in enumerate(every) if place in chosen]
                _build_whole(self._own[name], self._built_for[name], self._unbuilt)
            if not set(map(id, variables)) <= set(map(id, self._built_for.get(name, variables))):
                raise ValueError("Some weights were unfrozen: call `compile` with a new optimizer.")
        if not (lone or self.shown.built):  # Or `BackupAndRestore` would build it for every weight.
            _build_whole(self.shown, [], self._unbuilt)

    def layout(self, every: list[keras.Variable]) -> Layout:
        return {k: _places(self._built_for.get(k, v), every) for k, v in self.trained.items()}

    def matched(self, values: list[Any], saved: Layout, every: list[Any], weights: Any) -> Any:
        """Returns saved `values` for `variables`. A weight that has none starts afresh.

        `weights` are the saved values of `every`. It returns `None` if the optimizer was another.
        """
        own = self.layout(every)
        if saved.keys() != own.keys() or len(names := self._slots(saved, every)) != len(values):
            return None
        known = dict(zip(names, values, strict=True))
        for name, places in own.items():
            for ending in _weight_like_slots(self.shown):
                known = {(name, f"v{i}{ending}", 1): weights[i] for i in places} | known
        slots = zip(self._slots(own, every), self.variables, strict=True)
        return [known.get(slot, variable.numpy()) for slot, variable in slots]

    def _slots(self, layout: Layout, every: list[keras.Variable]) -> list[Any]:
        """Names each of the `variables` that a layout would give, by building on stand-ins."""
        names = [("", v.name) for v in self.shown.variables if self.shown not in self._own.values()]
        for name, own in self._own.items():
            twin, shapes = self._unbuilt(own), {i: (1,) * every[i].ndim for i in layout[name]}
            if shapes:
                twin.build(
                    [keras.Variable("zeros", x, "float32", name=f"v{i}") for i, x in shapes.items()]
                )
            names += [(name, variable.name) for variable in twin.variables]
        seen: collections.Counter[Any] = collections.Counter()
        return [(*name, seen.update([name]) or seen[name]) for name in names]  # type: ignore[func-returns-value]

    def slots(self, name: str, ending: str) -> list[keras.Variable]:
        """Returns one kind of an objective's state, such as "_momentum", for each weight."""
        own = [v for v in self._own[name].variables if v.name.endswith(ending)]
        by_weight = dict(zip(map(id, self._built_for[name]), own, strict=True))
        return [by_weight[id(variable)] for variable in self.trained[name]]

    def can_copy(self) -> bool:
        """Whether `copy_for` and `slots` work. They need a config, and state that `build` made."""
        try:
            inner_optimizer(self.shown).get_config()
        except NotImplementedError:  # A learning-rate schedule with no config.
            return False
        return self._built_for.keys() == self.trained.keys()

    def copy_for(self, name: str) -> keras.Optimizer:
        """Returns an unbuilt optimizer that would step as that of an objective does."""
        copy = self._copy(name)
        vars(inner_optimizer(copy)).update(_settings(self.shown))
        return copy

    def _unbuilt(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        if optimizer is self.shown:
            return unbuilt_copy(optimizer)
        return self.copy_for(next(k for k, own in self._own.items() if own is optimizer))

    def count_update(self) -> None:
        """Moves the original's schedule on, where no objective does."""
        if self.shown not in self._own.values():
            inner_optimizer(self.shown).variables[0].assign_add(1)

    def assign_averages(self) -> None:
        """Puts the average of each trained weight in its place, where an optimizer keeps one."""
        for name, trained in self.trained.items():
            inner, variables = inner_optimizer(self._own[name]), self._built_for.get(name, trained)
            if inner.use_ema and trained and int(inner.iterations):  # An average starts as zeros.
                frozen = [(v, v.numpy()) for v in variables if not v.trainable]
                inner.finalize_variable_values(variables)
                for variable, value in frozen:
                    variable.assign(value)

    def follow_weights(self) -> None:
        """Sets each slot that stands for a weight to that weight, or it would undo a change."""
        for name, variables in self._built_for.items():
            for ending in _weight_like_slots(self.shown):
                slots = [v for v in self._own[name].variables if v.name.endswith(ending)]
                if len(slots) == len(variables):
                    for slot, variable in zip(slots, variables, strict=True):
                        slot.assign(variable)

    def follow_weights_until_first_update(self) -> None:
        """A schedule-free optimizer's first update returns to the weights that it was built on."""
        if _is_schedule_free(self.shown) and not int(inner_optimizer(self.shown).iterations):
            self.follow_weights()

    def rate_logs(self) -> dict[str, float]:
        """Returns the rate in effect of each objective that has an optimizer of its own."""
        copies = {name: own for name, own in self._own.items() if own is not self.shown}
        return {f"{name}_learning_rate": rate_in_effect(own) for name, own in copies.items()}

    def swap_averages(self, averaged: bool) -> None:
        """As `assign_averages`, until a call with `False` puts the weights back."""
        if averaged and not self._set_aside:
            self._set_aside = [(v, v.numpy()) for own in self.trained.values() for v in own]
            self.assign_averages()
        while self._set_aside and not averaged:
            variable, value = self._set_aside.pop()
            variable.assign(value)

    def _copy(self, name: str) -> keras.Optimizer:
        inner = inner_optimizer(self.shown)
        rate = {"learning_rate": lambda: inner.learning_rate * self._scales[name]}
        copy = type(inner).from_config(inner.get_config() | rate)
        if inner is self.shown:
            return copy
        return LossScaleOptimizer(copy, self.shown.initial_scale, self.shown.dynamic_growth_steps)


def _is_schedule_free(optimizer: keras.Optimizer) -> bool:
    return isinstance(
        inner_optimizer(optimizer), getattr(keras.optimizers, "ScheduleFreeAdamW", ())
    )


def _weight_like_slots(optimizer: keras.Optimizer) -> list[str]:
    """Returns how the names end of the slots that hold a version of their weight."""
    endings = []
    if inner_optimizer(optimizer).use_ema:
        endings.append("_average")
    if _is_schedule_free(optimizer):
        endings.append("_momentum")
    return endings


def _build_whole(optimizer: keras.Optimizer, variables: list[Any], unbuilt: Any) -> None:
    """Keras marks an optimizer as built before it is, so one that fails halfway is started anew."""
    try:
        optimizer.build(variables)
    except BaseException:
        fresh = vars(unbuilt(optimizer))
        vars(optimizer).clear()
        vars(optimizer).update(fresh)
        raise


def _places(variables: list[keras.Variable], every: list[keras.Variable]) -> list[int]:
    chosen = set(map(id, variables))
    return [place for place, variable in enumerate(every) if id(variable) in chosen]


def _trained_by(objective: Objective, networks: Networks, trainable: list[Any]) -> list[Any]:
    parts = trainable if objective.trains is None else objective.trains
    parts = [networks.get(part).model if isinstance(part, str) else part for part in parts]
    chosen = {id(v) for part in parts for v in getattr(part, "variables", [part]) if v.trainable}
    if not chosen <= set(map(id, trainable)):
        raise ValueError(
            f"The objective {objective.name!r} trains weights that the agent would not save. Add "
            "their model with `add_network`, or make them with `self.add_weight`."
        )
    return [variable for variable in trainable if id(variable) in chosen]


def _settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Returns what may have been set since it was made. The exclusions are in no config."""
    inner = inner_optimizer(optimizer)
    names = inner.get_config().keys() - {"name", "learning_rate"}
    return {k: v for k, v in vars(inner).items() if k in names or "exclude_from_weight_decay" in k}
