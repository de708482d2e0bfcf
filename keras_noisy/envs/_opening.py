"""Turns whatever a user passes as `env` into a stepper."""

import contextlib
from typing import Any

import gymnasium as gym

from keras_noisy._common import checks
from keras_noisy.envs._stepper import OLD_API, ListStepper, Stepper
from keras_noisy.envs._vector_stepper import VectorStepper


def open_stepper(env: Any, num_envs: int | None = None) -> Stepper:
    """Takes an id, `Env`, `VectorEnv` or function. `close` closes only environments made here."""
    num_envs = checks.optional_integer("num_envs", num_envs)
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        stepper = ListStepper([env], False) if isinstance(env, gym.Env) else VectorStepper(env)
        if num_envs not in (None, stepper.num_envs):
            raise ValueError(
                "`num_envs` copies an id or a function that makes an environment, not an "
                f"environment itself. Received: num_envs={num_envs}, env={env}"
            )
        return stepper
    if not (isinstance(env, str) or callable(env)):
        raise _not_an_env(env)
    with contextlib.ExitStack() as on_error:
        envs: list[gym.Env] = []
        for _ in range(num_envs or 1):
            made = gym.make(env) if isinstance(env, str) else env()
            if not isinstance(made, gym.Env):
                raise _not_an_env(made)
            if any(made is other for other in envs):
                raise ValueError("With `num_envs`, the function must make a new Env at each call.")
            envs.append(on_error.enter_context(made))
        on_error.pop_all()
    return ListStepper(envs, owned=True)


def _not_an_env(value: Any) -> TypeError:
    if hasattr(value, "possible_agents"):
        return TypeError(
            "This is a PettingZoo environment, which has several agents, and an agent of this "
            "library plays alone. Wrap one seat of it as a Gymnasium `Env` that also plays the "
            f"others. Received: {type(value).__name__}"
        )
    looks_old = hasattr(value, "step") and not isinstance(value, gym.vector.VectorEnv)
    return TypeError(
        "`env` must be a Gymnasium id, an Env, a VectorEnv, or a function that makes an Env. "
        f"Received: {value!r}. {OLD_API if looks_old else ''}"
    )
