"""The training loop, turned inside out for a system that calls the agent."""

import functools
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode

from keras_noisy.acting import ExternalCollector
from keras_noisy.envs import Outcome, Spaces, StepChecker, View
from keras_noisy.runtime import require_own_process
from keras_noisy.training._active_rows import ActiveRows, checked_flags, views_of
from keras_noisy.training._budget import OpenBudget
from keras_noisy.training._run import Run
from keras_noisy.training._run_lock import OpenRun

# So many unreported resets of one row, at one step after another, are no resets.
_MOST_JUMPS = 3


def resets_at_next_step(autoreset_mode: AutoresetMode | str | None, num_envs: int | None) -> bool:
    """Returns whether the step after an episode's end only resets its environment."""
    if autoreset_mode is not None:
        return AutoresetMode(autoreset_mode) is AutoresetMode.NEXT_STEP
    if num_envs is None:
        return False
    raise ValueError(
        "With `num_envs`, pass `autoreset_mode`, which says how a row starts its next episode. For "
        "a VectorEnv, that is `env.metadata['autoreset_mode']`. It is 'NextStep' if the step after "
        "an episode's end only resets the row, and 'SameStep' if the next `act` gets the new "
        "episode's first observation."
    )


class Interaction:
    """Trains an agent on the steps that you report. `Agent.interact` makes it.

    Call `act` and `observe` in turn. A call that is refused changes nothing, so correct it and call
    again. Use it from one thread at a time.

    Attributes:
        history: The logs of each epoch so far, as `fit` returns them.
        closed: Whether it has ended.
    """

    def __init__(
        self,
        *,
        run: Run,
        budget: OpenBudget,
        find_spaces: Callable[[bool], Spaces],
        open_source: Callable[[View], ExternalCollector],
        num_envs: int | None,
        resets_next: bool,
        is_on_policy: bool,
    ) -> None:
        self.history = run.callbacks.history
        self.closed = False
        self._run = run
        self._budget = budget
        self._find_spaces = find_spaces
        self._open_source = open_source
        self._num_envs = num_envs
        self._rows = num_envs or 1
        self._resets_next = resets_next
        self._is_on_policy = is_on_policy
        self._loop: Generator[None, None, None] | None = None
        # The view and the actions of an `act` that `observe` has not followed yet.
        self._pending: tuple[View, np.ndarray] | None = None
        self._last_view: View = []
        self._active_rows: ActiveRows | None = None
        # The rows whose episodes start at the next `act`, ended at the last `observe`, or only
        # reset in this step.
        self._fresh = list(range(self._rows))
        self._ended: list[int] = []
        self._resetting: list[int] = []
        # For each row, at how many steps in succession it was reset without a report.
        self._jumps: dict[int, int] = {}
        self._all_valid = (True,) * self._rows
        run.progress.stopping = False

    @property
    def stopped(self) -> bool:
        """Whether a callback has asked to stop. Learning goes on until you `close`."""
        return self._run.progress.stopping

    @property
    def action_probability(self) -> Any:
        """The probability of the action that `act` has just returned, to log for a `kn.Dataset`.

        With `num_envs`, it is an array. It is `None` if the exploration has none to give. Those of
        PPO, ActorCritic, `EpsilonGreedy` and `Boltzmann` do, for `Discrete` actions and with no
        noise on the weights.
        """
        if self._pending is None:
            raise ValueError("Read `action_probability` between `act` and `observe`.")
        if not self._source.actor.knows_chances:
            return None
        if self._active_rows is not None:
            return self._active_rows.chances()
        chances = self._source.actor.last_chances(self._pending[1])
        return chances.item() if self._num_envs is None else chances

    def act(self, observation: Any, action_mask: Any = None, *, active: Any = None) -> Any:
        """Returns the action to take, with exploration. With `num_envs`, all are batches.

        Args:
            observation, action_mask: What is seen, and which actions are legal.
            active: Whether each row acts. One that sits out is not read, and its action means
                nothing. What `observe` pays it counts for its last action, until its episode ends.
        """
        if self.closed or self._pending is not None:
            raise self._out_of_order(
                "`act` was called twice. Report what its action led to with "
                "`observe` first; if that is unknown, pass `truncated=True`."
            )
        if self._loop is None:
            self._checker = StepChecker(self._find_spaces(action_mask is not None), self._num_envs)
        if active is not None or self._active_rows is not None:
            return self._act_in(checked_flags(active, self._num_envs), observation, action_mask)
        view = self._checker.view(observation, action_mask, self._last_view)
        # A row whose observation is not the last `next_observation` was reset in between.
        changed = self._changed(view)
        resetting = [row for row in self._ended if self._resets_next and row not in changed]
        self._checker.require_legal(view, resetting)
        unreported = [row for row in changed if row not in (*self._fresh, *self._ended)]
        if unreported or self._jumps:
            self._count_jumps(unreported)
        started = self._fresh
        if self._ended or changed:
            started = sorted({*self._fresh, *self._ended, *changed} - {*resetting})
        if self._loop is None:
            self._begin(view)
        if unreported:
            self._source.truncate(unreported)
            self._ended = [*self._ended, *unreported]
        while not (self._source.is_open or self.closed):
            self._resume()
        actions = self._source.act(view, started)
        self._pending = view, actions
        self._resetting = resetting
        self._fresh = []
        self._ended = []
        return self._checker.to_env(actions)

    def observe(
        self,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        next_action_mask: Any = None,
        *,
        action: Any = None,
        info: Any = None,
    ) -> None:
        """Takes what the last action led to, and learns if updates are due.

        Args:
            reward: What the action earned.
            next_observation: What followed it, before any reset.
            terminated: Whether the episode reached an end, after which nothing is earned.
            truncated: Whether it was only cut short.
            next_action_mask: The legal actions there, if `act` gets masks.
            action: What was executed, if that was not what `act` returned.
            info: The step's `info`, for `success_rate` and the logs of `info_keys`.
        """
        if self.closed or self._pending is None:
            raise self._out_of_order(
                "`observe` reports on the action of the last `act`, and none "
                "is waiting. Call `act` first, and `observe` once for each."
            )
        view, actions = self._pending
        checker = self._checker
        if action is not None and self._is_on_policy:
            raise ValueError(
                "An on-policy agent learns only from its own actions, so it takes no `action=`. "
                "Leave it out, and the override counts as part of the environment; or use an "
                "agent with a replay, such as DQN or SAC."
            )
        if self._active_rows is not None:
            self._active_rows.observe(
                reward=reward,
                next_observation=next_observation,
                terminated=terminated,
                truncated=truncated,
                next_action_mask=next_action_mask,
                action=action,
                info=info,
            )
            self._pending = None
            if not self._source.is_open:
                self._resume()
            return
        if action is not None:
            actions = checker.executed(action, actions, view)
        outcomes, ended = checker.outcomes(reward, terminated, truncated)
        has_terminated = outcomes[1]
        excused = [row for row in ended if has_terminated[row] or self._is_on_policy]
        following = checker.next_view(next_observation, next_action_mask, has_terminated, excused)
        valid: Any = self._all_valid
        infos = self._source.episode_infos
        entries = [] if info is None else checker.info_entries(info, ended, infos)
        if self._resetting:
            self._require_mere_resets(outcomes[0], ended)
            valid = np.ones(self._rows, bool)
            valid[self._resetting] = False
            self._fresh = self._resetting
        if entries:
            infos.keep(entries, valid)
        self._source.record(view, actions, Outcome(following, *outcomes, valid), ended)
        self._pending = None
        self._last_view = following
        self._ended = ended
        if not self._source.is_open:
            self._resume()

    def close(self) -> None:
        """Counts open episodes as truncated, makes the last updates, and ends the callbacks."""
        loop = self._loop
        self._loop = None
        self.closed = True
        with self._run.lock:
            if loop is not None:
                self._budget.is_closed = True
                for _ in loop:
                    pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self._loop is not None:
            self._loop.close()  # As a `fit` that fails: it keeps steps, logs and backups.
        self.close()

    def _act_in(self, flags: np.ndarray, observation: Any, action_mask: Any) -> Any:
        """Serves `act` from the first call with `active` on."""
        if self._resets_next:
            raise ValueError(
                "With `active`, a row that only resets sits out. Pass autoreset_mode='Disabled'."
            )
        checker = StepChecker(self._checker.spaces, num_envs=None)
        views = views_of(checker, observation, action_mask, np.flatnonzero(flags).tolist())
        if self._loop is None:
            if not views:
                raise ValueError("In the first call of `act`, at least one row must be `active`.")
            self._begin([np.concatenate(parts) for parts in zip(*views.values(), strict=True)])
        if self._active_rows is None:
            running = [x for x in range(self._rows) if x not in (*self._fresh, *self._ended)]
            self._active_rows = ActiveRows(self._source, self._checker, running)
        while not (self._source.is_open or self.closed):
            self._resume()
        self._active_rows.finish(views)
        while not (self._source.is_open or self.closed):
            self._resume()
        actions = self._active_rows.act(views)
        self._pending = [], actions
        return self._checker.to_env(actions)

    def _begin(self, first_view: View) -> None:
        self._loop = self._run.loop(functools.partial(self._open_source, first_view))
        # A program may end with the run open. Python could not unwind the loop while it shuts down.
        weakref.finalize(self, _abandon, self._loop, self._run.lock)
        self._resume()
        assert isinstance(self._run.source, ExternalCollector)
        self._source = self._run.source

    def _resume(self) -> None:
        """Runs the loop until it wants steps, or an epoch has ended."""
        assert self._loop is not None
        require_own_process()
        try:
            next(self._loop)
        except BaseException as error:
            self.closed = True
            self._run.lock.close()
            if not isinstance(error, StopIteration):  # That comes from `TerminateOnNaN`.
                raise

    def _count_jumps(self, rows: list[int]) -> None:
        jumps = {row: self._jumps.get(row, 0) + 1 for row in rows}
        if _MOST_JUMPS in jumps.values():
            raise ValueError(
                "At each step, `act` gets another observation than the `next_observation` before "
                "it, so every step would be an episode. Give both calls the same reading. If an "
                "episode does end, report `terminated` or `truncated`."
            )
        self._jumps = jumps

    def _require_mere_resets(self, rewards: np.ndarray, ended: list[int]) -> None:
        if any(rewards[row] or row in ended for row in self._resetting):
            raise ValueError(
                "With autoreset_mode='NextStep', the step after an episode's end only resets, so "
                "it must pay 0 and end nothing. If your rows restart at once, pass 'SameStep'."
            )

    def _changed(self, view: View) -> list[int]:
        """Returns the rows whose observation differs from the last `next_observation`."""
        if view is self._last_view or not self._last_view:
            return []
        pairs = zip(view[: len(self._checker.spaces.leaves)], self._last_view, strict=False)
        differs = [(new != old).reshape(self._rows, -1).any(1) for new, old in pairs]
        return np.flatnonzero(np.any(differs, 0)).tolist()

    def _out_of_order(self, message: str) -> ValueError:
        closed = "This interaction is closed. Call `agent.interact` for a new one."
        return ValueError(closed if self.closed else message)


def _abandon(loop: Generator[None, None, None], lock: OpenRun) -> None:
    with lock:
        loop.close()
