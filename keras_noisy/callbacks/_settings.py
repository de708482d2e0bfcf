"""An agent's resolved settings, for TensorBoard's HParams and Text tabs."""

from typing import Any

import keras

from keras_noisy.agents import Agent, Summary
from keras_noisy.learning import inner_optimizer


def settings_of(agent: Agent, env: str | None) -> dict[str, Any]:
    """Returns the constructor's and `compile`'s arguments, with each default filled in."""
    settings = {"agent": type(agent).__name__, "env": env} | Summary(agent).settings()
    for name, value in settings.items():
        if isinstance(value, keras.Model):
            settings[name] = _Text(f"{type(value).__name__} of {value.count_params():,} weights")
    return settings | _optimizer_settings(agent.optimizer)


def as_hparams(settings: dict[str, Any]) -> dict[str, Any]:
    """Converts values with `repr` where needed: HParams takes only bools, numbers and strings."""
    return {
        name: value if type(value) in (bool, int, float, str) else repr(value)
        for name, value in settings.items()
    }


def as_text(settings: dict[str, Any]) -> str:
    lines = [f"{name} = {value!r}" for name, value in settings.items() if name != "agent"]
    text = "\n".join([settings["agent"], *lines])
    # TensorBoard renders text as Markdown, unless it is indented.
    return "".join(f"    {line}\n" for line in text.splitlines())


class _Text(str):
    """A description that is shown without quotes."""

    __repr__ = str.__str__


def _optimizer_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    inner = inner_optimizer(optimizer)
    try:
        config = inner.get_config()
    except NotImplementedError:  # A learning-rate schedule with no config.
        config = {"learning_rate": "a schedule"}
    rate = config.pop("learning_rate")
    if isinstance(rate, dict):
        rate = f"{rate['class_name']}({rate['config']})"
    elif isinstance(rate, float):
        # The rate is a float32 variable, so 0.001 would show as 0.0010000000474974513.
        rate = float(f"{rate:.7g}")
    settings = {"optimizer": type(inner).__name__, "learning_rate": rate}
    for name, value in config.items():
        if name != "name" and value is not None:
            settings[f"optimizer.{name}"] = value
    return settings
