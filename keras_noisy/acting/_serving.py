"""Answers a user's own calls for actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._policy import Policy, require_defined
from keras_noisy.envs import View


class Servers:
    """Keeps the episodes of single calls apart from those of batches."""

    def __init__(self, make_actor: Callable[[Policy, int], Actor]) -> None:
        self._single, self._batch = _Server(make_actor), _Server(make_actor)
        self._explored: _Server | None = None

    @property
    def have_explored(self) -> bool:
        return self._explored is not None

    def act(self, policy: Policy, view: View, step: int, explore: bool, single: bool) -> np.ndarray:
        server = self._single if single else self._batch
        if explore:
            self._explored = server
        return server.act(policy, view, step, explore)

    def last_noise(self) -> Any:
        """Returns the noise of the last exploring call as a sample, or `None`."""
        return self._explored and self._explored.last_noise()

    def reset(self, rows: Any = None) -> None:
        """Starts new episodes in `rows` of the batch, or in all episodes."""
        self._batch.reset(rows)
        if rows is None:
            self._single.reset()


class _Server:
    """Holds what lasts between those calls: a recurrent state, and held noise.

    A greedy call on a network with no memory touches none of it, so threads may make it together.
    """

    def __init__(self, make_actor: Callable[[Policy, int], Actor]) -> None:
        self._make_actor = make_actor
        self._actor: Actor | None = None
        self._started: set[int] = set()

    def act(self, policy: Policy, view: View, step: int, explore: bool) -> np.ndarray:
        rows, actor = len(view[0]), self._actor
        if not (rows and (explore or policy.recurrent)):
            results = policy.decide_on(view)
            require_defined(list(results.values()))
            return results["action"]
        if actor is None or actor.policy is not policy or actor.context.num_envs != rows:
            if actor is not None and policy.recurrent and actor.policy is policy:
                raise ValueError(
                    f"The agent remembers {actor.context.num_envs} episodes, one for each row of "
                    f"the last batch. Call `reset_state()` before one of {rows} rows."
                )
            actor = self._actor = self._make_actor(policy, rows)
            self._started = set(range(rows))
        started, self._started = sorted(self._started), set()
        actions = actor.act(view, started, step, explore)
        require_defined(actor.results)
        return actions

    def last_noise(self) -> Any:
        return self._actor and self._actor.last_noise()

    def reset(self, rows: Any = None) -> None:
        if rows is None or self._actor is None:
            self._actor = None
            return
        count, given = self._actor.context.num_envs, np.asarray(rows)
        try:
            chosen = np.arange(count)[given].ravel().tolist() if given.size else []
        except IndexError:
            chosen = None
        if chosen is None or len(set(chosen)) < len(chosen):  # Repeats suggest 0/1 flags.
            raise ValueError(
                f"`rows` must be distinct indices into the last batch of {count}, or a boolean "
                f"for each of its rows. Received: {rows!r}"
            )
        self._started.update(chosen)
