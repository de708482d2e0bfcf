"""Turns whatever a user passes as `env` into a stepper. It alone decides what is accepted."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from keras_noisy._common import checks
from keras_noisy.envs._infos import EpisodeInfos
from keras_noisy.envs._stepper import OLD_API, Stepper

_StepperClass = TypeVar("_StepperClass", bound=type[Stepper])

# The newest comes first, so that it can take over some of an older one's environments.
_REGISTERED: list[type[Stepper]] = []


def register_stepper(cls: _StepperClass) -> _StepperClass:
    """A class decorator. It makes `fit` and `evaluate` take each `env` that `cls.accepts`.

    They also take a function that makes such an environment. If several classes accept one, the
    last that was registered steps it.
    """
    if not (isinstance(cls, type) and issubclass(cls, Stepper)):
        raise TypeError(f"Register a subclass of `kn.envs.RowStepper`. Received: {cls!r}")
    cls.accepts(None)  # A class that lacks this method must fail now, and not in every later `fit`.
    _REGISTERED.insert(0, cls)
    return cls


def open_stepper(
    env: object, num_envs: int | None = None, info_keys: Sequence[str] = ()
) -> Stepper:
    """Takes an environment, an id or a function. `close` closes only environments made here."""
    num_envs = checks.optional_integer("num_envs", num_envs)
    stepper = _open_with_keys(env, num_envs, _REGISTERED, info_keys)
    # A worker has not run the user's `register_stepper`, so it is given the class.
    stepper.reopen = functools.partial(
        _open_with_keys, portable(env), num_envs, [type(stepper)], info_keys
    )
    return stepper


def portable(env: object) -> object:
    """Replaces an environment id with a function, since a worker's registry may lack the id."""
    if isinstance(env, str) and env in gym.registry:
        return functools.partial(gym.make, gym.spec(env))
    return env


def _open_with_keys(
    env: object, num_envs: int | None, classes: Sequence[type[Stepper]], info_keys: Sequence[str]
) -> Stepper:
    stepper = _open(env, num_envs, classes)
    stepper.episode_infos = EpisodeInfos(stepper.num_envs, info_keys)
    return stepper


def _open(env: object, num_envs: int | None, classes: Sequence[type[Stepper]]) -> Stepper:
    if isinstance(env, str):
        return _open_copies(functools.partial(gym.make, env), num_envs or 1, classes)
    if callable(env) and not any(cls.accepts(env) for cls in classes):
        return _open_copies(env, num_envs or 1, classes)
    stepper = _class_for(env, classes)([env])
    if num_envs not in (None, stepper.num_envs):
        raise ValueError(
            "`num_envs` copies an id or a function that makes an environment, not an "
            f"environment itself. Received: num_envs={num_envs}, env={env}"
        )
    return stepper


def _open_copies(
    make_env: Callable[[], Any], count: int, classes: Sequence[type[Stepper]]
) -> Stepper:
    with contextlib.ExitStack() as opened:
        envs: list[Any] = []
        for _ in range(count):
            env = make_env()
            construct = _class_for(env, classes)
            if any(env is other for other in envs):
                raise ValueError("With `num_envs`, the function must make a new Env at each call.")
            envs.append(env)
            if hasattr(env, "close"):
                opened.callback(env.close)
        stepper = construct(envs)
        stepper.opened.push(opened.pop_all())
    return stepper


def _class_for(env: object, classes: Sequence[Any]) -> Callable[[list[Any]], Stepper]:
    for cls in classes:
        if cls.accepts(env):
            return cls
    hint = OLD_API if hasattr(env, "step") else ""
    raise TypeError(
        "`env` must be a Gymnasium id, an Env, a VectorEnv, a PettingZoo environment, or a "
        "function that makes one. For "
        f"another kind, see `kn.envs.register_stepper`. Received: {env!r}. {hint}"
    )
