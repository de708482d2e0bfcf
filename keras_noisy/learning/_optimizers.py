"""The default optimizer, and the optimizer state of each objective."""

from typing import Any

import keras
from keras import ops
from keras.optimizers import LossScaleOptimizer

from keras_noisy._common.parts import register
from keras_noisy.learning._objective import Objective
from keras_noisy.networks import Networks


@register
class DecayingAdam(keras.optimizers.Adam):
    """Adam whose step shrinks in a straight line to `floor` times `learning_rate`, and stays.

    A `LearningRateSchedule` would do the same, but `LearningRateScheduler` and `ReduceLROnPlateau`
    refuse an optimizer that has one. Here `learning_rate` stays a variable.

    Args:
        learning_rate: The rate at the start.
        decay_updates: The number of updates that the decay takes.
        floor: The share of the rate that remains.
    """

    def __init__(
        self, learning_rate: float, decay_updates: int, floor: float, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.decay_updates, self.floor = decay_updates, floor

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        super().update_step(gradient, variable, ops.cast(learning_rate, "float32") * self.share())

    def share(self) -> Any:
        """Returns how much of `learning_rate` is in effect."""
        left = ops.relu(1 - ops.cast(self.iterations, "float32") / self.decay_updates)
        return self.floor + (1 - self.floor) * left

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"decay_updates": self.decay_updates, "floor": self.floor}


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def rate_in_effect(optimizer: keras.Optimizer) -> float:
    inner = inner_optimizer(optimizer)
    return float(inner.learning_rate) * float(
        inner.share() if isinstance(inner, DecayingAdam) else 1
    )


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

    def __getitem__(self, name: str) -> keras.Optimizer:
        return self._own[name]

    @property
    def variables(self) -> list[keras.Variable]:
        copies = [own for own in self._own.values() if own is not self.shown]
        return [variable for optimizer in (self.shown, *copies) for variable in optimizer.variables]

    def build(self, objectives: Any, networks: Networks, trainable: list[keras.Variable]) -> None:
        """Makes what is missing, and passes the original's settings on to the copies."""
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
                self._own[name].build(variables)
                self._built_for[name] = variables
            if not set(map(id, variables)) <= set(map(id, self._built_for.get(name, variables))):
                raise ValueError("Some weights were unfrozen: call `compile` with a new optimizer.")

    def count_update(self) -> None:
        """Moves the original's schedule on, where no objective does."""
        if self.shown not in self._own.values():
            inner_optimizer(self.shown).variables[0].assign_add(1)

    def finish(self) -> None:
        """Ends a `fit`: an optimizer that averages the weights puts the average in their place."""
        for name, variables in self.trained.items():
            if self._own[name].use_ema and variables:
                self._own[name].finalize_variable_values(variables)

    def _copy(self, name: str) -> keras.Optimizer:
        inner = inner_optimizer(self.shown)
        rate = {"learning_rate": lambda: inner.learning_rate * self._scales[name]}
        copy = type(inner).from_config(inner.get_config() | rate)
        if inner is self.shown:
            return copy
        return LossScaleOptimizer(copy, self.shown.initial_scale, self.shown.dynamic_growth_steps)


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
