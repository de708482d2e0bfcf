"""Checks plado's syntax trees, and turns them into a `Domain` and an `Instance`."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from keras_noisy.planning._lifted import (
    Atom,
    Change,
    Condition,
    Domain,
    Instance,
    Outcome,
    Schema,
    readable,
)
from keras_noisy.planning._syntax import EITHER, PathLike, parse, unsupported

# Independent random effects multiply the outcomes: this allows ten coin tosses in one action.
_MOST_OUTCOMES = 1024
_COSTS = {("IncreaseEffect", "total-cost"), ("DecreaseEffect", "reward")}


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Adds the file's name to any `ValueError` raised in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use '{os.fspath(path)}': {error}") from None


def read_domain(path: PathLike) -> Domain:
    with blaming(path):
        tree = parse(path, "domain")
        parents: dict[str, set[str]] = {"object": set()}
        for declared in tree.types:
            parents.setdefault(declared.name, {"object"}).add(declared.parent_type_name)
            parents.setdefault(declared.parent_type_name, {"object"})
        predicates = {"=": ["object", "object"]}
        predicates |= {p.name: [x.type_name for x in p.parameters] for p in tree.predicates}
        schemas: dict[str, Schema] = {}
        for action in tree.actions:
            if action.name in schemas:
                raise ValueError(f"two actions are called `{action.name}`. Rename one.")
            names = {p.name: f"?{index}" for index, p in enumerate(action.parameters)}
            if len(names) < len(action.parameters):
                raise ValueError(f"`{action.name}` has two parameters of one name. Rename one.")
            scope = _Scope(f"the action `{action.name}`", predicates, names)
            schemas[action.name] = Schema(
                action.name,
                tuple(kind for _, kind in _typed(action.parameters, parents)),
                scope.condition(action.precondition),
                tuple(scope.outcomes(action.effect, Condition())),
            )
        # An action that mentions no atom does nothing, and a network would have no input for it.
        kept = [schemas[name] for name in sorted(schemas) if schemas[name].slots]
        return Domain(tree.name, parents, _typed(tree.constants, parents), predicates, kept)


def read_instance(path: PathLike, domain: Domain, most_words: int, name: Any) -> Instance:
    with blaming(path):
        tree = parse(path, "problem", most_words, name)
        if tree.domain_name != domain.name:
            raise ValueError(
                f"it is a problem of the domain `{tree.domain_name}`, not of `{domain.name}`. "
                "Pass that domain's file, or correct its `(:domain ...)`."
            )
        members: dict[str, set[str]] = {kind: set() for kind in domain.parents}
        for item, kind in domain.constants + _typed(tree.objects, domain.parents):
            kinds = [kind]
            while kinds:
                if item not in members[kind := kinds.pop()]:
                    members[kind].add(item)
                    kinds += domain.parents[kind]
        scope, initial, values = _Scope("the problem", domain.predicates, {}), set(), {}
        for fact in tree.initial:
            if _kind(fact) == "Atom":
                initial.add(scope.atom(fact))
            else:
                values[scope.terms(fact.variable)] = float(_number(fact.expression))
        goal = scope.condition(tree.goal)
        slots = (slot for schema in domain.schemas for slot in schema.slots)
        for atom in (*sorted(initial), *goal.positive, *goal.negative, *slots):
            for term in atom[1:]:
                if term[0] != "?" and term not in members["object"]:
                    raise ValueError(
                        f"`{term}` in {readable(atom)} is not declared. Add it to `:objects`."
                    )
        _warn_of_types([*sorted(initial), *goal.positive, *goal.negative], domain, members, path)
        return Instance(tree.name, members, initial, values, goal)


def _warn_of_types(
    atoms: list[Atom], domain: Domain, members: dict[str, set[str]], path: PathLike
) -> None:
    """Warns of the first atom with an object of the wrong type. The task may still work."""
    for atom in atoms:
        for term, union in zip(atom[1:], domain.predicates[atom[0]], strict=True):
            kinds = union.split(EITHER)
            if not any(term in members.get(kind, members["object"]) for kind in kinds):
                warnings.warn(
                    f"In '{os.fspath(path)}', `{term}` in {readable(atom)} is not of the type "
                    f"`{' or '.join(kinds)}`. Check the order of the arguments, and `:objects`.",
                    stacklevel=5,
                )
                return


class _Scope:
    """Reads the formulas of one action, or of a problem."""

    def __init__(
        self, where: str, predicates: dict[str, list[str]], variables: dict[str, str]
    ) -> None:
        self._where, self._predicates, self._variables = where, predicates, variables

    def terms(self, node: Any) -> Atom:
        names = [argument.name for argument in node.arguments]
        for name in names:
            if name[0] == "?" and name not in self._variables:
                raise ValueError(f"{self._where} uses `{name}`, which is not among its parameters.")
        return (node.name, *(self._variables.get(name, name) for name in names))

    def atom(self, node: Any) -> Atom:
        if node.name not in self._predicates:
            raise ValueError(f"{self._where} uses `{node.name}`. Declare it in `:predicates`.")
        if (arity := len(self._predicates[node.name])) != len(node.arguments):
            raise ValueError(
                f"{self._where} gives `{node.name}` {len(node.arguments)} arguments, and "
                f"`:predicates` gives it {arity}."
            )
        return self.terms(node)

    def condition(self, node: Any) -> Condition:
        match _kind(node):
            case "Truth" | "NoneType":
                return Condition()
            case "Atom":
                return Condition(positive=(self.atom(node),))
            case "Negation" if _kind(node.sub_formula) == "Atom":
                return Condition(negative=(self.atom(node.sub_formula),))
            case "Conjunction":
                whole = Condition()
                for part in node.sub_formulas:
                    whole = whole.both(self.condition(part))
                return whole
            case "Negation":
                raise unsupported(f"{self._where} negates more than an atom, and such negations")
        raise unsupported(f"{self._where} compares numbers, and numeric fluents")

    def outcomes(self, node: Any, when: Condition) -> list[Outcome]:
        match _kind(node):
            case "AtomEffect":
                return [Outcome(changes=(Change(self.atom(node), True, when),))]
            case "NegativeEffect":
                return [Outcome(changes=(Change(self.atom(node.atom), False, when),))]
            case "ConditionalEffect":
                return self.outcomes(node.effect, when.both(self.condition(node.condition)))
            case "ConjunctiveEffect":
                return self._all_of(node.effects, when)
            case "ProbabilisticEffect":
                return self._one_of(node.outcomes, when)
        if (_kind(node), node.variable.name) not in _COSTS:
            raise unsupported(f"{self._where} changes `{node.variable.name}`, and numeric fluents")
        amount = _kind(node.expression)
        if when != Condition() or amount not in ("NumericConstant", "FunctionCall"):
            raise unsupported(f"{self._where} has a conditional or computed cost, and such costs")
        if amount == "FunctionCall":
            return [Outcome(costs=(self.terms(node.expression),))]
        return [Outcome(costs=(float(_number(node.expression)),))]

    def _all_of(self, effects: Any, when: Condition) -> list[Outcome]:
        joint = [Outcome()]
        for effect in effects:
            options = self.outcomes(effect, when)
            if len(joint) * len(options) > _MOST_OUTCOMES:
                raise ValueError(f"{self._where} has over {_MOST_OUTCOMES:,} outcomes. Split it.")
            joint = [
                Outcome(a.probability * b.probability, a.changes + b.changes, a.costs + b.costs)
                for a in joint
                for b in options
            ]
        return joint

    def _one_of(self, branches: Any, when: Condition) -> list[Outcome]:
        chances = [_number(branch.probability) for branch in branches]
        total = sum(chances)
        # The slack is for thirds and the like, written as rounded decimals.
        if min(chances, default=0) < 0 or total > 1.0001:
            raise ValueError(
                f"{self._where} has the probabilities {[float(chance) for chance in chances]}. "
                "None may be negative, and their sum must be at most 1."
            )
        outcomes = [
            outcome._replace(probability=outcome.probability * chance / max(total, 1))
            for branch, chance in zip(branches, chances, strict=True)
            for outcome in self.outcomes(branch.effect, when)
        ]
        return [o for o in (*outcomes, Outcome(float(1 - total))) if o.probability > 0]


def _typed(definitions: Any, parents: dict[str, set[str]]) -> list[tuple[str, str]]:
    for item in definitions:
        for kind in item.type_name.split(EITHER):
            if kind not in parents:
                raise ValueError(f"`{item.name}` has the type `{kind}`. Add it to `:types`.")
            if kind != item.type_name:  # A union is a supertype of each of its members.
                parents[kind].add(item.type_name)
                parents.setdefault(item.type_name, set())
    return [(item.name, item.type_name) for item in definitions]


def _number(node: Any) -> Fraction:
    try:
        return Fraction(node.value_str if "/" in node.value_str else str(float(node.value_str)))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"`{node.value_str}` is not a number. Write it as 0.25 or 1/4.") from None


def _kind(node: Any) -> str:
    """Returns a plado node's class name, so that this module need not import plado."""
    return type(node).__name__
