"""Files that are too large are refused, with the file's name and the figure."""

import pytest

import keras_noisy as kn
from keras_noisy.planning import _limits


def numbered(template, count):
    return " ".join(template.replace("#", str(number)) for number in range(count))


def action(effect="(done)", precondition="", parameters=""):
    return (
        f"(:action go :parameters ({parameters}) :precondition (and {precondition}) "
        f":effect (and (done) {effect}))"
    )


def files(actions, objects=0, constants=0, declarations="", init="", predicates=""):
    domain = f"""(define (domain d) {declarations} (:constants {numbered("c#", constants)})
      (:predicates (done) (p ?x) (q ?x ?y) (r ?x ?y ?z) {predicates}) {actions})"""
    problem = f"""(define (problem p) (:domain d) (:objects {numbered("o#", objects)})
      (:init {init}) (:goal (done)))"""
    return domain, problem


COINS = "(probabilistic 0.5 (p c#))"
#: What makes the two files, and what the error says from the name of the file on.
CASES = {
    "ground actions": (
        lambda: files(action("(p ?a)", parameters="?a ?b ?c ?d ?e"), objects=100),
        "problem.* at least 20,001 ground actions, and the limit is 20,000",
    ),
    "written actions": (
        lambda: files(numbered("(:action a# :effect (done))", 30_000)),
        "domain.* 30,000 actions",
    ),
    "preconditions": (
        lambda: files(action(precondition=numbered("(p c#)", 1500)), constants=1500),
        "domain.*`go` is too large: it has 1,500 conditions",
    ),
    "nested effects": (
        lambda: files(action("(and " * 400 + "(done)" + ")" * 400)),
        "domain.* 404 levels of parentheses",
    ),
    "parameters": (
        lambda: files(action(parameters=numbered("?x#", 2000))),
        "domain.* 2,000 parameters",
    ),
    "predicates": (
        lambda: files(action(), predicates=numbered("(f#)", 6000)),
        "domain.* 6,004 predicates",
    ),
    "types": (
        lambda: files(action(), declarations=f"(:types {numbered('t#', 2000)})"),
        "domain.* 2,001 types",
    ),
    "independent outcomes": (
        lambda: files(action(numbered(COINS, 40)), constants=40),
        "domain.* at least 2,048 outcomes",
    ),
    "long outcomes": (
        lambda: files(action(numbered(COINS, 10) + numbered("(p c#)", 2000)), constants=2000),
        "domain.* atoms in the outcomes of its effects, and the limit is 1,000,000",
    ),
    "ground atoms": (
        lambda: files(action(numbered(COINS, 10), parameters="?a ?b"), objects=90, constants=10),
        "problem.* atoms in its ground actions, and the limit is 1,000,000",
    ),
    "propositions": (
        lambda: files(action(numbered("(q ?a c#)", 300), parameters="?a"), 50, constants=300),
        "problem.* 105,001 propositions",
    ),
    "connections": (
        lambda: files(action(numbered("(q ?a c#)", 200), parameters="?a"), constants=200),
        "problem.*`q` is too large: it has 8,000,000 connections",
    ),
    "long name": (
        lambda: files(action(), init=f"(p {'x' * 1000})"),
        "problem.* 1,000 characters",
    ),
    "words": (
        lambda: files(action(), init="(done)" * 400_000),
        "problem.* 400,009 words",
    ),
    "bytes": (
        lambda: files(action(), init=" " * 11_000_000),
        r"problem.* 11,000,\d+ bytes",
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(texts, **options):
        paths = tmp_path / "domain.pddl", tmp_path / "problem.pddl"
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return kn.planning.load(*paths, **options)

    return load


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_names_the_file_and_the_figure(load, name):
    make, message = CASES[name]
    with pytest.raises(ValueError, match=f"Cannot use '.*{message}"):
        load(make())


def test_a_search_that_finds_no_action_ends_and_max_actions_lengthens_it(load, monkeypatch):
    monkeypatch.setattr(_limits, "MATCHES", _limits.MATCHES._replace(most=1000))
    texts = files(action(precondition="(not (= ?e ?e))", parameters="?a ?b ?c ?d ?e"), objects=100)
    with pytest.raises(ValueError, match="matches.* the limit is 3,000"):
        load(texts, max_actions=60_000)


def test_an_action_at_the_limits_loads(load):
    facts = numbered("(p c#)", 1000)
    nested = "(and " * 95 + "(done)" + ")" * 95
    problem = load(files(action(nested, precondition=facts), constants=1000, init=facts))
    assert problem.teacher(*problem.env.reset()).tolist() == [1]


def test_an_asnet_refuses_a_domain_with_too_many_modules(tmp_path):
    (path := tmp_path / "domain.pddl").write_text(
        files(numbered("(:action a# :effect (done))", 2000))[0]
    )
    with pytest.raises(ValueError, match="domain.pddl.* 2,001 actions and predicates"):
        kn.planning.ASNet(path)
