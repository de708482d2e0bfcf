"""The side of an agent that is a Keras model: its settings, its weights and `compile`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras

from keras_noisy._common import checks
from keras_noisy.layers._inspect import layers_by_path
from keras_noisy.runtime._state_file import newer_format_error

#: Of `.keras` and `.weights.h5` files alike. Read docs/architecture.md before changing them.
FORMAT_VERSION = 1


class AgentModel(keras.Model):
    """Holds several models, and settings that a trace may bake in.

    Private attributes bypass Keras's tracking, which would wrap every list and dict and could not
    forget a model after a failed build. Models are kept in `_models`, in the order of the file.
    """

    # Plain attributes, in place of Keras's properties, which know no "auto".
    jit_compile: bool | str = "auto"
    run_eagerly: bool = False

    def __init__(self, **kwargs: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Agents need the TensorFlow backend, not {keras.backend.backend()}: set "
                "KERAS_BACKEND=tensorflow. The layers of `kn.layers` work on every backend."
            )
        super().__init__(**kwargs)
        self._settings: dict[str, Any] = {}
        self._models: dict[str, keras.layers.Layer] = {}
        self._resolved: dict[str, Any] = {}
        self._saved_defaults: dict[str, Any] = {}
        self.steps_per_execution: int | str = "auto"
        self.optimizer: Any = None
        self._optimized: tuple[Any, list[keras.Variable]] = None, []
        self.built = self.stop_training = False

    def __setattr__(self, name: str, value: Any) -> None:
        settings = self.__dict__.get("_settings")
        if settings is not None and name in settings:
            raise AttributeError(f"`{name}` is read-only. Pass it when you make the agent.")
        private = name.startswith("_") and (settings is not None or name == "_settings")
        if private and not isinstance(value, keras.layers.Layer | keras.Variable):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _declare(self, **settings: Any) -> None:
        """Records constructor arguments for `get_config`, and as read-only attributes."""
        self._settings.update(settings)
        for name, value in settings.items():
            if not isinstance(getattr(type(self), name, None), property):
                object.__setattr__(self, name, value)

    def _resolve(self, name: str, make: Callable[[], Any]) -> Any:
        """Returns the argument `name`, or else what a loaded file had for it, or else `make()`.

        A file thus keeps its default network, whatever a later version's default is.
        """
        value = self._settings[name]
        if value is None and name in self._saved_defaults:
            value = keras.saving.deserialize_keras_object(self._saved_defaults[name])
        elif value is None:
            value = make()
        if self._settings[name] is None or not isinstance(value, keras.Model):
            self._resolved[name] = value
        return value

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Puts the attributes back if the block fails."""
        before = {name: _shallow(value) for name, value in vars(self).items()}
        try:
            yield
        except BaseException:
            attributes: Any = vars(self)
            attributes.clear()
            attributes.update(before)
            raise

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return [*self._models.values(), *super().layers]

    @property
    def weights(self) -> list[keras.Variable]:
        return _unique([*(model.weights for model in self._models.values()), super().weights])

    @property
    def variables(self) -> list[keras.Variable]:
        return _unique([*(model.variables for model in self._models.values()), super().variables])

    def build(self, input_shape: Any) -> None:
        raise TypeError("An agent is built for an environment: call `build_for(env)`.")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("An agent is not called. Use `act`, `predict` or `agent.network`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call()

    def compile(
        self,
        optimizer: Any = None,
        *,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
    ) -> None:
        """Sets how the agent learns. An agent that was not compiled compiles itself.

        Args:
            optimizer: A Keras optimizer or its name. `None` is the agent's default.
            steps_per_execution: The number of updates in a burst; 1 is the textbook schedule.
                It changes neither the ratio of updates to steps nor when the target moves.
                A policy-gradient agent ignores it: its burst is a rollout's updates.
            jit_compile: Whether to use XLA. `"auto"` does where the network's ops suit it.
            run_eagerly: Runs without graphs, for debugging.
        """
        if steps_per_execution != "auto":
            steps_per_execution = checks.integer("steps_per_execution", steps_per_execution)
        checks.choice("jit_compile", jit_compile, ("auto", True, False))
        checks.flag("run_eagerly", run_eagerly)
        self.optimizer = keras.optimizers.get(optimizer) or self._default_optimizer()
        self.steps_per_execution, self.jit_compile = steps_per_execution, jit_compile
        self.run_eagerly, self.compiled = run_eagerly, True
        self._build_optimizer()

    def _default_optimizer(self) -> keras.Optimizer:
        raise NotImplementedError

    def _build_optimizer(self) -> None:
        if not (self.built and self.compiled):
            return
        layers = [
            layer for model in self._models.values() for layer in layers_by_path(model).values()
        ]
        half = any(layer.dtype_policy.name == "mixed_float16" for layer in layers)
        if half and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        variables = self.trainable_variables
        if not self.optimizer.built and variables:
            self.optimizer.build(variables)
            self._optimized = self.optimizer, variables
        optimizer, known = self._optimized
        if optimizer is self.optimizer and not set(map(id, variables)) <= set(map(id, known)):
            raise ValueError("Some weights were unfrozen: call `compile` with a new optimizer.")

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        names = ("optimizer", "steps_per_execution", "jit_compile", "run_eagerly")
        return {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in names}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def get_config(self) -> dict[str, Any]:
        config = {k: keras.saving.serialize_keras_object(v) for k, v in self._settings.items()}
        return config | {"name": self.name, "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise newer_format_error("This agent", version, FORMAT_VERSION)
        made = {name: value for name, value in config.items() if isinstance(value, keras.Model)}
        rest = {name: value for name, value in config.items() if name not in made}
        return cls(**made, **keras.saving.deserialize_keras_object(rest))


def _unique(groups: list[list[keras.Variable]]) -> list[keras.Variable]:
    return list({id(variable): variable for group in groups for variable in group}.values())


def _shallow(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list) else value
