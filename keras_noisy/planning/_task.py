"""A ground planning problem. A state is an integer, with a bit for each proposition."""

import collections
from typing import NamedTuple

import numpy as np

from keras_noisy.planning import _limits
from keras_noisy.planning._grounding import Arguments, ground, holds_at_first
from keras_noisy.planning._lifted import (
    REWARD,
    Atom,
    Binding,
    Condition,
    Domain,
    Instance,
    Outcome,
    Schema,
    binding_of,
    readable,
    substitute,
)

#: A condition as (bit mask, values). It holds where `state & test[0] == test[1]`.
Test = tuple[int, int]
_NEVER = (0, 1)
_FEW_BITS = 8
#: What a search charges for a free action, and a label for a needless one, in `Task.cost_unit`.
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
        cost_unit: The lowest cost above 0, or 1 if that is less. Tolerances are shares of it.
        highest_cost: That of the dearest outcome.
        goal_reward: What the goal is worth, in the costs' units. It is 0 if the file does not say.
    """

    def __init__(self, domain: Domain, instance: Instance, max_actions: int) -> None:
        self.domain = domain
        self._instance = instance
        grounded = ground(domain, instance, max_actions)
        self.actions = [(schema.name, *arguments) for schema, arguments in grounded]
        patterns = {schema.name: schema.slots for schema in domain.schemas}
        bound = [(schema, binding_of(arguments)) for schema, arguments in grounded]
        atoms = [
            [substitute(slot, binding) for slot in patterns[schema.name]]
            for schema, binding in bound
        ]
        distinct = {atom for row in atoms for atom in row}
        _require_room(domain, grounded, len(distinct), max_actions)
        self.propositions = sorted(distinct)
        self._index = {atom: index for index, atom in enumerate(self.propositions)}
        self.slots = [[self._index[atom] for atom in row] for row in atoms]
        self.initial = _mask([i for atom, i in self._index.items() if atom in instance.initial])
        self.goal = self._test(instance.goal, {})

        outcomes = [outcome for schema in domain.schemas for outcome in schema.outcomes]
        self._accounts = {cost.account for outcome in outcomes for cost in outcome.costs}
        if instance.metric is not None:
            self._accounts &= {instance.metric}
        self.goal_reward = instance.goal_reward if REWARD in self._accounts else 0.0
        self.tests = [self._test(schema.precondition, binding) for schema, binding in bound]
        self.effects = [
            [self._effect(schema, outcome, binding) for outcome in schema.outcomes]
            for schema, binding in bound
        ]
        costs = {effect.cost for own in self.effects for effect in own}
        self.has_free_actions = 0 in costs
        self.cost_unit = min({1.0, *costs} - {0})
        self.highest_cost = max(costs)

    def is_goal(self, state: int) -> bool:
        bits, values = self.goal
        return state & bits == values

    def require_reachable_goal(self) -> None:
        """Refuses a goal that needs a change which no action makes. Passing proves no plan."""
        may_hold = self.initial
        may_lack = ~self.initial
        for own in self.effects:
            for effect in own:
                for _, deletes, adds in effect.changes:
                    may_hold |= adds
                    may_lack |= deletes
        everything = (1 << len(self.propositions)) - 1
        possible = {True: self.to_flags(may_hold), False: self.to_flags(may_lack & everything)}
        goal = self._instance.goal
        forbidden = set(goal.negative)
        for wanted, atoms in ((True, goal.positive), (False, goal.negative)):
            for atom in atoms:
                if atom in self._index:
                    is_possible = possible[wanted][self._index[atom]]
                else:
                    is_possible = holds_at_first(atom, self._instance) == wanted
                if not is_possible or (wanted and atom in forbidden):
                    literal = readable(atom) if wanted else f"(not {readable(atom)})"
                    raise ValueError(
                        f"it is unsolvable: no actions lead to a goal with {literal}. Check "
                        "`:init` and `:goal`."
                    )

    def legal(self, state: int) -> list[int]:
        return [i for i, (bits, values) in enumerate(self.tests) if state & bits == values]

    def outcomes(self, state: int, action: int) -> list[tuple[float, float, int]]:
        """Returns the probability, the cost and the next state of each outcome."""
        results = []
        for probability, cost, changes in self.effects[action]:
            deleted = 0
            added = 0
            for (bits, values), deletes, adds in changes:
                if state & bits == values:
                    deleted |= deletes
                    added |= adds
            results.append((probability, cost, state & ~deleted | added))
        return results

    def sample(self, state: int, action: int, rng: np.random.Generator) -> tuple[float, int]:
        """Returns the cost and the next state of a random outcome."""
        *others, last = self.outcomes(state, action)
        left = rng.random()
        for probability, cost, following in others:
            left -= probability
            if left < 0:
                return cost, following
        return last[1:]

    def to_flags(self, state: int) -> np.ndarray:
        count = len(self.propositions)
        packed = np.frombuffer(state.to_bytes(count // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=count, bitorder="little").view(np.int8)

    def from_flags(self, flags: np.ndarray) -> int:
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    def _test(self, condition: Condition, binding: Binding) -> Test:
        masks = []
        for wanted, patterns in ((True, condition.positive), (False, condition.negative)):
            indices = []
            for pattern in patterns:
                atom = substitute(pattern, binding)
                if atom in self._index:
                    indices.append(self._index[atom])
                elif holds_at_first(atom, self._instance) != wanted:  # No action changes it.
                    return _NEVER
            masks.append(_mask(indices))
        needed, forbidden = masks
        if needed & forbidden:
            return _NEVER
        return needed | forbidden, needed

    def _effect(self, schema: Schema, outcome: Outcome, binding: Binding) -> Effect:
        # For each condition, the propositions to delete and those to add.
        changes: dict[Condition, tuple[list[int], list[int]]] = {}
        for atom, value, condition in outcome.changes:
            if condition not in changes:
                changes[condition] = ([], [])
            changes[condition][value].append(self._index[substitute(atom, binding)])
        merged: dict[Test, tuple[int, int]] = {}
        for condition, (deleted, added) in changes.items():
            test = self._test(condition, binding)
            deletes, adds = merged.get(test, (0, 0))
            merged[test] = (deletes | _mask(deleted), adds | _mask(added))
        counted = [cost.amount for cost in outcome.costs if cost.account in self._accounts]
        cost = sum(self._amount(amount, binding) for amount in counted)
        if cost < 0:
            action = readable((schema.name, *binding.values()))
            raise ValueError(f"the action {action} costs {cost:g}. Costs must not be negative.")
        listed = [(test, deletes, adds) for test, (deletes, adds) in merged.items()]
        return Effect(outcome.probability, cost if self._accounts else 1.0, listed)

    def _amount(self, part: float | Atom, binding: Binding) -> float:
        if not isinstance(part, tuple):
            return part
        call = substitute(part, binding)
        if call not in self._instance.values:
            raise ValueError(f"a cost has no value. Add `(= {readable(call)} ...)` to `:init`.")
        return self._instance.values[call]


def _require_room(
    domain: Domain, grounded: list[tuple[Schema, Arguments]], propositions: int, max_actions: int
) -> None:
    """A test and a change each take two masks, with a bit for each proposition."""
    _limits.PROPOSITIONS.grown_for(max_actions).check(propositions)
    counts = collections.Counter(schema.name for schema, _ in grounded)
    masks = 2 * len(grounded)
    for schema in domain.schemas:
        for outcome in schema.outcomes:
            conditions = {change.condition for change in outcome.changes}
            tests = len(conditions - {Condition()})
            masks += 2 * (len(conditions) + tests) * counts[schema.name]
    _limits.MASK_BYTES.grown_for(max_actions).check(masks * propositions // 8)


def _mask(indices: list[int]) -> int:
    """Returns the integer that has those bits set."""
    if len(indices) <= _FEW_BITS:
        mask = 0
        for index in indices:
            mask |= 1 << index
        return mask
    # Each operation on an integer copies all of it.
    packed = bytearray(max(indices) // 8 + 1)
    for index in indices:
        packed[index // 8] |= 1 << index % 8
    return int.from_bytes(packed, "little")
