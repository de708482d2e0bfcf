"""The rules of docs/architecture.md that import-linter cannot state."""

import ast

import pytest

import keras_noisy as kn
from tests.helpers import ROOT

SOURCE = {path: ast.parse(path.read_text()) for path in (ROOT / "keras_noisy").rglob("*.py")}
BASES = (
    kn.agents.Agent,
    kn.agents.OffPolicyAgent,
    kn.agents.OnPolicyAgent,
    kn.agents.SupervisedAgent,
)
ALGORITHMS = "dqn rainbow posterior_dqn naf with_critics sac td3 policy_gradient ppo actor_critic"
ALGORITHMS += " imitation"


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
        ours = [x for x in getattr(kn.agents, name).mro() if x.__module__.startswith("keras_noisy")]
        assert len(ours) <= 4, name


@pytest.mark.parametrize("name", ALGORITHMS.split())
def test_an_algorithm_uses_nothing_private_of_its_base(name):
    files = [ROOT / f"{base.__module__.replace('.', '/')}.py" for base in BASES]
    hidden = set().union(*(private_names(SOURCE[path]) for path in files))
    assert "_settings" in hidden
    assert not hidden & private_names(SOURCE[ROOT / f"keras_noisy/agents/_{name}.py"])


@pytest.mark.parametrize("name", ["ddpg", "pqn"])
def test_an_example_algorithm_is_short_and_public(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 90 and not private_names(ast.parse(text))
