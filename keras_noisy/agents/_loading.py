"""Gives an agent the contents of a file: build for them, check them, and only then take them.

What the user passed to the constructor or to `compile` stays. What they left out takes the file's
value.
"""

from typing import TYPE_CHECKING, Any

import keras

from keras_noisy._common import configs
from keras_noisy.agents._build import BuildConfig, Parts
from keras_noisy.agents._compilation import OPTION_NAMES
from keras_noisy.agents._descriptions import described, has_other_layers
from keras_noisy.agents._saving import borrowed_state
from keras_noisy.agents._settings import DECIDE_NETWORKS, SAVED_WHOLE, Plain, Settings
from keras_noisy.agents._state import Counters, State
from keras_noisy.envs import Spaces
from keras_noisy.learning import Optimizers, inner_optimizer, unbuilt_copy
from keras_noisy.runtime import CompileOptions, uninterrupted
from keras_noisy.saving import Contents
from keras_noisy.training import ExpectedBackup

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent


def load(
    agent: "Agent", contents: Contents, label: str, compile_config: dict[str, Any] | None
) -> None:
    """Takes all of `contents`, or raises and leaves the agent as it was.

    Args:
        label: Names the file in an error.
        compile_config: The file's. With `None` the agent stays compiled as it is.
    """
    agent._run_lock.require_between_episodes("load_weights")
    backup = agent._run_lock.expected_backup
    if backup is not None:
        _require_backup_of(backup, contents, agent._settings, label)

    counters = Counters(agent._progress, agent._streams)
    restore = agent.set_state if agent.built else counters.set
    before = borrowed_state(agent) if agent.built else counters.get()
    with uninterrupted():
        try:
            with agent._undone_on_error():
                state = _build_and_check(agent, contents)
                if compile_config is not None:
                    _compile_as_saved(agent, compile_config, state)
                _take(agent, contents, state)
                if backup is None:
                    _keep_chosen_rate(agent, contents)
        except BaseException as error:
            restore(before)
            if isinstance(error, KeyError | TypeError | ValueError):
                raise _refusal(agent, contents, label, error) from error
            raise
    agent._progress.run_id = contents["run_id"] or agent._progress.run_id


def _build_and_check(agent: "Agent", contents: Contents) -> State:
    """Builds the agent as the file needs it, and returns the state that it can take."""
    # An optimizer cannot be unbuilt, so it waits until the file is known to fit.
    was_compiled = agent.compiled
    agent.compiled = False

    agent._settings = agent._settings.copy()
    saved = contents["settings"]
    agent._settings.fill_in(
        {name: saved[name] for name in agent.default_settings() if name in saved}
    )
    left_out = agent._settings.left_to_file(contents)
    if agent.built:
        _unbuild_if_unlike(agent, contents, left_out)
    if left_out:
        _take_arguments(agent, left_out)
    agent._settings.show_on(agent)
    agent.build_from_config(_build_config(contents, agent._settings))

    agent._state().check(contents["state"])
    agent.compiled = was_compiled
    return agent._built_parts().feed.adopt(contents["state"], contents["settings"])


def _unbuild_if_unlike(agent: "Agent", contents: Contents, left_out: dict[str, Any]) -> None:
    """Undoes the build if the file has other values for what the user left to the agent."""
    parts = agent._built_parts()
    settings = agent._settings
    reshapes_networks = bool(left_out.keys() & DECIDE_NETWORKS)
    keeps_networks = not reshapes_networks and _networks_fit(agent, parts, contents)
    if keeps_networks and not left_out and not _has_other_defaults(settings, contents):
        return
    _require_same_spaces(parts.spaces, contents, left_out)
    settings.resolved = settings.default_networks() if keeps_networks else {}
    agent._unbuild()
    if agent.optimizer is not None:
        agent.optimizer = unbuilt_copy(agent.optimizer)


def _take_arguments(agent: "Agent", arguments: dict[str, Any]) -> None:
    """Makes the agent what its constructor would have made, given these further arguments."""
    settings = agent._settings
    without = vars(settings.call.repeat())
    settings.call = settings.call.with_arguments(arguments)
    completed = settings.call.repeat()
    settings.values |= {name: completed._settings.values[name] for name in arguments}
    # A subclass's constructor may derive attributes from them. Keras numbers each new name.
    for name, value in vars(completed).items():
        if not isinstance(value, Plain | tuple) or name == "name":
            continue
        if name not in without or repr(value) != repr(without[name]):
            object.__setattr__(agent, name, value)


def _take(agent: "Agent", contents: Contents, state: State) -> None:
    agent._build_optimizers()
    optimizers = agent._compilation.optimizers
    coverage = contents["build"]["optimized"]
    if agent.compiled and optimizers is not None and coverage:
        state = _with_matched_slots(state, coverage, optimizers, agent.variables)
    agent.set_state(state)


def _networks_fit(agent: "Agent", parts: Parts, contents: Contents) -> bool:
    """Whether the networks that a built agent has would compute what the file's did."""
    saved = contents["build"]
    if any(saved[name] != value for name, value in parts.scaling_config().items()):
        return False
    if saved["shared_layers"].keys() != agent._settings.shared_layers().keys():
        return False
    for name, network in agent._settings.default_networks().items():
        if name in saved["defaults"] and has_other_layers(network, saved["defaults"][name]):
            return False
    return agent._state().accepts(contents["state"])


def _has_other_defaults(settings: Settings, contents: Contents) -> bool:
    """Whether the file has another replay or exploration, where the user left them to the agent."""
    saved = contents["build"]["defaults"]
    return any(
        described(default) != described(configs.deserialize(saved[name]))
        for name, default in settings.defaults().items()
        if name in saved and not isinstance(default, keras.Model)
    )


def _require_same_spaces(own: Spaces, contents: Contents, left_out: dict[str, Any]) -> None:
    saved = Spaces.from_config(contents["build"]["spaces"])
    if saved.mask_key is None and own.mask_key is not None:
        raise ValueError(
            "It has learned without a mask, and this agent is built with one. To go on "
            "ignoring the mask, load it into an agent that has `mask_key=None`."
        )
    if "mask_key" not in left_out:
        own.require_same(saved)


def _build_config(contents: Contents, settings: Settings) -> BuildConfig:
    """Returns how to build an agent for a file, whose settings may differ."""
    config = contents["build"]
    differing = settings.differences(contents["settings"])
    if "distribution" in differing:
        raise ValueError("Its outputs mean something else.")
    saved_mask = config["spaces"]["mask_key"]
    if "mask_key" in differing and saved_mask is not None and settings.values["mask_key"] is None:
        raise ValueError(f"It learned with the mask {saved_mask!r}.")
    if not (differing.keys() & DECIDE_NETWORKS or settings.has_own_encoder()):
        return config
    # The file's default networks would overrule what the user asked for.
    defaults = {name: value for name, value in config["defaults"].items() if name in SAVED_WHOLE}
    return config | {"defaults": defaults}


def _compile_as_saved(agent: "Agent", compile_config: dict[str, Any], state: State) -> None:
    """Takes from a file what was left out of `compile`."""
    config = dict(compile_config)
    chosen_optimizer = agent._compilation.chosen_optimizer
    if chosen_optimizer is not None:
        config.pop("optimizer", None)
    elif "optimizer" in state:
        saved_optimizer = _saved_optimizer(config)
        if described(saved_optimizer) == described(agent.optimizer):
            del config["optimizer"]  # A new one would need new traces.

    unset = CompileOptions()
    chosen_options = agent._compilation.chosen_options
    own_options = {name: getattr(agent, name) for name in OPTION_NAMES}
    if config:
        agent.compile_from_config(config)
        agent._compilation.chosen_optimizer = chosen_optimizer
        agent._compilation.chosen_options = chosen_options
    for name, value in own_options.items():
        if name in chosen_options or value != getattr(unset, name):
            setattr(agent, name, value)


def _saved_optimizer(compile_config: dict[str, Any]) -> keras.Optimizer:
    """Makes a file's optimizer. If Keras cannot, it raises, since the state would be lost."""
    try:
        return configs.deserialize(compile_config["optimizer"])
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "Keras does not know its optimizer, or that optimizer's schedule. First `compile` this "
            "agent with a like optimizer to keep its state, or with any other to start afresh."
        ) from error


def _with_matched_slots(
    state: State,
    coverage: dict[str, list[int]],
    optimizers: Optimizers,
    variables: list[keras.Variable],
) -> State:
    """Fits a state's optimizer slots to `optimizers`, if other weights were frozen in the file."""
    kind, values = state["optimizer"]
    if coverage == optimizers.coverage(variables) or kind != type(optimizers.shown).__name__:
        return state
    matched = optimizers.matched(values, coverage, variables, state["variables"])
    if matched is None:
        return state
    return state | {"optimizer": [kind, matched]}


def _keep_chosen_rate(agent: "Agent", contents: Contents) -> None:
    """Sets the rate that the user compiled with, if the saved run had started with another.

    Otherwise the saved rate holds, as callbacks have changed it.
    """
    chosen = agent._compilation.chosen_optimizer
    if chosen is None:
        return
    saved_last = contents["compile"].get("optimizer") or {}
    saved_first = contents["chosen_optimizer"] or saved_last.get("config", {})
    rate = chosen.get("learning_rate")
    if isinstance(rate, float) and rate != saved_first.get("learning_rate"):
        inner_optimizer(agent.optimizer).learning_rate = rate


def _require_backup_of(
    expected: ExpectedBackup, contents: Contents, settings: Settings, label: str
) -> None:
    """Refuses a backup that another run wrote."""
    progress = contents["state"]["progress"]
    if expected.is_own(progress):
        return
    if "fit_description" in progress:
        own = settings.plain()
        saved = contents["settings"]
        differing = {name: value for name, value in saved.items() if own.get(name, value) != value}
    else:  # Nothing describes its `fit`, so only what the user passed now can be held against it.
        differing = _passed_differences(settings, contents)
    if contents["build"]["spaces"]["mask_key"] is None:  # Then no `mask_key` had any effect.
        differing.pop("mask_key", None)
    differing = expected.differences(progress) | differing
    if differing:
        values = ", ".join(f"{name}={value!r:.200}" for name, value in differing.items())
        raise ValueError(
            f"The backup '{label}' is of another run, which had {values}. To finish that run, "
            "repeat it as it was, or pass this file to `load_weights`. Otherwise give each run, "
            "and each `fit` of a program, a `backup_dir` of its own."
        )


def _passed_differences(settings: Settings, contents: Contents) -> dict[str, Any]:
    """Returns the file's value of each setting that the user passed another for."""
    differing = settings.differences(contents["settings"])
    passed = settings.call.passed()
    return {name: value for name, value in differing.items() if name in passed}


def _refusal(agent: "Agent", contents: Contents, label: str, error: Exception) -> ValueError:
    message = (
        f"'{label}' holds a {contents['class']} that does not fit this {type(agent).__name__}, "
        f"which is left as it was: {error}"
    )
    differing = _passed_differences(agent._settings, contents)
    if differing:
        message += f" It was saved with {differing}."
    return ValueError(message)
