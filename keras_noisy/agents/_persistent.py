"""The side of an agent that is saved: its state, and the methods that write and read it."""

import copy
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_noisy._common.seeds import fresh_seed
from keras_noisy.agents import _saving
from keras_noisy.agents._model import AgentModel
from keras_noisy.agents._progress import Progress, Streams
from keras_noisy.envs._spaces import Spaces
from keras_noisy.exploration import Strategy

PathLike = str | os.PathLike[str]


class PersistentModel(AgentModel):
    """Saves whatever `get_state` returns, beside what is needed to build the agent again."""

    _spaces: Spaces

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._progress, self._streams = Progress(), Streams(fresh_seed() if seed is None else seed)
        self._strategies: list[Strategy] = []
        self._saves_replay, self._lends_state = True, False

    def _build_for(self, spaces: Spaces) -> None:
        raise NotImplementedError

    def _weights_replaced(self) -> None:
        raise NotImplementedError

    def get_weights(self) -> list[np.ndarray]:
        """Returns the weights of the networks and of the normalisation, and no other state."""
        self._require_built()
        return super().get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        """Takes what `get_weights` returned."""
        self._require_built()
        super().set_weights(weights)
        self._weights_replaced()

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                "The agent does not know its environment yet. Call `fit`, `build_for(env)` or "
                "`load_weights` first."
            )

    def get_state(self) -> dict[str, Any]:
        """Returns all that training changes, as nested dicts and lists of JSON values and arrays.

        A subclass with more to save adds its own keys, here and in `set_state`.
        """
        self._require_built()
        state = self._counters() | {"variables": _saving.values_of(self.variables)}
        state["exploration"] = [[type(s).__name__, s.get_state()] for s in self._strategies]
        if self.compiled:
            values = _saving.values_of(self.optimizer.variables)
            state["optimizer"] = [type(self.optimizer).__name__, values]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self._check_state(state)
        _saving.assign(self.variables, state["variables"])
        self._weights_replaced()
        self._set_counters(state)
        saved = list(state["exploration"])
        for strategy in self._strategies:
            names = [name for name, _ in saved]
            if type(strategy).__name__ in names:
                strategy.set_state(saved.pop(names.index(type(strategy).__name__))[1])
        if self.compiled and "optimizer" in state:
            name, values = state["optimizer"]
            own = self.optimizer
            if name == type(own).__name__ and _saving.fit_together(own.variables, values):
                _saving.assign(own.variables, values)
            else:
                message = f"The saved {name} state does not fit this optimizer, and is skipped."
                warnings.warn(message, stacklevel=2)

    def _check_state(self, state: dict[str, Any]) -> None:
        """Refuses a state that does not fit, before anything is changed."""
        self._require_built()
        if not _saving.fit_together(self.variables, state["variables"]):
            raise ValueError(
                f"Its weights have the shapes {[value.shape for value in state['variables']]}, "
                f"and this agent's {[tuple(variable.shape) for variable in self.variables]}."
            )

    def _counters(self) -> dict[str, Any]:
        return {"progress": dataclasses.asdict(self._progress), "random": self._streams.get_state()}

    def _set_counters(self, state: dict[str, Any]) -> None:
        vars(self._progress).update(copy.deepcopy(state["progress"]))
        self._streams.set_state(state["random"])

    @_saving.takes_path
    def save(
        self, filepath: PathLike, overwrite: bool = True, *, include_replay: bool = True
    ) -> None:
        """Writes the whole agent to one `.keras` file, for `keras.saving.load_model`.

        The file replaces an earlier one in a single step, so a crash leaves that one whole.

        Args:
            filepath: A path that ends in `.keras`.
            overwrite: Whether an existing file may be replaced.
            include_replay: Without its replay the file is small, and the agent warms up again.
        """
        self._saves_replay = include_replay
        try:
            with _saving.writing(filepath, ".keras", overwrite) as partial:
                keras.saving.save_model(self, str(partial))
        finally:
            self._saves_replay = True

    @_saving.takes_path
    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, include_replay: bool = True
    ) -> None:
        """As `save`, but to a `.weights.h5` file, for the `load_weights` of a like agent."""
        with _saving.writing(filepath, ".weights.h5", overwrite) as partial:
            _saving.write(self, partial, include_replay)  # type: ignore[arg-type]

    @_saving.takes_path
    def load_weights(self, filepath: PathLike) -> None:
        """Takes the whole state from a `.weights.h5` or `.keras` file, and builds if need be.

        Raises:
            ValueError: If the file is damaged, foreign, newer or of another shape. The agent is
                then as it was.
        """
        _saving.restore(self, _saving.read(filepath), filepath)  # type: ignore[arg-type]

    def save_assets(self, dir_path: str) -> None:
        if self.built:
            _saving.write(self, Path(dir_path, _saving.ASSET), self._saves_replay)  # type: ignore[arg-type]

    def load_assets(self, dir_path: str) -> None:
        if self.built:
            self.load_weights(Path(dir_path or "", _saving.ASSET))

    def get_build_config(self) -> dict[str, Any]:
        if not self.built:
            return {}
        defaults = {k: keras.saving.serialize_keras_object(v) for k, v in self._resolved.items()}
        return {"spaces": self._spaces.get_config(), "defaults": defaults}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self._saved_defaults = config["defaults"]
            self._build_for(Spaces.from_config(config["spaces"]))
            self._saved_defaults = {}
