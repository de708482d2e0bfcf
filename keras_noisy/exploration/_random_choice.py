"""Random choices among discrete actions."""

import functools
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.schedule import Schedule, Scheduled, ScheduleLike
from keras_noisy.exploration._cells import row_checksum
from keras_noisy.exploration._entries import choose_each_entry
from keras_noisy.exploration._strategy import Choice, Context, Needs, Strategy

# A repeat is its action, its remaining steps, and the checksums of the observations that it met.
_NO_REPEAT = (0, 0, ())
_CHOICES = (Discrete, MultiDiscrete, MultiBinary)


@register
class EpsilonGreedy(Strategy):
    """Takes a random legal action with probability `epsilon`.

    In an action of several entries, each entry is random with that probability.

    Args:
        epsilon: A number, or `(step, value)` points joined by straight lines.

    Examples:
        >>> kn.exploration.EpsilonGreedy([(0, 1.0), (1000, 0.0)]).logs(step=250)
        {'epsilon': 0.75}
    """

    needs = Needs(actions=_CHOICES)
    epsilon = Scheduled(0, 1)
    _epsilon: Schedule
    _config_names: tuple[str, ...] = ("epsilon",)

    def __init__(self, epsilon: ScheduleLike) -> None:
        self.epsilon = epsilon

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        if actions.ndim > 1:
            return choose_each_entry(
                functools.partial(EpsilonGreedy.choose, self), context, actions
            )
        epsilon = self._epsilon(context.step)
        random = context.rng.random
        for env in range(context.num_envs):  # For a few environments, faster than arrays.
            if random() < epsilon:
                actions = actions.copy()
                actions[env] = _random_action(context, env)
        return actions

    def chances(self, before: np.ndarray, choice: Choice) -> np.ndarray:
        epsilon = np.array([self._epsilon(step) for step in choice.steps.tolist()])[:, None]
        legal = np.maximum(1, choice.mask.sum(axis=1, keepdims=True))
        return (1 - epsilon) * before + epsilon * choice.mask / legal

    def logs(self, step: int) -> dict[str, float]:
        return {"epsilon": self._epsilon(step)}


@register
class EpsilonZGreedy(EpsilonGreedy):
    """Repeats each random action for `n` steps, with `P(n) ~ 1 / n**2` (Dabney et al., 2021).

    Single random actions cancel out, and repeated ones take the agent somewhere new. An action that
    comes back to an observation which it has already met, as pushing a wall or turning round does,
    gives the rest of its steps to another. A repeat ends early with its episode, or when a mask
    forbids the action.

    Args:
        epsilon: The fraction of steps that are random. A number, or `(step, value)` points.
        max_duration: The largest `n`.

    Examples:
        >>> agent = kn.agents.DQN(exploration=kn.exploration.EpsilonZGreedy(0.05))
    """

    _config_names = ("epsilon", "max_duration")

    def __init__(self, epsilon: ScheduleLike, max_duration: int = 100) -> None:
        super().__init__(epsilon)
        self.max_duration = max_duration

    @property
    def max_duration(self) -> int:
        """The longest repeat."""
        return len(self._cumulative)

    @max_duration.setter
    def max_duration(self, value: int) -> None:
        durations = np.arange(1.0, checks.integer("max_duration", value) + 1)
        chances = durations**-2 / np.sum(durations**-2)
        self._cumulative = chances.cumsum()
        self._mean_duration = float(chances @ durations)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        entries = len(context.choices)
        for env in envs:
            for row in range(env * entries, (env + 1) * entries):
                context.memory(self).pop(str(row), None)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        if actions.ndim > 1:
            return choose_each_entry(
                functools.partial(EpsilonZGreedy.choose, self), context, actions
            )
        epsilon = self._epsilon(context.step)
        random = context.rng.random
        # A repeat starts with this probability, so that `epsilon` of all steps are random.
        start = epsilon / (epsilon + (1 - epsilon) * self._mean_duration)
        repeats = context.memory(self)
        for env in range(context.num_envs):
            action, left, met = repeats.pop(str(env), _NO_REPEAT) if repeats else _NO_REPEAT
            goes_on = left and epsilon and (context.mask is None or context.mask[env, action])
            if not goes_on:
                if random() >= start:
                    continue
                action = _random_action(context, env)
                left = 1 + int(self._cumulative[:-1].searchsorted(random()))
                met = ()
            if goes_on or left > 1:
                place = row_checksum(context.observation, env)
                if place in met:
                    action = _random_action(context, env)
                    met = ()
                if left > 1:
                    repeats[str(env)] = action, left - 1, (*met, place)
            actions = actions.copy()
            actions[env] = action
        return actions


def _random_action(context: Context, env: int) -> int:
    draw = context.rng.random()
    if context.mask is not None:
        legal = context.mask[env].nonzero()[0]
        if len(legal):
            return legal[int(draw * len(legal))]
    return int(draw * context.action_size)


@register
class Boltzmann(Strategy):
    """Draws a legal action from `softmax(Q / temperature)`.

    It ignores the action that an earlier strategy chose, so put it first in a list.

    Args:
        temperature: In the units of Q; 0 is greedy. A number, or `(step, value)` points.
    """

    needs = Needs(actions=_CHOICES, outputs=("values",))
    temperature = Scheduled()
    _temperature: Schedule
    _config_names = ("temperature",)

    def __init__(self, temperature: ScheduleLike) -> None:
        self.temperature = temperature

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        if actions.ndim > 1:
            return choose_each_entry(functools.partial(Boltzmann.choose, self), context, actions)
        # The Gumbel-max trick samples from the softmax without any risk of overflow.
        values = context.outputs["values"]
        scores = values + self._temperature(context.step) * context.rng.gumbel(size=values.shape)
        if context.mask is not None:
            scores[~context.mask] = -np.inf
        return scores.argmax(-1)

    def chances(self, before: np.ndarray, choice: Choice) -> np.ndarray:
        temperature = np.array([self._temperature(step) for step in choice.steps.tolist()])
        values = np.where(choice.mask, choice.outputs["values"], np.finfo(np.float32).min)
        gaps = values - values.max(axis=1, keepdims=True).astype(np.float64)
        weights = np.exp(gaps / np.maximum(temperature, 1e-200)[:, None])
        return weights / weights.sum(axis=1, keepdims=True)

    def logs(self, step: int) -> dict[str, float]:
        return {"temperature": self._temperature(step)}
