"""A ground planning problem. A state is an integer, with a bit for each proposition."""

import itertools
from typing import NamedTuple

import numpy as np

from keras_noisy.planning._grounding import Arguments, ground, holds_at_first
from keras_noisy.planning._lifted import (
    Atom,
    Condition,
    Domain,
    Instance,
    Outcome,
    Schema,
    readable,
    substitute,
)

#: A condition as (bit mask, values). It holds where `state & test[0] == test[1]`.
Test = tuple[int, int]
_NEVER = (0, 1)
#: Twice the tolerance within which actions count as equally good. A cheaper action counts as free.
LEAST_COST = 0.02


class Effect(NamedTuple):
    probability: float
    cost: float
    #: Conditional effects, as (test, bits to delete, bits to add).
    changes: list[tuple[Test, int, int]]


class Task:
    """Gives the legal actions and the successors of states.

    Attributes:
        actions: Each ground action's schema name and objects, sorted.
        propositions: The atoms that those mention, sorted.
        slots: For each action, the indices of the propositions in its schema's slots.
        goal: The goal's test.
        tests, effects: Each action's precondition, and its outcomes.
    """

    def __init__(self, domain: Domain, instance: Instance, max_actions: int) -> None:
        self.domain, self._instance = domain, instance
        grounded = ground(domain, instance, max_actions)
        self.actions = [(schema.name, *arguments) for schema, arguments in grounded]
        patterns = {schema.name: schema.slots for schema in domain.schemas}
        atoms = [[substitute(slot, args) for slot in patterns[s.name]] for s, args in grounded]
        self.propositions = sorted({atom for row in atoms for atom in row})
        self._index = {atom: index for index, atom in enumerate(self.propositions)}
        self.slots = [[self._index[atom] for atom in row] for row in atoms]
        self.initial = sum(1 << i for atom, i in self._index.items() if atom in instance.initial)
        self.goal = self._test(instance.goal, ())
        self._has_costs = any(o.costs for schema in domain.schemas for o in schema.outcomes)
        self.tests = [self._test(schema.precondition, args) for schema, args in grounded]
        self.effects = [[self._effect(s, o, args) for o in s.outcomes] for s, args in grounded]
        self.has_free_actions = any(x.cost < LEAST_COST for own in self.effects for x in own)

    def is_goal(self, state: int) -> bool:
        return state & self.goal[0] == self.goal[1]

    def is_unsolvable(self) -> bool:
        """Whether the goal needs a fact that no action gives. False is no proof of a plan."""
        reachable = self.initial
        for effect in itertools.chain.from_iterable(self.effects):
            for _, _, adds in effect.changes:
                reachable |= adds
        return self.goal == _NEVER or bool(self.goal[1] & ~reachable)

    def legal(self, state: int) -> list[int]:
        return [i for i, (bits, values) in enumerate(self.tests) if state & bits == values]

    def outcomes(self, state: int, action: int) -> list[tuple[float, float, int]]:
        """Returns the probability, the cost and the next state of each outcome."""
        results = []
        for probability, cost, changes in self.effects[action]:
            deleted = added = 0
            for (bits, values), deletes, adds in changes:
                if state & bits == values:
                    deleted, added = deleted | deletes, added | adds
            results.append((probability, cost, state & ~deleted | added))
        return results

    def sample(self, state: int, action: int, rng: np.random.Generator) -> tuple[float, int]:
        """Returns the cost and the next state of a random outcome."""
        *others, last = self.outcomes(state, action)
        left = rng.random()
        for probability, cost, following in others:
            if (left := left - probability) < 0:
                return cost, following
        return last[1:]

    def to_flags(self, state: int) -> np.ndarray:
        count = len(self.propositions)
        packed = np.frombuffer(state.to_bytes(count // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=count, bitorder="little").view(np.int8)

    def from_flags(self, flags: np.ndarray) -> int:
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    def _test(self, condition: Condition, arguments: Arguments) -> Test:
        bits = {True: 0, False: 0}
        for wanted, patterns in zip(bits, condition, strict=True):
            for atom in (substitute(pattern, arguments) for pattern in patterns):
                if atom in self._index:
                    bits[wanted] |= 1 << self._index[atom]
                elif holds_at_first(atom, self._instance) != wanted:  # No action changes it.
                    return _NEVER
        return _NEVER if bits[True] & bits[False] else (bits[True] | bits[False], bits[True])

    def _effect(self, schema: Schema, outcome: Outcome, arguments: Arguments) -> Effect:
        changes: dict[Test, list[int]] = {}
        for atom, value, condition in outcome.changes:
            bit = 1 << self._index[substitute(atom, arguments)]
            changes.setdefault(self._test(condition, arguments), [0, 0])[value] |= bit
        cost = sum(self._amount(part, arguments) for part in outcome.costs)
        if cost < 0:
            action = readable((schema.name, *arguments))
            raise ValueError(f"the action {action} costs {cost:g}. Costs must not be negative.")
        listed = [(test, deletes, adds) for test, (deletes, adds) in changes.items()]
        return Effect(outcome.probability, cost if self._has_costs else 1.0, listed)

    def _amount(self, part: float | Atom, arguments: Arguments) -> float:
        if not isinstance(part, tuple):
            return part
        call = substitute(part, arguments)
        if call not in self._instance.values:
            raise ValueError(f"a cost has no value. Add `(= {readable(call)} ...)` to `:init`.")
        return self._instance.values[call]
