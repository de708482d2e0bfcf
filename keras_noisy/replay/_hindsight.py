"""Hindsight replay."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.replay._goals import GoalFunction, GoalRule, RewardRecord
from keras_noisy.replay._n_step import DEPARTS, n_step_sums, with_optional_columns
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._transition import Columns
from keras_noisy.replay._uniform import Uniform

# An episode is stored when it ends, or else in stretches of this many steps.
_MOST_WAITING = 1000
_EPISODES = "whole episodes"


@register
class Hindsight(Uniform):
    """Learns from steps as if what came of them had been the goal (Andrychowicz et al., 2017).

    The observation must be a `Dict` with `achieved_goal` and `desired_goal`. A row that is drawn
    may get as its goal what was achieved at or after it in its episode, and the reward for that
    goal. This is the default replay if the environment also has `compute_reward`.

    Args:
        capacity: The most steps that it holds.
        goals: How many rows get another goal, for each that keeps its own.
        compute_reward: Takes achieved goals, desired goals and an empty `info`, and returns the
            rewards. `None` is the environment's. A file does not hold it, so assign the attribute
            of this name after loading.

    Examples:
        >>> agent = kn.agents.SAC(replay=kn.replay.Hindsight(1_000_000, goals=8))
    """

    def __init__(
        self, capacity: int, *, goals: int = 4, compute_reward: GoalFunction | None = None
    ) -> None:
        super().__init__(capacity)
        if not (compute_reward is None or callable(compute_reward)):
            raise TypeError(f"`compute_reward` must be a function. Received: {compute_reward!r}")
        self.goals = checks.integer("goals", goals)
        self.compute_reward = compute_reward
        self._of_environment: dict[str, GoalFunction | None] = {}
        self._rules: dict[str, GoalRule] = {}

    def open(self, setup: Setup) -> None:
        if setup.sequence_length:
            raise ValueError("`Hindsight` relabels single steps, so it takes no `sequence_length`.")
        self._achieved = f"next_{setup.column_of('achieved_goal')}"
        self._desired = setup.column_of("desired_goal")
        shapes = [setup.columns[name].shape for name in (self._achieved, self._desired)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The achieved and the desired goal need one shape. Received: {shapes}"
            )
        super().open(setup)
        self._waiting: dict[tuple[Hashable, int], list[Columns]] = {}
        self._record = RewardRecord()
        # For each slot: how many later steps of its episode follow it, and whether a sum goes on.
        self._later = np.zeros(self.capacity, np.int32)
        self._goes_on = np.zeros(self.capacity, bool)

    @property
    def steps_per_row(self) -> int:
        return 1

    def meet_environment(self, find_method: Callable[[str], Any]) -> None:
        names = ("compute_reward", "compute_terminated")
        self._of_environment = {name: find_method(name) for name in names}
        self._rule("compute_reward")

    # Steps come in, and are stored as whole episodes.

    def add_steps(self, steps: Columns, stream: Hashable) -> None:
        self._rule("compute_reward")
        steps = with_optional_columns(steps)
        for env in range(steps["valid"].shape[1]):
            own = {name: column[steps["valid"][:, env], env] for name, column in steps.items()}
            ends = np.flatnonzero(own["terminated"] | own["truncated"]) + 1
            for start, end in zip([0, *ends], [*ends, None], strict=True):
                pieces = self._waiting.setdefault((stream, env), [])
                pieces.append({name: column[start:end] for name, column in own.items()})
                if end or sum(len(piece["valid"]) for piece in pieces) >= _MOST_WAITING:
                    self._store_episode(_joined(self._waiting.pop((stream, env))))

    def end_episodes(self) -> None:
        while self._waiting:
            self._store_episode(_joined(self._waiting.pop(next(iter(self._waiting)))))
        super().end_episodes()

    def store(self, rows: Columns) -> np.ndarray:
        slots = super().store(rows)
        follows = rows["discount"][:-1] > 0
        for name in self.setup.spaces.fields:
            is_same = rows[f"next_{name}"][:-1] == rows[name][1:]
            follows &= is_same.all(axis=tuple(range(1, is_same.ndim)))
        places = np.arange(len(rows["reward"]))
        ends = places[~np.append(follows, False)]
        self._later[slots] = (ends[ends.searchsorted(places)] - places)[-len(slots) :]
        self._goes_on[slots] = False
        return slots

    def _store_episode(self, steps: Columns) -> None:
        count = min(len(steps["valid"]), self.capacity)
        if not count:
            return
        steps = {name: column[-count:] for name, column in steps.items()}
        computed = self._rule("compute_reward")(steps[self._achieved], steps[self._desired])
        self._record.add(steps["reward"], computed, steps["terminated"])
        steps["truncated"][-1] = True
        super().add_steps({name: column[:, None] for name, column in steps.items()}, _EPISODES)
        slots = np.arange(self.written - count, self.written) % self.capacity
        self._goes_on[slots] = np.append(~steps[DEPARTS][1:], False)
        self._show_with_last_goal(steps)

    def _show_with_last_goal(self, steps: Columns) -> None:
        """Lets the scale of the returns see rewards that only other goals may ever bring."""
        goals = np.broadcast_to(steps[self._achieved][-1], steps[self._desired].shape)
        goals = goals.astype(steps[self._desired].dtype)
        reward, terminated = self._outcomes(steps, goals, steps["terminated"])
        changed = {self._desired: goals, "reward": reward, "terminated": terminated}
        self.setup.on_made_up_steps({name: x[:, None] for name, x in (steps | changed).items()})

    # Batches go out.

    def take_to_learn(self, slots: np.ndarray) -> Columns:
        setup = self.setup
        count = len(slots)
        keeps_goal = setup.rng.integers(self.goals + 1, size=count) == 0
        ahead = setup.rng.integers(self._later[slots] + 1)
        goals = self.take((slots + ahead) % self.capacity)[self._achieved]

        # Each drawn row is followed by the steps that its sum may reach.
        offsets = np.minimum(np.arange(setup.n_step), self._later[slots, None])
        window = (slots[:, None] + offsets) % self.capacity
        steps = self.take(window.ravel())
        keeps_goal = keeps_goal.repeat(setup.n_step)
        goals = goals.repeat(setup.n_step, axis=0).astype(steps[self._desired].dtype)
        reward, terminated = self._outcomes(steps, goals, steps["discount"] == 0)
        discount = np.where(keeps_goal, steps["discount"], setup.gamma * ~terminated)
        is_new = ~keeps_goal
        steps[self._desired][is_new] = goals[is_new]
        steps[f"next_{self._desired}"][is_new] = goals[is_new]

        first = np.arange(count) * setup.n_step
        sums, discounts, last = n_step_sums(
            rewards=np.where(keeps_goal, steps["reward"], reward),
            discounts=discount,
            goes_on=self._goes_on[window.ravel()] & (discount > 0),
            first=first,
            n_step=setup.n_step,
        )
        rows = {name: x[last if name.startswith("next_") else first] for name, x in steps.items()}
        return setup.to_rows(rows | {"reward": sums, "discount": discounts})

    def _outcomes(
        self, steps: Columns, goals: np.ndarray, terminated: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rewards and the terminations that some steps have under other goals."""
        achieved = steps[self._achieved]
        reward = self._rule("compute_reward")(achieved, goals)
        if not np.isfinite(reward).all():
            raise FloatingPointError("`compute_reward` gave a reward that is not finite.")
        if self._of_environment.get("compute_terminated") is None:
            by_own_goal = self._record.terminates(steps["reward"])
            by_new_goal = self._record.terminates(reward.astype(steps["reward"].dtype))
        else:
            rule = self._rule("compute_terminated")
            by_own_goal = terminated.copy()
            if terminated.any():
                by_own_goal[terminated] = rule(
                    achieved[terminated], steps[self._desired][terminated]
                )
            by_new_goal = rule(achieved, goals) > 0
        # An end that no goal explains, such as a crash, stays.
        return reward, by_new_goal | (terminated & ~by_own_goal)

    def _rule(self, name: str) -> GoalRule:
        function = getattr(self, name, None) or self._of_environment.get(name)
        if function is None:
            raise ValueError(
                "`Hindsight` needs the reward for other goals. Train with `fit` on an environment "
                "that has `compute_reward(achieved_goal, desired_goal, info)`, or give the replay "
                "such a function as its `compute_reward`."
            )
        if name not in self._rules or self._rules[name].function is not function:
            self._rules[name] = GoalRule(function)
        return self._rules[name]

    # Saving.

    def get_config(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "goals": self.goals}

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "later": self._later[: len(self)],
            "goes_on": self._goes_on[: len(self)],
            "record": dataclasses.asdict(self._record),
            "waiting": [_joined(pieces) for pieces in self._waiting.values()],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        kept = self.storage.kept_slots(state)
        self._later = np.zeros(self.capacity, np.int32)
        self._later[: len(self)] = state["later"][kept]
        self._goes_on = np.zeros(self.capacity, bool)
        self._goes_on[: len(self)] = state["goes_on"][kept]
        self._record = RewardRecord(**state["record"])
        # Those episodes cannot go on. They are stored with the next that a run cuts short.
        self._waiting = {(_EPISODES, n): [steps] for n, steps in enumerate(state["waiting"])}


def _joined(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
