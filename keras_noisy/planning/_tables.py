"""A ground task as flat arrays, for compiled heuristics and search."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_noisy.planning._task import Task, Test


class Lists(NamedTuple):
    """Lists of integers: list `i` is `items[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray
    items: np.ndarray


class Tables(NamedTuple):
    """The all-outcomes determinisation of a task: each outcome is a separate choice.

    With `P` propositions, the literal `p` says that `p` is true, and `P + p` that it is false. Two
    more follow: one that always holds, and one that stands for the goal. An operator is one
    conditional effect of an outcome. The last operator reaches the goal's literal at zero cost.

    Attributes:
        preconditions: The literals of each action.
        outcome_starts, operator_starts: Where each action's outcomes, and each outcome's
            operators, begin.
        action, chance, cost: Of each outcome.
        outcome: Of each operator.
        needs, effects: The literals of each operator, with those of its action.
        gives: Each operator's effects that some operator needs.
        users, givers: For each literal, the operators that need it and those that give it.
    """

    propositions: int
    preconditions: Lists
    outcome_starts: np.ndarray
    operator_starts: np.ndarray
    action: np.ndarray
    chance: np.ndarray
    cost: np.ndarray
    outcome: np.ndarray
    needs: Lists
    effects: Lists
    gives: Lists
    users: Lists
    givers: Lists


def tables_of(task: Task, least_cost: float = 0.0) -> Tables:
    """Builds the tables, raising any outcome's cost to at least `least_cost`."""
    count = len(task.propositions)
    always = 2 * count
    goal = always + 1

    def literals(test: Test) -> list[int]:
        bits, values = test
        if values & ~bits:  # Unsatisfiable test: use the goal's literal, which only the goal sets.
            return [goal]
        return [*_ones(values), *(count + p for p in _ones(bits & ~values))]

    preconditions = [literals(test) for test in task.tests]
    outcomes = [(action, effect) for action, own in enumerate(task.effects) for effect in own]
    outcome_of_operator = []
    needs = []
    effects = []
    for outcome, (action, effect) in enumerate(outcomes):
        for test, deletes, adds in effect.changes:
            outcome_of_operator.append(outcome)
            needs.append(sorted({*preconditions[action], *literals(test)}) or [always])
            effects.append([*_ones(adds), *(count + index for index in _ones(deletes))])
    costs = [max(effect.cost, least_cost) for _, effect in outcomes]

    # The last operator reaches the goal's literal, by an outcome of its own that is free.
    outcome_of_operator.append(len(outcomes))
    needs.append(literals(task.goal) or [always])
    effects.append([goal])
    costs.append(0.0)

    needed = {goal, *itertools.chain(*needs)}
    gives = [[literal for literal in own if literal in needed] for own in effects]
    # An operator that gives nothing of use is never triggered.
    useful_needs = [own if given else [] for own, given in zip(needs, gives, strict=True)]
    return Tables(
        propositions=count,
        preconditions=_lists(preconditions),
        outcome_starts=_starts(task.effects),
        operator_starts=_starts([effect.changes for _, effect in outcomes]),
        action=np.array([action for action, _ in outcomes], np.int32),
        chance=np.array([effect.probability for _, effect in outcomes]),
        cost=np.array(costs),
        outcome=np.array(outcome_of_operator, np.int32),
        needs=_lists(needs),
        effects=_lists(effects),
        gives=_lists(gives),
        users=_inverse(useful_needs, goal + 1),
        givers=_inverse(gives, goal + 1),
    )


def _ones(bits: int) -> list[int]:
    """Returns the indices of the bits that are set, in ascending order."""
    indices = []
    while bits:
        indices.append(bits.bit_length() - 1)
        bits ^= 1 << indices[-1]
    return indices[::-1]


def _starts(lists: Sequence[Sequence[object]]) -> np.ndarray:
    return np.cumsum([0, *map(len, lists)], dtype=np.int32)


def _lists(lists: Sequence[Sequence[int]]) -> Lists:
    return Lists(_starts(lists), np.fromiter(itertools.chain(*lists), np.int32))


def _inverse(lists: Sequence[Sequence[int]], size: int) -> Lists:
    owners: list[list[int]] = [[] for _ in range(size)]
    for owner, items in enumerate(lists):
        for item in items:
            owners[item].append(owner)
    return _lists(owners)
