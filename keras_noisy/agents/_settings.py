"""An agent's constructor arguments: what was passed, what they came to, and how a file's differ."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras

from keras_noisy._common import configs
from keras_noisy.layers import share_again, shared_paths

#: A value that JSON can hold, and that a traced function would hold as a constant.
Plain = bool | int | float | str | None

#: These settings shape a default network, so they do not apply to a user's own.
SHAPING = ("encoder", "hidden_units", "noisy", "dueling")
#: With another value of any of these, a default network has other layers.
DECIDE_NETWORKS = {*SHAPING, "normalize_observations", "normalize_rewards"}
#: A file holds these settings whole, as the objects that were in use.
SAVED_WHOLE = ("exploration", "replay")

# `None` or "auto" leaves each of these to the agent, so any value in a file agrees with it.
_OPEN_IF_NONE = (*SHAPING, "exploration", "munchausen", "rollouts_per_epoch", "seed")
_OPEN_IF_AUTO = ("normalize_observations", "normalize_rewards", "huber_delta")
# A config leaves these out while they have these values. A subclass need not take them.
_SAVED_IF_CHOSEN = {"add_ons": None, "augment": "auto", "encoder": None, "munchausen": None}
# These are not plain, so a file holds a Keras config of each.
_SAVED_AS_CONFIG = ("add_ons", "distribution", "learning_rate_steps")
# A file holds this in place of an `encoder` that is a function. Its layers are in the networks.
_FUNCTION = "function"


@dataclasses.dataclass(frozen=True)
class ConstructorCall:
    """How a user made an agent.

    Attributes:
        from_files: The arguments that the user left out, and that files have filled in since.
    """

    agent_class: type
    by_position: tuple[object, ...]
    by_name: dict[str, object]
    from_files: dict[str, object] = dataclasses.field(default_factory=dict)

    def passed(self) -> set[str]:
        """Returns the names of the arguments that the user passed."""
        names = [parameter.name for parameter in self._parameters()]
        return {*names[: len(self.by_position)], *self.by_name}

    def takes(self, name: str) -> bool:
        """Whether the constructor accepts an argument of this name."""
        return any(
            parameter.name == name or parameter.kind is parameter.VAR_KEYWORD
            for parameter in self._parameters()
        )

    def with_arguments(self, from_file: dict[str, object]) -> Self:
        return dataclasses.replace(self, from_files=self.from_files | from_file)

    def repeat(self) -> Any:
        """Returns a new agent."""
        return self.agent_class(*self.by_position, **self.by_name, **self.from_files)

    def _parameters(self) -> list[inspect.Parameter]:
        signature = inspect.signature(self.agent_class.__init__)  # type: ignore[misc]
        return list(signature.parameters.values())[1:]


@dataclasses.dataclass
class Settings:
    """The settings of one agent.

    Attributes:
        values: Each setting, as the constructor checked it. `None` asks for a default.
        resolved: What `resolve` has returned for each setting, but for a user's own network.
        provisional: What the attribute of a setting that is "auto" shows until it is filled in.
    """

    call: ConstructorCall
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    resolved: dict[str, Any] = dataclasses.field(default_factory=dict)
    provisional: dict[str, Any] = dataclasses.field(default_factory=dict)

    def copy(self) -> Self:
        return dataclasses.replace(
            self,
            values=dict(self.values),
            resolved=dict(self.resolved),
        )

    def fill_in(self, defaults: Mapping[str, Any]) -> None:
        """Gives the settings that are "auto" their values. Files then hold those values."""
        for name, value in defaults.items():
            if self.values.get(name) == "auto":
                self.values[name] = value

    def resolve(
        self, name: str, make_default: Callable[[], Any], saved: Mapping[str, Any] | None
    ) -> Any:
        """Returns a setting. For `None` it returns an earlier, a saved or else a new default.

        `saved` is the build config of the file that the agent is being built for, if any.
        """
        value = self.values[name]
        if isinstance(value, keras.Model):
            return value
        if value is not None:
            self.resolved[name] = value
        elif name not in self.resolved:
            if saved is not None and name in saved["defaults"]:
                self.resolved[name] = self._saved_default(name, saved)
            else:
                self.resolved[name] = make_default()
        return self.resolved[name]

    def _saved_default(self, name: str, saved: Mapping[str, Any]) -> Any:
        default = configs.deserialize(saved["defaults"][name])
        if name in saved["shared_layers"]:
            return share_again(self.resolved["network"], default, saved["shared_layers"][name])
        return default

    def shared_layers(self) -> dict[str, list[list[str]]]:
        """Returns the `shared_paths` of each default network that shares with the acting one."""
        networks = self.default_networks()
        acting = networks.pop("network", None)
        if acting is None:
            return {}
        paths = {name: shared_paths(acting, network) for name, network in networks.items()}
        return {name: pairs for name, pairs in paths.items() if pairs}

    def default_networks(self) -> dict[str, keras.Model]:
        defaults = self.defaults()
        return {name: value for name, value in defaults.items() if isinstance(value, keras.Model)}

    def has_own_encoder(self) -> bool:
        """Whether the user has passed a function, which makes layers that no file need know."""
        encoder = self.values["encoder"]
        return callable(encoder) and encoder is not _saved_function

    def show_on(self, agent: object) -> None:
        """Makes each setting an attribute of the agent, unless a property shows it already."""
        for name, value in (self.values | self.resolved).items():
            if name in self.provisional and value == "auto":
                value = self.provisional[name]
            if not isinstance(getattr(type(agent), name, None), property):
                object.__setattr__(agent, name, value)

    def current(self, name: str) -> Any:
        """Returns a setting, or its default if it has been resolved."""
        return self.resolved.get(name, self.values[name])

    def defaults(self) -> dict[str, Any]:
        """Returns what the settings that are `None` have come to."""
        return {name: value for name, value in self.resolved.items() if self.values[name] is None}

    def user_models(self) -> list[keras.Model]:
        """Returns the networks that the user passed."""
        return [value for value in self.values.values() if isinstance(value, keras.Model)]

    def config(self) -> dict[str, Any]:
        """Returns the settings as a Keras config, which `arguments_from_config` reads."""
        config = serialize(self._savable_values())
        for name, default in _SAVED_IF_CHOSEN.items():
            if config.get(name, default) == default:
                config.pop(name, None)
        models = self.user_models()
        if len(models) > 1:
            # Keras would load a layer that two networks share as two layers.
            config["shared_layers"] = shared_paths(models[0], models[1])
        return config

    def plain(self) -> dict[str, Any]:
        """Returns the settings that JSON can hold, to compare with those of a file."""
        plain = {}
        for name, value in self._savable_values().items():
            if type(value) is tuple:
                value = list(value)
            if name == "distribution" and value:
                value = repr(value)
            if name in ("exploration", "add_ons") and value:
                value = [type(part).__name__ for part in value]
            items = value if type(value) is list else [value]
            if all(isinstance(item, Plain) for item in items):
                plain[name] = value
        return plain

    def _savable_values(self) -> dict[str, Any]:
        if callable(self.values["encoder"]):
            return self.values | {"encoder": _FUNCTION}
        return self.values

    def other_configs(self) -> dict[str, Any]:
        """Returns a config of each setting that is neither plain nor a part of the build."""
        names = [name for name in _SAVED_AS_CONFIG if self.values.get(name)]
        return serialize({name: self.values[name] for name in names})

    def differences(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of a file's plain settings that contradict these."""
        differing = {}
        for name, value in self.plain().items():
            is_open = name in _OPEN_IF_NONE and value is None
            is_open |= name in _OPEN_IF_AUTO and value == "auto"
            if not is_open and saved.get(name, value) != value:
                differing[name] = saved[name]
        return differing

    def left_to_file(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a file's value of each argument that the user left out, where that differs."""
        fixed = self.call.passed() | set(SAVED_WHOLE)
        if self.values["network"] is not None:
            fixed |= set(SHAPING)
        if contents["class"] != self.call.agent_class.__name__:
            fixed.add("distribution")  # Otherwise a `Rainbow` would turn into a plain DQN.

        values = {}
        own_plain = self.plain()
        for name, saved in contents["settings"].items():
            # The plain settings hold only a text for each of these. Their configs follow below.
            is_text = name in ("distribution", "add_ons") and saved is not None
            if name in own_plain and own_plain[name] != saved and not is_text:
                values[name] = saved
        own_configs = self.other_configs()
        for name, config in contents["other_settings"].items():
            if name in self.values and name not in fixed and own_configs.get(name) != config:
                values[name] = configs.deserialize(config)
        return {
            name: value
            for name, value in _with_function(values).items()
            if name not in fixed and self.call.takes(name)
        }


def serialize(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: keras.saving.serialize_keras_object(value) for name, value in values.items()}


def arguments_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments for what `Settings.config` gave."""
    config = dict(config)
    shared_layers = config.pop("shared_layers", None)
    # A subclass's `from_config` may have made a network already.
    made = {name: value for name, value in config.items() if isinstance(value, keras.Model)}
    arguments = configs.deserialize(config | dict.fromkeys(made)) | made
    if shared_layers:
        names = [name for name, value in arguments.items() if isinstance(value, keras.Model)]
        first, second = names[:2]
        arguments[second] = share_again(arguments[first], arguments[second], shared_layers)
    return _with_function(arguments)


def _with_function(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("encoder") == _FUNCTION:
        return arguments | {"encoder": _saved_function}
    return arguments


def _saved_function(space: object) -> keras.layers.Layer:
    """Stands for a user's `encoder` in a loaded agent, whose networks come from its file."""
    raise ValueError(
        "This agent had a function as its `encoder`, which no file or config holds, and it needs "
        "that function to make a network. Make the agent with `encoder=` again, and use "
        "`load_weights` for what it has learned."
    )
