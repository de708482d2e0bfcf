"""What runs in a worker, and what keeps its weights and strategies up to date."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting import Collector, Experience, Policy
from keras_noisy.envs import Stepper, open_stepper
from keras_noisy.exploration import Strategy
from keras_noisy.learning import Gradients
from keras_noisy.runtime import Packing, on_arrays, trace


class Parameters(NamedTuple):
    """Everything that training changes and that affects how an agent acts.

    Attributes:
        weights: Every weight but the target networks', as one flat array for each dtype.
        strategies: The plain settings of each strategy, and its pickled state.
    """

    weights: list[np.ndarray]
    strategies: list[tuple[dict[str, Any], bytes]]


class Sync:
    """Reads the parameters in the caller, or writes them in a worker, in one call each."""

    def __init__(self, weights: Sequence[keras.Variable], strategies: Sequence[Strategy]) -> None:
        self._weights = {str(index): weight for index, weight in enumerate(weights)}
        self._strategies = strategies
        self._packing = Packing(
            {name: (tuple(w.shape), np.dtype(w.dtype)) for name, w in self._weights.items()}
        )
        self._reader: Any = None
        self._writer: Any = None
        self._states: dict[int, bytes] = {}

    def read(self, sharing: int) -> Parameters:
        """Returns the parameters for a worker that takes `1 / sharing` of the agent's steps."""
        self._reader = self._reader or on_arrays(trace(self._flatten, []))
        strategies = []
        for strategy in self._strategies:
            settings = {
                k: v for k, v in strategy.config_for_worker(sharing).items() if _is_plain(v)
            }
            strategies.append((settings, pickle.dumps(strategy.get_state())))
        return Parameters(self._reader(), strategies)

    def write(self, parameters: Parameters) -> None:
        self._writer = self._writer or on_arrays(trace(self._assign, self._packing.flats))
        self._writer(*parameters.weights)
        for index, (settings, state) in enumerate(parameters.strategies):
            strategy = self._strategies[index]
            own = strategy.get_config()
            for name, value in settings.items():
                if own[name] != value:
                    with contextlib.suppress(AttributeError):  # Read-only: derived from the state.
                        setattr(strategy, name, value)
            # Keep the state that the worker's hooks built up, unless the caller's state changed.
            if self._states.get(index) != state:
                self._states[index] = state
                strategy.set_state(pickle.loads(state))

    def _flatten(self) -> list[tf.Tensor]:
        return self._packing.pack({name: w.value for name, w in self._weights.items()})

    def _assign(self, *flats: tf.Tensor) -> Sequence[tf.Tensor]:
        for name, value in self._packing.unpack(flats).items():
            self._weights[name].value.assign(value)
        return [tf.constant(True)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


class Replica(NamedTuple):
    """What a worker gets a copy of.

    Attributes:
        weights: The weights that training changes and that acting or `gradients` reads.
        collector: Makes a collector from a stepper and a random generator for exploration.
        gradients: Returns a rollout's gradients, for workers that send gradients.
    """

    policy: Policy
    strategies: Sequence[Strategy]
    weights: list[keras.Variable]
    collector: Callable[[Stepper, np.random.Generator], Collector]
    gradients: Callable[[list[Experience]], Gradients] | None = None


class Worker:
    """Steps its own environments with a packed `Replica`. The other arguments are a `Job`'s."""

    def __init__(self, replica: bytes, env: Any, num_envs: int | None, seed: int, _: int) -> None:
        self._replica, self._seed = pickle.loads(replica), seed
        self._sync = Sync(self._replica.weights, self._replica.strategies)
        self._stepper = open_stepper(env, num_envs)
        self._collector: Collector | None = None

    def collect(self, parameters: Parameters, stream: int, steps: int, first_step: int) -> bytes:
        """Returns a pickled list of experiences. Ray's own format would make them read-only."""
        return pickle.dumps(self._collect(parameters, stream, steps, first_step))

    def push(self, parameters: Parameters, stream: int, steps: int, first_step: int) -> bytes:
        """Like `collect`, but returns the rollout's gradients in place of its transitions."""
        experiences = self._collect(parameters, stream, steps, first_step)
        results = [experience._replace(data=None) for experience in experiences]
        if not results[-1].fault:
            gradients = self._replica.gradients(experiences)
            values = [np.asarray(value) for value in gradients.values]
            results[-1] = results[-1]._replace(data=gradients._replace(values=values))
        return pickle.dumps(results)

    def close(self) -> None:
        self._stepper.close()

    def _collect(self, parameters: Parameters, stream: int, steps: int, first: int) -> list[Any]:
        self._sync.write(parameters)
        self._replica.policy.snapshot.expire()
        collector = self._collector = self._collector or self._begin(stream)
        experiences, done = [], 0
        while done < steps:
            collector.collect(steps - done, first + done)
            [experience] = collector.take()
            experiences.append(experience._replace(stream=stream))
            done += experience.steps
            if experience.fault:
                break
        return experiences

    def _begin(self, stream: int) -> Collector:
        self._stepper.reset(derive_seed(self._seed, stream, 0))
        self._stepper.use(self._replica.policy.spaces)
        rng = np.random.default_rng(derive_seed(self._seed, stream, 1))
        return self._replica.collector(self._stepper, rng)
