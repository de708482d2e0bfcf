"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import re

import pytest

import keras_noisy as kn
from tests.helpers import ROOT

SOURCE = {path: ast.parse(path.read_text()) for path in (ROOT / "keras_noisy").rglob("*.py")}
ALGORITHMS = [
    kn.agents.DQN,
    kn.agents.Rainbow,
    kn.agents.PosteriorDQN,
    kn.agents.NAF,
    kn.agents.SAC,
    kn.agents.TD3,
    kn.agents.PPO,
    kn.agents.ActorCritic,
    kn.agents.Imitation,
    kn.agents.SAC.__base__,
    kn.agents.PPO.__base__,
]


def nodes(kind):
    return [node for tree in SOURCE.values() for node in ast.walk(tree) if isinstance(node, kind)]


def source_of(agent_class):
    return SOURCE[ROOT / f"{agent_class.__module__.replace('.', '/')}.py"]


def own_classes(agent_class):
    return [base for base in agent_class.mro() if base.__module__.startswith("keras_noisy")]


def private_names(tree):
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_a_package_is_used_through_its_init():
    for path, tree in SOURCE.items():
        own = path.relative_to(ROOT).parts[1]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_noisy."):
                _, package, *inner = node.module.split(".")
                names = [*inner, *(alias.name for alias in node.names)]
                assert package == own or not any(x.startswith("_") for x in names), path


def test_no_agent_is_more_than_four_classes_deep():
    for name in kn.agents.__all__:
        agent_class = getattr(kn.agents, name)
        assert len(own_classes(agent_class)) <= 4, name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_uses_nothing_private_of_its_bases(algorithm):
    bases = own_classes(algorithm)[1:]
    hidden = set().union(*(private_names(source_of(base)) for base in bases))
    assert "_settings" in hidden
    assert not hidden & private_names(source_of(algorithm))


def test_no_class_has_more_than_15_private_methods():
    counts = {}
    for node in nodes(ast.ClassDef):
        methods = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
        counts[node.name] = sum(bool(re.match("_[a-z]", name)) for name in methods)
    assert counts["Agent"] > 0
    assert {name: count for name, count in counts.items() if count > 15} == {}


def test_few_statements_make_several_assignments():
    def is_packed(node):
        pairs_up = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
        return pairs_up or len(node.targets) > 1

    assert is_packed(ast.parse("a, b = 1, 2").body[0])
    packed = sum(map(is_packed, nodes(ast.Assign)))
    assert packed / len(nodes(ast.stmt)) <= 12 / 1000


def test_only_the_migration_names_a_release():
    naming = {
        path.relative_to(ROOT / "keras_noisy").as_posix()
        for path in SOURCE
        if re.search(r"(?<![\d.])0\.\d+\.\d+(?!\.?\d)", path.read_text())
    }
    assert naming == {"__init__.py", "saving/_migrate.py"}  # The first has `__version__`.


@pytest.mark.parametrize("name", ["ddpg", "iqn", "pqn"])
def test_an_example_algorithm_is_short_and_public(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 90 and not private_names(ast.parse(text))
