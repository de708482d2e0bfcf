"""Everything that training changes, as one nested dict."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_noisy.exploration import Strategy
from keras_noisy.feeds import Feed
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


class TrainingState(NamedTuple):
    """Reads and writes the state of a built agent's parts. Its keys are file format.

    Attributes:
        optimizer: The optimizer's class name and variables, or `None` before `compile`.
    """

    counters: Counters
    variables: list[keras.Variable]
    strategies: Sequence[Strategy]
    optimizer: tuple[str, list[keras.Variable]] | None
    feed: Feed

    def get(self, copy: bool) -> State:
        """Without `copy`, the replay's arrays are valid only until the agent trains again."""
        state = self.counters.get() | {"variables": _values_of(self.variables)}
        state["exploration"] = [[type(s).__name__, s.get_state()] for s in self.strategies]
        if self.optimizer is not None:
            state["optimizer"] = [self.optimizer[0], _values_of(self.optimizer[1])]
        return state | self.feed.get_state(copy)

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
        saved = list(state["exploration"])
        for strategy in self.strategies:
            names = [name for name, _ in saved]
            if type(strategy).__name__ in names:
                strategy.set_state(saved.pop(names.index(type(strategy).__name__))[1])
        if self.optimizer is not None and "optimizer" in state:
            (name, values), (own_name, own) = state["optimizer"], self.optimizer
            if name == own_name and _fit_together(own, values):
                _assign(own, values)
            else:
                message = f"The optimizer that you chose starts afresh. The saved one was {name}."
                warnings.warn(message, stacklevel=3)


def with_replay_if(include: bool, state: State) -> State:
    return {key: value for key, value in state.items() if include or key != "replay"}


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
