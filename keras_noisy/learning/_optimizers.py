"""The optimizer state of each objective."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras.optimizers import LossScaleOptimizer

from keras_noisy.learning._decaying_adam import DecayingAdam
from keras_noisy.learning._objective import AddOnObjective, Objective
from keras_noisy.networks import Networks

# A smaller step is lost in the rounding of a float32 weight.
_LEAST_RATE = 1e-8

Variables = Sequence[keras.Variable]
#: For each objective, the indices of the agent's variables that its optimizer has slots for.
Coverage = dict[str, list[int]]


class _SlotName(NamedTuple):
    """Identifies one variable of an optimizer, whichever other weights the optimizer covers."""

    objective: str
    variable: str
    occurrence: int


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def rate_in_effect(optimizer: keras.Optimizer) -> float:
    inner = inner_optimizer(optimizer)
    if isinstance(inner, DecayingAdam):
        return float(inner.learning_rate) * float(inner.rate_share())
    return float(inner.learning_rate)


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
    _pass_settings(source=optimizer, copy=copy)
    return copy


class Optimizers:
    """Gives an algorithm's lone objective the user's optimizer, and any other objective a copy.

    A copy reads its learning rate from the original. If no objective uses the original, it only
    counts the updates.

    Attributes:
        shown: The original, which is `agent.optimizer`.
        objectives: Each objective, by name.
        trained: The variables that each objective trains.
        trained_networks: The names of the networks that hold any of those.
    """

    def __init__(self, shown: keras.Optimizer) -> None:
        self.shown = shown
        self.objectives: dict[str, Objective] = {}
        self.trained: dict[str, list[keras.Variable]] = {}
        self.trained_networks: dict[str, list[str]] = {}
        self._own: dict[str, keras.Optimizer] = {}
        self._built_for: dict[str, list[keras.Variable]] = {}
        self._set_aside: list[tuple[keras.Variable, np.ndarray]] = []

    def __getitem__(self, name: str) -> keras.Optimizer:
        return self._own[name]

    @property
    def variables(self) -> list[keras.Variable]:
        optimizers = [self.shown, *self._copies().values()]
        return [variable for optimizer in optimizers for variable in optimizer.variables]

    def build(
        self,
        objectives: Sequence[Objective],
        networks: Networks,
        trainable: Variables,
        every: Variables,
        saved: Coverage,
    ) -> None:
        """Makes what is missing, and passes the original's settings on to the copies.

        `every` is all the agent's variables. Those in `saved` get state even if they are frozen.
        """
        require_objectives(objectives)
        self.objectives = {objective.name: objective for objective in objectives}
        self.trained = {x.name: _trained_by(x, networks, trainable) for x in objectives}
        self.trained_networks = {
            name: _networks_with(variables, networks) for name, variables in self.trained.items()
        }
        first, *others = objectives
        is_lone = first.learning_rate_scale == 1 and all(
            isinstance(x, AddOnObjective) for x in others
        )
        for name, variables in self.trained.items():
            if name not in self._own:
                uses_shown = is_lone and name == first.name
                self._own[name] = self.shown if uses_shown else self.copy_for(name)
            optimizer = self._own[name]
            if optimizer is not self.shown:
                _pass_settings(source=self.shown, copy=optimizer)
            if variables and not optimizer.built:
                chosen = set(saved.get(name, ())) | set(_places(variables, every))
                self._built_for[name] = [v for place, v in enumerate(every) if place in chosen]
                _build_whole(
                    optimizer, self._built_for[name], functools.partial(self._unbuilt, name)
                )
            if not _ids(variables) <= _ids(self._built_for.get(name, variables)):
                raise ValueError("Some weights were unfrozen: call `compile` with a new optimizer.")
        if not (is_lone or self.shown.built):
            # Otherwise `BackupAndRestore` would build it for every weight.
            _build_whole(self.shown, [], functools.partial(unbuilt_copy, self.shown))

    def coverage(self, every: Variables) -> Coverage:
        return {
            name: _places(self._built_for.get(name, trained), every)
            for name, trained in self.trained.items()
        }

    def matched(
        self,
        values: Sequence[np.ndarray],
        saved: Coverage,
        every: Variables,
        weights: Sequence[np.ndarray],
    ) -> list[np.ndarray] | None:
        """Returns saved `values` for `variables`. A weight that has none starts afresh.

        `weights` are the saved values of `every`. It returns `None` if the optimizer was another.
        """
        coverage = self.coverage(every)
        if saved.keys() != coverage.keys():
            return None
        saved_names = self._slot_names(saved, every)
        if len(saved_names) != len(values):
            return None
        known = dict(zip(saved_names, values, strict=True))
        for name, places in coverage.items():
            for ending in _weight_like_slots(self.shown):
                for place in places:
                    known.setdefault(_SlotName(name, f"v{place}{ending}", 1), weights[place])
        slots = zip(self._slot_names(coverage, every), self.variables, strict=True)
        return [known.get(name, variable.numpy()) for name, variable in slots]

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
        inner = inner_optimizer(self.shown)

        def learning_rate() -> keras.KerasTensor:
            return inner.learning_rate * self.objectives[name].learning_rate_scale

        copy = type(inner).from_config(inner.get_config() | {"learning_rate": learning_rate})
        if inner is not self.shown:
            copy = LossScaleOptimizer(
                copy,
                initial_scale=self.shown.initial_scale,
                dynamic_growth_steps=self.shown.dynamic_growth_steps,
            )
        _pass_settings(source=self.shown, copy=copy)
        return copy

    def learns(self) -> bool:
        """Whether an update would change any weight."""
        return rate_in_effect(self.shown) > _LEAST_RATE

    def count_update(self) -> None:
        """Moves the original's schedule on, where no objective does."""
        if self.shown not in self._own.values():
            inner_optimizer(self.shown).variables[0].assign_add(1)

    @property
    def keeps_averages(self) -> bool:
        """Whether the user has asked the optimizer for averages of the weights."""
        return any(inner_optimizer(optimizer).use_ema for optimizer in self._own.values())

    def assign_averages(self) -> None:
        """Puts the average of each trained weight in its place, where an optimizer keeps one."""
        for name, trained in self.trained.items():
            inner = inner_optimizer(self._own[name])
            variables = self._built_for.get(name, trained)
            if inner.use_ema and trained and int(inner.iterations):  # An average starts as zeros.
                frozen = [(v, v.numpy()) for v in variables if not v.trainable]
                inner.finalize_variable_values(variables)
                for variable, value in frozen:
                    variable.assign(value)

    def swap_averages(self, averaged: bool) -> None:
        """As `assign_averages`, until a call with `False` puts the weights back."""
        if averaged and not self._set_aside:
            self._set_aside = [(v, v.numpy()) for own in self.trained.values() for v in own]
            self.assign_averages()
        while self._set_aside and not averaged:
            variable, value = self._set_aside.pop()
            variable.assign(value)

    def weight_like_slots(self) -> list[dict[int, keras.Variable]]:
        """Returns each kind of slot that holds a version of its weight, by the weight's `id`."""
        found = []
        for name, variables in self._built_for.items():
            for ending in _weight_like_slots(self.shown):
                slots = [v for v in self._own[name].variables if v.name.endswith(ending)]
                if len(slots) == len(variables):
                    found.append(dict(zip(map(id, variables), slots, strict=True)))
        return found

    def follow_weights(self) -> None:
        """Sets each slot that stands for a weight to that weight, or it would undo a change."""
        weights = {id(v): v for variables in self._built_for.values() for v in variables}
        for slots in self.weight_like_slots():
            for key, slot in slots.items():
                slot.assign(weights[key])

    def follow_weights_until_first_update(self) -> None:
        """A schedule-free optimizer's first update returns to the weights that it was built on."""
        if _is_schedule_free(self.shown) and not int(inner_optimizer(self.shown).iterations):
            self.follow_weights()

    def rate_logs(self) -> dict[str, float]:
        """Returns the rate in effect of each objective that has an optimizer of its own."""
        return {f"{name}_learning_rate": rate_in_effect(x) for name, x in self._copies().items()}

    def _copies(self) -> dict[str, keras.Optimizer]:
        return {name: own for name, own in self._own.items() if own is not self.shown}

    def _unbuilt(self, name: str) -> keras.Optimizer:
        """Returns what an objective's optimizer was before it was built."""
        if self._own[name] is self.shown:
            return unbuilt_copy(self.shown)
        return self.copy_for(name)

    def _slot_names(self, coverage: Coverage, every: Variables) -> list[_SlotName]:
        """Names each of the `variables` that a coverage would give, by building on stand-ins."""
        pairs = []
        if self.shown not in self._own.values():
            pairs += [("", variable.name) for variable in self.shown.variables]
        for name in self._own:
            optimizer = self._unbuilt(name)
            stand_ins = [
                keras.Variable("zeros", (1,) * every[place].ndim, "float32", name=f"v{place}")
                for place in coverage[name]
            ]
            if stand_ins:
                optimizer.build(stand_ins)
            pairs += [(name, variable.name) for variable in optimizer.variables]
        occurrences: collections.Counter[tuple[str, str]] = collections.Counter()
        names = []
        for objective, variable in pairs:
            occurrences[objective, variable] += 1
            names.append(_SlotName(objective, variable, occurrences[objective, variable]))
        return names


def require_objectives(objectives: object) -> None:
    """Refuses anything but a list of objectives with distinct names."""
    names = {x.name for x in keras.tree.flatten(objectives) if isinstance(x, Objective)}
    if not (isinstance(objectives, list | tuple) and 0 < len(objectives) == len(names)):
        raise ValueError(
            "`objectives` must return a list of `kn.agents.Objective`, each with a name of "
            f"its own. Received: {objectives!r:.200}"
        )


def _is_schedule_free(optimizer: keras.Optimizer) -> bool:
    # Not every supported Keras has the class.
    kind = getattr(keras.optimizers, "ScheduleFreeAdamW", ())
    return isinstance(inner_optimizer(optimizer), kind)


def _weight_like_slots(optimizer: keras.Optimizer) -> list[str]:
    """Returns how the names end of the slots that hold a version of their weight."""
    endings = []
    if inner_optimizer(optimizer).use_ema:
        endings.append("_average")
    if _is_schedule_free(optimizer):
        endings.append("_momentum")
    return endings


def _build_whole(
    optimizer: keras.Optimizer, variables: Variables, make_unbuilt: Callable[[], keras.Optimizer]
) -> None:
    """Keras marks an optimizer as built before it is, so one that fails halfway is started anew."""
    try:
        optimizer.build(variables)
    except BaseException:
        fresh = vars(make_unbuilt())
        vars(optimizer).clear()
        vars(optimizer).update(fresh)
        raise


def _ids(variables: Variables) -> set[int]:
    return set(map(id, variables))


def _places(variables: Variables, every: Variables) -> list[int]:
    chosen = _ids(variables)
    return [place for place, variable in enumerate(every) if id(variable) in chosen]


def _networks_with(variables: Variables, networks: Networks) -> list[str]:
    chosen = _ids(variables)
    return [name for name, x in networks.online.items() if chosen & _ids(x.model.weights)]


def _trained_by(
    objective: Objective, networks: Networks, trainable: Variables
) -> list[keras.Variable]:
    chosen: set[int] = set()
    for part in trainable if objective.trains is None else objective.trains:
        owner = networks.get(part).model if isinstance(part, str) else part
        chosen |= _ids([v for v in getattr(owner, "variables", [owner]) if v.trainable])
    if not chosen <= _ids(trainable):
        raise ValueError(
            f"The objective {objective.name!r} trains weights that the agent would not save. Add "
            "their model with `add_network`, or make them with `self.add_weight`."
        )
    return [variable for variable in trainable if id(variable) in chosen]


def _pass_settings(source: keras.Optimizer, copy: keras.Optimizer) -> None:
    """Copies what may have been set since `source` was made. The exclusions are in no config."""
    inner = inner_optimizer(source)
    names = inner.get_config().keys() - {"name", "learning_rate"}
    for name, value in vars(inner).items():
        if name in names or "exclude_from_weight_decay" in name:
            vars(inner_optimizer(copy))[name] = value
