"""What an agent's parts share: a config, a state, and registration for loading."""

from typing import Any, Self, TypeVar

import keras

_Class = TypeVar("_Class", bound=type)


def register(cls: _Class) -> _Class:
    """Lets Keras load `cls` without `custom_objects`. Saved files depend on the class's name."""
    keras.saving.register_keras_serializable("keras_noisy")(cls)
    return cls


class Part:
    """Something that is saved with an agent: its arguments as a config, the rest as a state."""

    #: The constructor's arguments that are kept as attributes of the same names.
    _config_names: tuple[str, ...] = ()

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return {name: getattr(self, name) for name in self._config_names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Makes an instance from what `get_config` returned."""
        return cls(**config)

    def get_state(self) -> dict[str, Any]:
        """Returns what training changes: nested dicts and lists of JSON values and arrays."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the state that `get_state` returned."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"
