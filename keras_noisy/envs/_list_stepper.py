"""Steps plain Gymnasium environments."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from keras_noisy.envs._checks import BadValueError, Fault
from keras_noisy.envs._opening import register_stepper
from keras_noisy.envs._row_stepper import ResetResult, RowStepper, StepResult
from keras_noisy.envs._stepper import OLD_API, MaskMethod


@register_stepper
class ListStepper(RowStepper):
    """Steps a list of `Env`s in turn, without the copying of a `SyncVectorEnv`."""

    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__(
            envs,
            num_envs=len(envs),
            observation_space=envs[0].observation_space,
            action_space=envs[0].action_space,
        )

    @classmethod
    def accepts(cls, env: object) -> bool:
        return isinstance(env, gym.Env)

    @property
    def spec(self) -> EnvSpec | None:
        return self.envs[0].spec

    def reset_rows(self, rows: Sequence[int], seed: int | None) -> list[ResetResult]:
        if seed is None:
            return [self.envs[row].reset() for row in rows]
        try:
            return [self.envs[row].reset(seed=seed + row) for row in rows]
        except TypeError as error:
            if self._lacks_reset():  # A wrapper failed on the `None` that `Env.reset` returns.
                raise self._bad_reset(None) from error
            if "seed" not in str(error):
                raise
            raise TypeError(f"`reset` of {self.name} takes no seed. {OLD_API}") from error

    def step_rows(self, actions: Sequence[Any]) -> list[StepResult]:
        if self.num_envs == 1:  # The usual case. A comprehension would cost a microsecond.
            return [self.envs[0].step(actions[0])]
        return [env.step(action) for env, action in zip(self.envs, actions, strict=True)]

    def _find_mask_methods(self) -> list[MaskMethod]:
        methods = []
        for env in self.envs:
            method = mask_method(env)
            if method is None:
                return []
            methods.append(method)
        return methods

    def _lacks_reset(self) -> bool:
        return type(self.envs[0].unwrapped).reset is gym.Env.reset

    def _bad_reset(self, result: object) -> Fault:
        if result is not None:
            return BadValueError(f"`reset` of {self.name} returned no `info`. {OLD_API}")
        what = "no `reset`" if self._lacks_reset() else "a `reset` that returned None"
        return BadValueError(
            f"{self.name} has {what}. Define `reset(self, *, seed=None, options=None)`, and return "
            "(observation, info)."
        )


def mask_method(env: gym.Env | gym.vector.VectorEnv) -> MaskMethod | None:
    """Returns the outermost `action_masks`, unless a wrapper has changed the actions it masks."""
    space = env.action_space
    while getattr(env, "action_space", None) == space:
        found = getattr(env, "action_masks", None)
        if callable(found):
            return found
        if found is not None:  # It is a property, or an attribute that each step sets.
            return functools.partial(getattr, env, "action_masks")
        if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            break
        env = env.env
    return None
