"""Answers a user's own calls for actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._policies import Policies
from keras_noisy.acting._policy import Policy, require_defined
from keras_noisy.envs import View
from keras_noisy.exploration import Strategy
from keras_noisy.layers import Sample


class UserActors:
    """Runs `act` and `act_batch`, and keeps the episodes of the two apart."""

    def __init__(
        self, policies: Policies, strategies: Sequence[Strategy], rng: np.random.Generator
    ) -> None:
        self._policies = policies
        self._single = _Episodes(strategies, rng)
        self._batch = _Episodes(strategies, rng)
        self._last_explored: _Episodes | None = None

    @property
    def have_explored(self) -> bool:
        return self._last_explored is not None

    def act(self, observation: Any, mask: Any, explore: bool, step: int) -> Any:
        policy = self._policies.seeing(observation, mask, axes=0)
        view = policy.spaces.checked_to_act(observation, mask, single=True)
        chosen = self._choose(self._single, policy, view, explore, step)
        return policy.spaces.actions.to_list(chosen)[0]

    def act_batch(self, observations: Any, mask: Any, explore: bool, step: int) -> np.ndarray:
        policy = self._policies.seeing(observations, mask, axes=1)
        view = policy.spaces.checked_to_act(observations, mask, single=False)
        chosen = self._choose(self._batch, policy, view, explore, step)
        return policy.spaces.actions.to_env(chosen)

    def probabilities(self, observations: Any, mask: Any) -> np.ndarray:
        """Returns what `Agent.action_probabilities` does."""
        policy = self._policies.seeing(observations, mask, axes=1)
        if "logits" not in policy.names:
            raise ValueError(
                "This agent has no probabilities of discrete actions, as PPO, ActorCritic and "
                "Imitation do. `predict` gives its values or its mean actions."
            )
        if policy.recurrent:
            raise ValueError(
                "`action_probabilities` does not support recurrent agents. `predict` takes whole "
                "sequences and gives their logits, with no mask applied."
            )
        return policy.probabilities(policy.spaces.checked_to_act(observations, mask, single=False))

    def last_noise(self) -> Sample | None:
        """Returns the noise of the last exploring call, if it had any."""
        if self._last_explored is None:
            return None
        return self._last_explored.last_noise()

    def reset(self, rows: Any = None) -> None:
        """Starts new episodes in `rows` of the batch, or else everywhere."""
        self._batch.reset(rows)
        if rows is None:
            self._single.reset()

    def _choose(
        self, episodes: "_Episodes", policy: Policy, view: View, explore: bool, step: int
    ) -> np.ndarray:
        explore = checks.truth("explore", explore)
        if explore:
            self._last_explored = episodes
        return episodes.act(policy, view, step, explore)


class _Episodes:
    """Holds what lasts from one call to the next: a recurrent state, and held noise.

    A greedy call on a network with no memory touches none of it, so threads may make it together.
    """

    def __init__(self, strategies: Sequence[Strategy], rng: np.random.Generator) -> None:
        self._strategies = strategies
        self._rng = rng
        self._actor: Actor | None = None
        self._started: set[int] = set()

    def act(self, policy: Policy, view: View, step: int, explore: bool) -> np.ndarray:
        rows = len(view[0])
        needs_actor = rows > 0 and (explore or policy.recurrent)
        if not needs_actor:
            results = policy.decide_on(view)
            require_defined(list(results.values()))
            return results["action"]
        actor = self._actor_for(policy, rows)
        started = sorted(self._started)
        self._started = set()
        actions = actor.act(view, started, step, explore)
        require_defined(actor.results)
        return actions

    def last_noise(self) -> Sample | None:
        return None if self._actor is None else self._actor.last_noise()

    def reset(self, rows: Any = None) -> None:
        if rows is None or self._actor is None:
            self._actor = None
        else:
            self._started.update(_checked_rows(rows, count=self._actor.context.num_envs))

    def _actor_for(self, policy: Policy, rows: int) -> Actor:
        if self._actor is not None and self._actor.policy is policy:
            known_rows = self._actor.context.num_envs
            if known_rows == rows:
                return self._actor
            if policy.recurrent:
                raise ValueError(
                    f"The agent remembers {known_rows} episodes, one for each row of the last "
                    f"batch. Call `reset_state()` before one of {rows} rows."
                )
        self._actor = Actor(policy, rows, self._strategies, self._rng)
        self._started = set(range(rows))
        return self._actor


def _checked_rows(rows: Any, count: int) -> list[int]:
    """Returns the indices of some of `count` rows, given as indices or as a boolean for each."""
    given = np.asarray(rows)
    if not given.size:
        return []
    refusal = ValueError(
        f"`rows` must be distinct indices into the last batch of {count}, or a boolean for each "
        f"of its rows. Received: {rows!r}"
    )
    try:
        chosen = np.arange(count)[given].ravel().tolist()
    except IndexError:
        raise refusal from None
    if len(set(chosen)) < len(chosen):  # Repeats suggest flags of 0 and 1.
        raise refusal
    return chosen
