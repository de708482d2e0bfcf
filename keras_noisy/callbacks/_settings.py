"""An agent's resolved settings, for TensorBoard's HParams and Text tabs."""

from typing import Any

import keras

from keras_noisy.agents import Agent
from keras_noisy.layers import DuelingHead, layers_by_path, noisy_layers
from keras_noisy.learning import inner_optimizer


def settings_of(agent: Agent, env: str | None) -> dict[str, Any]:
    """Returns the constructor's and `compile`'s arguments, with each default filled in."""
    statistics, layers = agent._networks.statistics, layers_by_path(agent.network)
    settings = {"agent": type(agent).__name__, "env": env} | agent._settings | agent._resolved
    settings |= {"seed": agent._streams.seed, "exploration": agent._strategies}
    found = {
        "noisy": bool(noisy_layers(agent.network)),
        "dueling": any(isinstance(layer, DuelingHead) for layer in layers.values()),
        "hidden_units": tuple(
            layer.units
            for path, layer in layers.items()
            if hasattr(layer, "units") and not path.startswith("head")
        ),
        "normalize_observations": bool(statistics.inputs or statistics.normalizer),
        "normalize_rewards": agent.scales_rewards,
    }
    settings |= {name: value for name, value in found.items() if name in settings}
    if "network" not in agent._resolved:
        settings.pop("hidden_units", None)
    settings["steps_per_execution"] = agent._feed.burst_length
    settings["jit_compile"] = agent._trainer.learner.mode(agent._feed.burst_length) == "xla"  # type: ignore[union-attr]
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
