"""Finds the ground actions that are reachable when delete effects are ignored."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from keras_noisy.planning import _limits
from keras_noisy.planning._lifted import (
    Atom,
    Binding,
    Domain,
    Instance,
    Schema,
    binding_of,
    substitute,
)

Arguments = tuple[str, ...]


def ground(domain: Domain, instance: Instance, max_actions: int) -> list[tuple[Schema, Arguments]]:
    """Returns each action's schema and objects, sorted by their names.

    Raises:
        ValueError: As soon as there are more than `max_actions`, or another limit is passed.
    """
    found = sorted(_Grounder(domain, instance, max_actions).run())
    if not found:
        raise ValueError("no action can ever apply. Check `:init` and the objects' types.")
    return [(domain.schemas[index], arguments) for index, arguments in found]


class _Rule:
    """What grounding needs of one schema.

    Attributes:
        members: The objects that each parameter may take.
        needs: The atoms that must be reachable.
        tests: The other conditions that no action changes, each with the truth that it must have.
        adds: The atoms that the action may make true.
        found: The objects of each ground action so far.
    """

    def __init__(self, schema: Schema, instance: Instance, fluent: set[str]) -> None:
        positive, negative = schema.precondition
        self.members = {f"?{i}": instance.members[kind] for i, kind in enumerate(schema.types)}
        self.needs = list(dict.fromkeys(atom for atom in positive if atom[0] != "="))
        self.tests = [(atom, True) for atom in positive if atom[0] == "="]
        self.tests += [(atom, False) for atom in negative if atom[0] not in fluent]
        self.adds = {change.atom for change in schema.changes if change.value}
        self.size = schema.size
        self.found: set[Arguments] = set()


class _Grounder:
    """Takes reachable atoms in turn, and joins each with those before it."""

    def __init__(self, domain: Domain, instance: Instance, max_actions: int) -> None:
        fluent = {change.atom[0] for schema in domain.schemas for change in schema.changes}
        self._rules = [_Rule(schema, instance, fluent) for schema in domain.schemas]
        self._instance = instance
        self._action_limit = _limits.Limit(
            max_actions, "ground actions", "Use fewer objects, or raise `max_actions`."
        )
        self._atom_limit = _limits.GROUND_ATOMS.grown_for(max_actions)
        self._match_limit = _limits.MATCHES.grown_for(max_actions)
        self._actions = 0
        self._atoms = 0
        self._matches = 0
        self._reached = set(instance.initial)
        self._queue = list(instance.initial)
        self._taken: set[Atom] = set()
        # The same atoms by (predicate, position, term). Position 0 lists all of a predicate's.
        self._index: dict[tuple[str, int, str], list[Atom]] = defaultdict(list)

    def run(self) -> list[tuple[int, Arguments]]:
        # The rules that need an atom are listed under that atom if it has no parameter, and else
        # under its predicate.
        users: dict[Atom | str, list[tuple[_Rule, Atom]]] = defaultdict(list)
        for rule in self._rules:
            if not rule.needs:
                self._add_actions(rule, {})
            for pattern in rule.needs:
                has_parameter = any(term in rule.members for term in pattern)
                users[pattern[0] if has_parameter else pattern].append((rule, pattern))
        while self._queue:
            atom = self._queue.pop()
            self._taken.add(atom)
            for place, term in enumerate(atom):
                self._index[atom[0], place, term].append(atom)
            for rule, pattern in (*users.get(atom, ()), *users.get(atom[0], ())):
                binding = self._match(rule, pattern, atom, {})
                if binding is not None:
                    self._join(rule, binding, rule.needs)
        return [(i, arguments) for i, rule in enumerate(self._rules) for arguments in rule.found]

    def _join(self, rule: _Rule, binding: Binding, patterns: list[Atom]) -> None:
        """Adds the actions that extend `binding`. Each level binds at least one more parameter."""
        unbound = []
        for pattern in patterns:
            self._count_matches(1)
            atom = substitute(pattern, binding)
            if not rule.members.keys().isdisjoint(atom):
                unbound.append(atom)
            elif atom not in self._taken:
                return
        if not unbound:
            self._add_actions(rule, binding)
            return
        candidates = [self._candidates(pattern) for pattern in unbound]
        fewest = min(candidates, key=len)
        pattern = unbound.pop(candidates.index(fewest))
        for atom in fewest:
            extended = self._match(rule, pattern, atom, binding)
            if extended is not None:
                self._join(rule, extended, unbound)

    def _add_actions(self, rule: _Rule, binding: Binding) -> None:
        for arguments in _completions(rule, binding):
            self._count_matches(1 + len(rule.tests))
            if arguments in rule.found:
                continue
            whole = binding_of(arguments)
            if not self._passes_tests(rule, whole):
                continue
            rule.found.add(arguments)
            self._actions += 1
            self._atoms += rule.size
            self._action_limit.check(self._actions, is_partial=True)
            self._atom_limit.check(self._atoms, is_partial=True)
            added = {substitute(pattern, whole) for pattern in rule.adds} - self._reached
            self._queue += added
            self._reached |= added

    def _passes_tests(self, rule: _Rule, binding: Binding) -> bool:
        for pattern, wanted in rule.tests:
            if holds_at_first(substitute(pattern, binding), self._instance) != wanted:
                return False
        return True

    def _candidates(self, pattern: Atom) -> list[Atom]:
        self._count_matches(1)
        known = [(pattern[0], place, term) for place, term in enumerate(pattern) if term[0] != "?"]
        return min([self._index.get(key, []) for key in known], key=len)

    def _match(self, rule: _Rule, pattern: Atom, atom: Atom, binding: Binding) -> Binding | None:
        self._count_matches(1)
        binding = dict(binding)
        for term, name in zip(pattern, atom, strict=True):
            if term[0] == "?":
                if name not in rule.members[term]:
                    return None
                term = binding.setdefault(term, name)
            if term != name:
                return None
        return binding

    def _count_matches(self, count: int) -> None:
        self._matches += count
        if self._matches > self._match_limit.most:
            self._match_limit.check(self._matches, is_partial=True)


def _completions(rule: _Rule, binding: Binding) -> Iterator[Arguments]:
    """Yields the arguments with each choice of objects for the parameters that are not bound."""
    choices = [[binding[name]] if name in binding else own for name, own in rule.members.items()]
    if not all(choices):
        return iter(())
    return itertools.product(*choices)


def holds_at_first(atom: Atom, instance: Instance) -> bool:
    if atom[0] == "=":
        return atom[1] == atom[2]
    return atom in instance.initial
