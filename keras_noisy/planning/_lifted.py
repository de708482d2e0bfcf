"""A planning domain and problem as plain values, before objects fill the parameters."""

import zlib
from typing import NamedTuple

#: A predicate or function, then its arguments. The action's parameter `i` is written `?i`.
Atom = tuple[str, ...]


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


class Outcome(NamedTuple):
    """One way in which an action can turn out. Its cost sums numbers and functions' values."""

    probability: float = 1.0
    changes: tuple[Change, ...] = ()
    costs: tuple[float | Atom, ...] = ()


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
        for condition in (self.precondition, *(change.condition for change in self.changes)):
            atoms.update(condition.positive, condition.negative)
        return sorted(atom for atom in atoms if atom[0] != "=")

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
    """`members` maps a type to its objects, and `values` a function's call to its number."""

    name: str
    members: dict[str, set[str]]
    initial: set[Atom]
    values: dict[Atom, float]
    goal: Condition


def substitute(atom: Atom, arguments: tuple[str, ...]) -> Atom:
    return tuple(arguments[int(term[1:])] if term[0] == "?" else term for term in atom)


def readable(atom: Atom) -> str:
    return f"({' '.join(atom)})"
