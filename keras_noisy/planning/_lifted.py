"""A planning domain and problem as plain values, before objects fill the parameters."""

import zlib
from typing import NamedTuple

#: A predicate or function, then its arguments. The action's parameter `i` is written `?i`.
Atom = tuple[str, ...]
#: The object of each parameter.
Binding = dict[str, str]

#: What a plan may be judged by: the sum of its costs, of its lost rewards, or its length.
TOTAL_COST = "total-cost"
REWARD = "reward"
TOTAL_TIME = "total-time"


class Condition(NamedTuple):
    """A conjunction of literals. Equality is the predicate `=`."""

    positive: tuple[Atom, ...] = ()
    negative: tuple[Atom, ...] = ()

    def both(self, other: "Condition") -> "Condition":
        return Condition(self.positive + other.positive, self.negative + other.negative)


class Change(NamedTuple):
    """Sets `atom` to `value`, if `condition` held before the action."""

    atom: Atom
    value: bool
    condition: Condition = Condition()


class Cost(NamedTuple):
    """A number or a function's value, which is added to `TOTAL_COST` or taken from `REWARD`."""

    account: str
    amount: float | Atom


class Outcome(NamedTuple):
    """One way in which an action can turn out."""

    probability: float = 1.0
    changes: tuple[Change, ...] = ()
    costs: tuple[Cost, ...] = ()


class Schema(NamedTuple):
    """An action, with the type of each parameter."""

    name: str
    types: tuple[str, ...]
    precondition: Condition
    outcomes: tuple[Outcome, ...]

    @property
    def changes(self) -> list[Change]:
        return [change for outcome in self.outcomes for change in outcome.changes]

    @property
    def slots(self) -> list[Atom]:
        """The schema's distinct atoms, sorted so that a reordered file fits the same weights."""
        atoms = {change.atom for change in self.changes}
        for condition in {self.precondition, *(change.condition for change in self.changes)}:
            atoms.update(condition.positive, condition.negative)
        return sorted(atom for atom in atoms if atom[0] != "=")

    @property
    def size(self) -> int:
        """The atoms that one ground action holds. Each conditional effect has the precondition."""
        needed = sum(map(len, self.precondition))
        size = 0
        for outcome in self.outcomes:
            conditions = {change.condition for change in outcome.changes}
            size += 1 + len(outcome.costs) + needed * len(conditions)
            size += sum(1 + sum(map(len, change.condition)) for change in outcome.changes)
        return max(size, needed)

    @property
    def digest(self) -> int:
        """A checksum of what each slot is needed for and set to. Chances and costs are left out."""
        changes = {(change.atom, change.value) for change in self.changes}
        needs = [{atom for atom in atoms if atom[0] != "="} for atoms in self.precondition]
        return zlib.crc32(repr([sorted(part) for part in (self.slots, changes, *needs)]).encode())


class Domain(NamedTuple):
    """Has each type's supertypes, each constant's type, and each predicate's argument types."""

    name: str
    parents: dict[str, set[str]]
    constants: list[tuple[str, str]]
    predicates: dict[str, list[str]]
    schemas: list[Schema]


class Instance(NamedTuple):
    """A problem of a domain.

    Attributes:
        members: The objects of each type.
        values: The number of each function's call.
        metric: What plans are judged by, if the file says.
        goal_reward: What reaching the goal adds to `REWARD`.
    """

    name: str
    members: dict[str, set[str]]
    initial: set[Atom]
    values: dict[Atom, float]
    goal: Condition
    metric: str | None
    goal_reward: float


def binding_of(arguments: tuple[str, ...]) -> Binding:
    return {f"?{index}": name for index, name in enumerate(arguments)}


def substitute(atom: Atom, binding: Binding) -> Atom:
    """Replaces the parameters that are bound, and leaves every other term as it is."""
    return tuple(map(binding.get, atom, atom))


def readable(atom: Atom) -> str:
    return f"({' '.join(atom)})"
