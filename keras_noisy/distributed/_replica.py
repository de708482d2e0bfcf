"""The copy of a policy that a worker acts with, and what keeps that copy up to date."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.acting import League, Policy, Version
from keras_noisy.exploration import Strategy
from keras_noisy.runtime import Packing, on_arrays, trace


@dataclasses.dataclass(frozen=True)
class Replica:
    """What a worker gets a copy of.

    Attributes:
        policy: Chooses the actions.
        strategies: Explore on top of the policy.
        weights: The weights that training changes, and that acting or a gradient reads.
        league: Has the earlier version to play against, in a game of several seats.
        head_start: The steps that the strategies' schedules skip.
    """

    policy: Policy
    strategies: Sequence[Strategy]
    weights: Sequence[keras.Variable]
    league: League
    head_start: int = 0


class StrategyParameters(NamedTuple):
    """A strategy's plain settings, which a callback may change, and its state."""

    settings: dict[str, Any]
    state: dict[str, Any]


class Parameters(NamedTuple):
    """All that training changes in a replica. `weights` has one flat array for each dtype."""

    weights: list[np.ndarray]
    strategies: list[StrategyParameters]
    rival: Version | None


class ParameterSync:
    """Reads a replica's parameters in the caller, or writes them in a worker, in one call each."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._weights = {str(index): weight for index, weight in enumerate(replica.weights)}
        self._packing = Packing(
            {name: (tuple(w.shape), np.dtype(w.dtype)) for name, w in self._weights.items()}
        )
        self._read_weights: Callable[..., list[np.ndarray]] | None = None
        self._write_weights: Callable[..., list[np.ndarray]] | None = None
        self._written_states: dict[int, dict[str, Any]] = {}

    def read(self, sharing: int) -> Parameters:
        """Returns the parameters for a worker that takes `1 / sharing` of the agent's steps."""
        if self._read_weights is None:
            self._read_weights = on_arrays(trace(self._flatten, []))
        strategies = []
        for strategy in self._replica.strategies:
            config = strategy.config_for_worker(sharing)
            settings = {name: value for name, value in config.items() if _is_plain(value)}
            strategies.append(StrategyParameters(settings, strategy.state_for_worker()))
        return Parameters(self._read_weights(), strategies, self._replica.league.rival)

    def write(self, parameters: Parameters) -> None:
        if self._write_weights is None:
            self._write_weights = on_arrays(trace(self._assign, self._packing.flats))
        self._write_weights(*parameters.weights)
        self._replica.policy.snapshot.version.advance()
        self._replica.league.rival = parameters.rival
        for index, (settings, state) in enumerate(parameters.strategies):
            strategy = self._replica.strategies[index]
            _set_settings(strategy, settings)
            # The state that the worker's hooks built up stays, unless the caller's has changed.
            if not _are_equal(state, self._written_states.get(index)):
                self._written_states[index] = copy.deepcopy(state)
                strategy.set_state(copy.deepcopy(state))  # Ray's own arrays are read-only.

    def _flatten(self) -> list[tf.Tensor]:
        return self._packing.pack({name: w.value for name, w in self._weights.items()})

    def _assign(self, *flats: tf.Tensor) -> Sequence[tf.Tensor]:
        for name, value in self._packing.unpack(flats).items():
            self._weights[name].value.assign(value)
        return [tf.constant(True)]


def _set_settings(strategy: Strategy, settings: dict[str, Any]) -> None:
    current = strategy.get_config()
    for name, value in settings.items():
        if current[name] != value:
            with contextlib.suppress(AttributeError):  # A read-only one follows from the state.
                setattr(strategy, name, value)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _are_equal(state: object, other: object) -> bool:
    """Compares two nests of JSON values and arrays. A NaN equals a NaN."""
    try:
        np.testing.assert_equal(state, other)
    except AssertionError:
        return False
    return True
