"""An agent's resolved settings, for TensorBoard's HParams and Text tabs."""

from typing import Any

import keras

from keras_noisy.agents import Agent, overview_of
from keras_noisy.learning import inner_optimizer


def settings_of(agent: Agent, env: str | None) -> dict[str, Any]:
    """Returns the constructor's and `compile`'s arguments, with each default filled in."""
    settings = {"agent": type(agent).__name__, "env": env} | overview_of(agent).settings()
    for name, value in settings.items():
        if isinstance(value, keras.Model):
            settings[name] = _Text(f"{type(value).__name__} of {value.count_params():,} weights")
    return settings | _optimizer_settings(agent.optimizer)


def as_hparams(settings: dict[str, Any]) -> dict[str, Any]:
    """Converts values with `repr` where needed: HParams takes only bools, numbers and strings."""
    return {k: v if type(v) in (bool, int, float, str) else repr(v) for k, v in settings.items()}


def as_text(settings: dict[str, Any]) -> str:
    lines = [settings["agent"], *(f"{k} = {v!r}" for k, v in settings.items() if k != "agent")]
    # Indented, so that TensorBoard does not render the text as Markdown.
    return "".join(f"    {line}\n" for line in "\n".join(lines).splitlines())


class _Text(str):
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
    own = {f"optimizer.{k}": v for k, v in config.items() if k != "name" and v is not None}
    # The learning rate is a float32 variable, so 0.001 would show as 0.0010000000474974513.
    rate = float(f"{rate:.7g}") if isinstance(rate, float) else rate
    return {"optimizer": type(inner).__name__, "learning_rate": rate} | own
