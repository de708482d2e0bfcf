"""Everything that training changes, as one nested dict."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_noisy.acting import League
from keras_noisy.exploration import FROM_STEPS, Strategy
from keras_noisy.feeds import Feed
from keras_noisy.learning import WeightAverage
from keras_noisy.scaling import Scaling
from keras_noisy.training import Progress, Streams

State = dict[str, Any]


class Counters(NamedTuple):
    """The part of the state that an agent has even before it is built."""

    progress: Progress
    streams: Streams

    def get(self) -> State:
        return {"progress": self.progress.get_state(), "random": self.streams.get_state()}

    def set(self, state: State) -> None:
        self.progress.set_state(state["progress"])
        self.streams.set_state(state["random"])


class OptimizerState(NamedTuple):
    """The class name of an agent's optimizer, and its variables with those of its copies."""

    kind: str
    variables: list[keras.Variable]

    def get(self) -> list[Any]:
        return [self.kind, _values_of(self.variables)]

    def set(self, saved: list[Any]) -> None:
        kind, values = saved
        if kind == self.kind and _fit_together(self.variables, values):
            _assign(self.variables, values)
        else:
            message = f"The optimizer that you chose starts afresh. The saved one was {kind}."
            warnings.warn(message, stacklevel=4)


class TrainingState(NamedTuple):
    """Reads and writes the state of a built agent's parts. Its keys are file format.

    Attributes:
        optimizer: `None` before `compile`.
    """

    counters: Counters
    variables: list[keras.Variable]
    strategies: Sequence[Strategy]
    optimizer: OptimizerState | None
    feed: Feed
    scaling: Scaling
    average: WeightAverage
    league: League

    def get(self, copy: bool) -> State:
        """Without `copy`, the replay's arrays are valid only until the agent trains again."""
        state = self.counters.get()
        state["variables"] = _values_of(self.variables)
        state["exploration"] = [[type(each).__name__, each.get_state()] for each in self.strategies]
        if self.optimizer is not None:
            state["optimizer"] = self.optimizer.get()
        state["scaling"] = self.scaling.get_state()
        state["history"] = self.scaling.history.get_state()
        state |= self.league.get_state()
        return state | self.average.get_state() | self.feed.get_state(copy)

    def check(self, state: State) -> None:
        """Refuses a state that does not fit, and changes nothing."""
        if not _fit_together(self.variables, state["variables"]):
            raise ValueError(_first_misfit(self.variables, state["variables"]))
        self.feed.check_state(state)

    def accepts(self, state: State) -> bool:
        try:
            self.check(state)
        except ValueError:
            return False
        return True

    def set(self, state: State) -> None:
        self.check(state)
        self.feed.set_state(state)
        _assign(self.variables, state["variables"])
        self.counters.set(state)
        has_learned = self.counters.progress.updates > 0
        self.scaling.set_state(state.get("scaling"), state.get("history"), has_learned)
        self.average.set_state(state)
        self.league.set_state(state)
        _set_strategies(self.strategies, state["exploration"])
        if self.optimizer is not None and "optimizer" in state:
            self.optimizer.set(state["optimizer"])


def without_replay(state: State) -> State:
    """Leaves out the steps: those of the replay, and those that statistics and strategies keep."""
    rest = _without(state, "replay", "history")
    if "exploration" in state:
        rest["exploration"] = [
            [name, _without(own, FROM_STEPS)] for name, own in state["exploration"]
        ]
    return rest


def _without(state: State, *keys: str) -> State:
    return {key: value for key, value in state.items() if key not in keys}


def _set_strategies(strategies: Sequence[Strategy], saved: list[list[Any]]) -> None:
    """Gives each strategy the next saved state of its class, if there is one."""
    unused = list(saved)
    for strategy in strategies:
        names = [name for name, _ in unused]
        if type(strategy).__name__ in names:
            _, state = unused.pop(names.index(type(strategy).__name__))
            strategy.set_state(state)


def _values_of(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def _fit_together(variables: list[keras.Variable], values: list[np.ndarray]) -> bool:
    return [tuple(variable.shape) for variable in variables] == [value.shape for value in values]


def _first_misfit(variables: list[keras.Variable], values: list[np.ndarray]) -> str:
    counts = f"It has {len(values)} weights, and this agent {len(variables)}."
    for own, value in zip(variables, values, strict=False):
        if tuple(own.shape) != value.shape:
            return f"{counts} Its '{own.path}' has shape {value.shape}, not {tuple(own.shape)}."
    return counts


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
