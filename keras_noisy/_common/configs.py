"""Lets the installed Keras read the configs that a newer Keras wrote."""

import inspect
from typing import Any

import keras

# Arguments that built-in classes gained from Keras 3.11 to 3.16, each with its no-op value.
_LATER_ARGUMENTS = {
    "input_axes": None,
    "oov_method": "floormod",
    "output_axes": None,
    "quantization_config": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "salt": None,
    "sliding_window": None,
    "use_gate": False,
}
_MODULES = {"keras.layers": keras.layers, "keras.initializers": keras.initializers}


def deserialize(config: Any) -> Any:
    return keras.saving.deserialize_keras_object(for_this_keras(config))


def for_this_keras(config: Any) -> Any:
    """Returns a nested config without the unused arguments that the installed Keras lacks."""
    if type(config) in (list, tuple):
        return type(config)(map(for_this_keras, config))
    if not isinstance(config, dict):
        return config
    config = {key: for_this_keras(value) for key, value in config.items()}
    module = _MODULES.get(str(config.get("module")))
    if module is None or not isinstance(config.get("config"), dict):
        return config
    name = config["class_name"]
    if not hasattr(module, name):
        raise _needs_newer_keras(name)
    classes = getattr(module, name).mro()[:-1]
    known = {key for cls in classes for key in inspect.signature(cls.__init__).parameters}
    for key in config["config"].keys() & _LATER_ARGUMENTS.keys() - known:
        if config["config"].pop(key) not in (_LATER_ARGUMENTS[key], None):
            raise _needs_newer_keras(f"{name}({key}=...)")
    return config


def _needs_newer_keras(what: str) -> ValueError:
    return ValueError(
        f"This file uses `{what}`, which Keras {keras.__version__} lacks. Upgrade to Keras 3.16, "
        "or to the version that saved it."
    )
