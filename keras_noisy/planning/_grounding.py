"""Finds the ground actions that are reachable when delete effects are ignored."""

from collections import defaultdict
from collections.abc import Iterator

from keras_noisy.planning._lifted import Atom, Domain, Instance, Schema, substitute

Arguments = tuple[str, ...]
Binding = dict[str, str]

# Most partial matches yield no action. With this limit, an oversized problem fails in seconds.
_TRIES_PER_ACTION = 50


def ground(domain: Domain, instance: Instance, max_actions: int) -> list[tuple[Schema, Arguments]]:
    """Returns each action's schema and objects, sorted by their names.

    Raises:
        ValueError: As soon as there are more than `max_actions`.
    """
    found = sorted(_Grounder(domain, instance, max_actions).run())
    if not found:
        raise ValueError("no action can ever apply. Check `:init` and the objects' types.")
    return [(domain.schemas[index], arguments) for index, arguments in found]


class _Grounder:
    """Takes reachable atoms in turn, and joins each with those before it."""

    def __init__(self, domain: Domain, instance: Instance, max_actions: int) -> None:
        self._schemas, self._instance, self._max_actions = domain.schemas, instance, max_actions
        self._fluent = {change.atom[0] for schema in domain.schemas for change in schema.changes}
        self._tries_left = _TRIES_PER_ACTION * max(max_actions, 1000)
        self._reached, self._queue = set(instance.initial), list(instance.initial)
        self._found: set[tuple[int, Arguments]] = set()
        # Processed atoms by (predicate, position, term). Position 0 lists all of a predicate's.
        self._taken: dict[tuple[str, int, str], list[Atom]] = defaultdict(list)

    def run(self) -> set[tuple[int, Arguments]]:
        needs = [[a for a in s.precondition.positive if a[0] != "="] for s in self._schemas]
        for index, patterns in enumerate(needs):
            if not patterns:
                self._add_actions(index, {}, [])
        while self._queue:
            atom = self._queue.pop()
            for place, term in enumerate(atom):
                self._taken[atom[0], place, term].append(atom)
            for index, patterns in enumerate(needs):
                for pattern in patterns:
                    if pattern[0] == atom[0]:
                        binding = self._match(self._schemas[index], pattern, atom, {})
                        if binding is not None:
                            self._add_actions(index, binding, [p for p in patterns if p != pattern])
        return self._found

    def _add_actions(self, index: int, binding: Binding, patterns: list[Atom]) -> None:
        schema = self._schemas[index]
        for arguments in self._join(schema, binding, patterns):
            if (index, arguments) in self._found or not self._statics_allow(schema, arguments):
                continue
            self._found.add((index, arguments))
            if len(self._found) > self._max_actions:
                raise self._too_large()
            added = {substitute(c.atom, arguments) for c in schema.changes if c.value}
            self._queue += added - self._reached
            self._reached |= added

    def _join(self, schema: Schema, binding: Binding, patterns: list[Atom]) -> Iterator[Arguments]:
        if patterns:
            pattern = min(patterns, key=lambda pattern: len(self._candidates(pattern, binding)))
            rest = [other for other in patterns if other != pattern]
            for atom in self._candidates(pattern, binding):
                if (extended := self._match(schema, pattern, atom, binding)) is not None:
                    yield from self._join(schema, extended, rest)
            return
        for index, kind in enumerate(schema.types):
            if f"?{index}" not in binding:
                for name in self._instance.members[kind]:
                    self._count_try()
                    yield from self._join(schema, binding | {f"?{index}": name}, [])
                return
        yield tuple(binding[f"?{index}"] for index in range(len(schema.types)))

    def _candidates(self, pattern: Atom, binding: Binding) -> list[Atom]:
        terms = (binding.get(term, term) for term in pattern)
        known = [(pattern[0], place, term) for place, term in enumerate(terms) if term[0] != "?"]
        return min((self._taken.get(key, []) for key in known), key=len)

    def _match(self, schema: Schema, pattern: Atom, atom: Atom, binding: Binding) -> Binding | None:
        self._count_try()
        binding = dict(binding)
        for term, name in zip(pattern, atom, strict=True):
            if term[0] == "?":
                if name not in self._instance.members[schema.types[int(term[1:])]]:
                    return None
                term = binding.setdefault(term, name)
            if term != name:
                return None
        return binding

    def _statics_allow(self, schema: Schema, arguments: Arguments) -> bool:
        for wanted, patterns in zip((True, False), schema.precondition, strict=True):
            for pattern in patterns:
                if pattern[0] not in self._fluent:
                    atom = substitute(pattern, arguments)
                    if holds_at_first(atom, self._instance) != wanted:
                        return False
        return True

    def _count_try(self) -> None:
        self._tries_left -= 1
        if self._tries_left < 0:
            raise self._too_large()

    def _too_large(self) -> ValueError:
        return ValueError(
            f"it is too large to ground within max_actions={self._max_actions:,}. Use fewer "
            "objects, or raise `max_actions` if you have the time and memory."
        )


def holds_at_first(atom: Atom, instance: Instance) -> bool:
    return atom[1] == atom[2] if atom[0] == "=" else atom in instance.initial
