"""What an agent's parts share: a config, a state, and registration for loading."""

import inspect
from typing import Any, Self, TypeVar

import keras
import numpy as np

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


def plain_attributes(owner: object) -> dict[str, str]:
    """Returns the attributes that a trace would hold as constants. As text, NaN equals itself."""
    return {
        name: repr(value)
        for name, value in vars(owner).items()
        if isinstance(value, int | float | str | np.generic | None)
    }


def constructor_arguments(part: object) -> dict[str, Any]:
    """Returns the arguments of a part's constructor, from its attributes of the same names."""
    names = _argument_names(type(part))
    for name in names:
        if not hasattr(part, name):
            raise ValueError(
                f"{type(part).__name__} takes `{name}`, which must be saved with the agent. "
                f"Keep it as `self.{name}`, or override `get_config`."
            )
    return {name: getattr(part, name) for name in names}


def _argument_names(part_class: type) -> list[str]:
    """Returns the names that a constructor takes, with those that it passes on as `**kwargs`."""
    names: list[str] = []
    for base in part_class.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        names += [name for name in named if name not in names]
        if not any(x.kind == x.VAR_KEYWORD for x in parameters):
            break
    return names
