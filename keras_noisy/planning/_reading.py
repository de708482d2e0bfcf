"""Checks plado's syntax trees, and turns them into a `Domain` and an `Instance`."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from fractions import Fraction

from keras_noisy._common.paths import PathLike
from keras_noisy.planning import _limits
from keras_noisy.planning._lifted import (
    REWARD,
    TOTAL_COST,
    TOTAL_TIME,
    Atom,
    Change,
    Condition,
    Cost,
    Domain,
    Instance,
    Outcome,
    Schema,
    readable,
)
from keras_noisy.planning._syntax import EITHER, Node, parse_domain, parse_problem, unsupported

_COSTS = {("IncreaseEffect", TOTAL_COST), ("DecreaseEffect", REWARD)}
_METRICS = {("minimize", TOTAL_COST), ("maximize", REWARD), ("minimize", TOTAL_TIME)}


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Adds the file's name to any `ValueError` raised in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use '{os.fspath(path)}': {error}") from None


def read_domain(path: PathLike, max_actions: int = _limits.DEFAULT_MAX_ACTIONS) -> Domain:
    with blaming(path):
        tree = parse_domain(path, max_actions)
        _limits.PREDICATES.check(len(tree.predicates))
        for declared in (*tree.predicates, *tree.actions):
            _limits.PARAMETERS.check(len(declared.parameters), f"`{declared.name}`")
        parents: dict[str, set[str]] = {"object": set()}
        for declared in tree.types:
            parents.setdefault(declared.name, {"object"}).add(declared.parent_type_name)
            parents.setdefault(declared.parent_type_name, {"object"})
        predicates = {"=": ["object", "object"]}
        predicates |= {p.name: [x.type_name for x in p.parameters] for p in tree.predicates}
        schemas: dict[str, Schema] = {}
        effect_atoms = 0
        for action in tree.actions:
            if action.name in schemas:
                raise ValueError(f"two actions are called `{action.name}`. Rename one.")
            names = {p.name: f"?{index}" for index, p in enumerate(action.parameters)}
            if len(names) < len(action.parameters):
                raise ValueError(f"`{action.name}` has two parameters of one name. Rename one.")
            scope = _Scope(f"the action `{action.name}`", predicates, names, effect_atoms)
            schemas[action.name] = Schema(
                name=action.name,
                types=tuple(kind for _, kind in _typed(action.parameters, parents)),
                precondition=scope.action_condition(action.precondition),
                outcomes=tuple(scope.outcomes(action.effect, Condition())),
            )
            effect_atoms = scope.effect_atoms
        _limits.TYPES.check(len(parents))
        # An action that mentions no atom does nothing, and a network would have no input for it.
        kept = [schemas[name] for name in sorted(schemas) if schemas[name].slots]
        return Domain(tree.name, parents, _typed(tree.constants, parents), predicates, kept)


def read_instance(path: PathLike, domain: Domain, max_actions: int, name: str | None) -> Instance:
    with blaming(path):
        tree = parse_problem(path, max_actions, name)
        if tree.domain_name != domain.name:
            raise ValueError(
                f"it is a problem of the domain `{tree.domain_name}`, not of `{domain.name}`. "
                "Pass that domain's file, or correct its `(:domain ...)`."
            )
        objects = domain.constants + _typed(tree.objects, domain.parents)
        members = _members(objects, domain.parents, max_actions)
        scope = _Scope("the problem", domain.predicates, variables={})
        initial = set()
        values = {}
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
        _require_types([*sorted(initial), *goal.positive, *goal.negative], domain, members)
        return Instance(
            name=tree.name,
            members=members,
            initial=initial,
            values=values,
            goal=goal,
            metric=_metric(tree.metric),
            goal_reward=_goal_reward(tree.goal_reward),
        )


def _members(
    objects: list[tuple[str, str]], parents: dict[str, set[str]], max_actions: int
) -> dict[str, set[str]]:
    """Returns the objects of each type, with those of its subtypes."""
    declared: dict[str, list[str]] = {}
    for item, kind in objects:
        declared.setdefault(kind, []).append(item)
    members: dict[str, set[str]] = {kind: set() for kind in parents}
    limit = _limits.MEMBERSHIPS.grown_for(max_actions)
    count = 0
    for kind, items in declared.items():
        supertypes = {kind}
        waiting = [kind]
        while waiting:
            new = parents[waiting.pop()] - supertypes
            supertypes |= new
            waiting += new
        count += len(items) * len(supertypes)
        limit.check(count, is_partial=True)
        for supertype in supertypes:
            members[supertype].update(items)
    return members


def _require_types(atoms: list[Atom], domain: Domain, members: dict[str, set[str]]) -> None:
    """An atom with an object of the wrong type would be ignored, or match the wrong actions."""
    uses = set()
    for atom in atoms:
        for term, union in zip(atom[1:], domain.predicates[atom[0]], strict=True):
            if (term, union) in uses:
                continue
            uses.add((term, union))
            kinds = union.split(EITHER)
            if not any(term in members.get(kind, members["object"]) for kind in kinds):
                raise ValueError(
                    f"`{term}` in {readable(atom)} is not of the type `{' or '.join(kinds)}`. "
                    "Check the order of the arguments and `:objects`, or widen the type in the "
                    "domain's `:predicates`."
                )


def _metric(node: Node) -> str | None:
    if node is None:
        return None
    direction = "minimize" if node.direction == node.MINIMIZE else "maximize"
    measure = node.expression
    is_plain = _kind(measure) == "FunctionCall" and not measure.arguments
    if not (is_plain and (direction, measure.name) in _METRICS):
        raise ValueError(
            "its `:metric` is not supported. Use `minimize (total-cost)`, `maximize (reward)` or "
            "`minimize (total-time)`, or leave it out to minimise the actions' costs."
        )
    return measure.name


def _goal_reward(node: Node) -> float:
    if node is None:
        return 0.0
    if _kind(node) != "NumericConstant" or _number(node) < 0:
        raise ValueError("its `:goal-reward` must be a number, and not a negative one.")
    return float(_number(node))


class _Scope:
    """Reads the formulas of one action, or of a problem.

    Attributes:
        effect_atoms: How many atoms the outcomes that were made so far hold, in the whole domain.
    """

    def __init__(
        self,
        where: str,
        predicates: dict[str, list[str]],
        variables: dict[str, str],
        effect_atoms: int = 0,
    ) -> None:
        self._where = where
        self._predicates = predicates
        self._variables = variables
        self.effect_atoms = effect_atoms

    def terms(self, node: Node) -> Atom:
        names = [argument.name for argument in node.arguments]
        for name in names:
            if name[0] == "?" and name not in self._variables:
                raise ValueError(f"{self._where} uses `{name}`, which is not among its parameters.")
        return (node.name, *(self._variables.get(name, name) for name in names))

    def atom(self, node: Node) -> Atom:
        if node.name not in self._predicates:
            raise ValueError(f"{self._where} uses `{node.name}`. Declare it in `:predicates`.")
        arity = len(self._predicates[node.name])
        if arity != len(node.arguments):
            raise ValueError(
                f"{self._where} gives `{node.name}` {len(node.arguments)} arguments, and "
                f"`:predicates` gives it {arity}."
            )
        return self.terms(node)

    def condition(self, node: Node) -> Condition:
        match _kind(node):
            case "Truth" | "NoneType":
                return Condition()
            case "Atom":
                return Condition(positive=(self.atom(node),))
            case "Negation" if _kind(node.sub_formula) == "Atom":
                return Condition(negative=(self.atom(node.sub_formula),))
            case "Conjunction":
                parts = [self.condition(part) for part in node.sub_formulas]
                return Condition(
                    positive=tuple(atom for part in parts for atom in part.positive),
                    negative=tuple(atom for part in parts for atom in part.negative),
                )
            case "Negation":
                raise unsupported(f"{self._where} negates more than an atom, and such negations")
        raise unsupported(f"{self._where} compares numbers, and numeric fluents")

    def action_condition(self, node: Node) -> Condition:
        condition = self.condition(node)
        _limits.CONDITIONS.check(len(condition.positive) + len(condition.negative), self._where)
        return condition

    def outcomes(self, node: Node, when: Condition) -> list[Outcome]:
        match _kind(node):
            case "AtomEffect":
                return self._only(Change(self.atom(node), True, when))
            case "NegativeEffect":
                return self._only(Change(self.atom(node.atom), False, when))
            case "ConditionalEffect":
                return self.outcomes(node.effect, when.both(self.action_condition(node.condition)))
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
            return [Outcome(costs=(Cost(node.variable.name, self.terms(node.expression)),))]
        return [Outcome(costs=(Cost(node.variable.name, float(_number(node.expression))),))]

    def _only(self, change: Change) -> list[Outcome]:
        self._count_atoms(1 + sum(map(len, change.condition)))
        return [Outcome(changes=(change,))]

    def _all_of(self, effects: list[Node], when: Condition) -> list[Outcome]:
        options = []
        count = 1
        for effect in effects:
            options.append(self.outcomes(effect, when))
            count *= len(options[-1])
            _limits.OUTCOMES.check(count, self._where, is_partial=True)
        joint = []
        for parts in itertools.product(*options):
            changes = tuple(change for part in parts for change in part.changes)
            costs = tuple(cost for part in parts for cost in part.costs)
            if count > 1:  # Each outcome repeats what the outcomes have in common.
                conditions = sum(sum(map(len, change.condition)) for change in changes)
                self._count_atoms(max(len(parts), len(changes) + len(costs) + conditions))
            joint.append(Outcome(math.prod(part.probability for part in parts), changes, costs))
        return joint

    def _count_atoms(self, count: int) -> None:
        self.effect_atoms += count
        _limits.EFFECT_ATOMS.check(self.effect_atoms, is_partial=True)

    def _one_of(self, branches: list[Node], when: Condition) -> list[Outcome]:
        _limits.OUTCOMES.check(len(branches), self._where)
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
        outcomes.append(Outcome(float(1 - total)))  # With the chance that is left, nothing happens.
        outcomes = [outcome for outcome in outcomes if outcome.probability > 0]
        _limits.OUTCOMES.check(len(outcomes), self._where)
        return outcomes


def _typed(definitions: list[Node], parents: dict[str, set[str]]) -> list[tuple[str, str]]:
    for item in definitions:
        for kind in item.type_name.split(EITHER):
            if kind not in parents:
                raise ValueError(f"`{item.name}` has the type `{kind}`. Add it to `:types`.")
            if kind != item.type_name:  # A union is a supertype of each of its members.
                parents[kind].add(item.type_name)
                parents.setdefault(item.type_name, set())
    return [(item.name, item.type_name) for item in definitions]


def _number(node: Node) -> Fraction:
    try:
        if "/" in node.value_str:
            return Fraction(node.value_str)
        return Fraction(str(float(node.value_str)))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"`{node.value_str}` is not a number. Write it as 0.25 or 1/4.") from None


def _kind(node: Node) -> str:
    """Returns a plado node's class name, so that this module need not import plado."""
    return type(node).__name__
