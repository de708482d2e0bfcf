"""Gives the constructor's arguments that a user left out the values that a file has."""

import dataclasses
import inspect
from typing import Any, Self

import keras

from keras_noisy._common import configs
from keras_noisy.agents._saving import SHAPING, plain_settings

# A file's build config has these whole, as they were in use.
_BUILT_FROM_FILE = ("exploration", "replay")


@dataclasses.dataclass(frozen=True)
class Arguments:
    """One call of an agent's constructor, and what files have filled in since (`taken`)."""

    agent_class: type
    by_position: tuple[Any, ...]
    by_name: dict[str, Any]
    taken: dict[str, Any] = dataclasses.field(default_factory=dict)

    def given(self) -> set[str]:
        """Returns the names of the arguments that were passed."""
        return {*self._parameters()[: len(self.by_position)], *self.by_name}

    def left_to_file(self, settings: dict[str, Any], contents: dict[str, Any]) -> dict[str, Any]:
        """Returns the file's value of each argument that was left out, where that differs."""
        fixed = self.given() | set(_BUILT_FROM_FILE)
        if settings["network"] is not None:
            fixed |= set(SHAPING)
        if contents["class"] != self.agent_class.__name__:
            fixed.add("distribution")  # Or a `Rainbow` would turn into a plain DQN.
        own = plain_settings(settings)
        values = {}
        for name, saved in contents["settings"].items():
            # The plain settings hold only the text of a distribution.
            is_text = name == "distribution" and saved is not None
            if name in own and own[name] != saved and not is_text:
                values[name] = saved
        own_configs = other_settings(settings)
        for name, config in contents["other_settings"].items():
            if name in settings and name not in fixed and own_configs.get(name) != config:
                values[name] = configs.deserialize(config)
        return {name: x for name, x in values.items() if name not in fixed and self._takes(name)}

    def with_values(self, values: dict[str, Any]) -> Self:
        return dataclasses.replace(self, taken=self.taken | values)

    def construct(self) -> Any:
        return self.agent_class(*self.by_position, **self.by_name, **self.taken)

    def _parameters(self) -> list[str]:
        return list(self._signature().parameters)[1:]

    def _takes(self, name: str) -> bool:
        kinds = [parameter.kind for parameter in self._signature().parameters.values()]
        return name in self._parameters() or inspect.Parameter.VAR_KEYWORD in kinds

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.agent_class.__init__)  # type: ignore[misc]


def other_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns configs of the library's settings that are neither plain values nor built parts."""
    names = [name for name in ("distribution", "learning_rate_steps") if settings.get(name)]
    return {name: keras.saving.serialize_keras_object(settings[name]) for name in names}
