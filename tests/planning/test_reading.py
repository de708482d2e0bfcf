import itertools
import re

import numpy as np
import pytest

import keras_noisy as kn
from examples.pddl import generators

DOMAIN = """(define (domain lamps) ; Schalter für Lampen (
  (:requirements :adl :numeric-fluents)
  (:types lamp - device switch)
  (:constants mains - switch)
  (:predicates (on ?d - device) (wired ?a ?b - device) (broken ?d - device) (closed ?s - switch))
  (:functions (total-cost) (effort ?d - device))
  (:action press
    :parameters (?a -lamp ?b - device)
    :precondition (and (wired ?a ?b) (not (= ?a ?b)) (not (broken ?a)) (not (on ?a)))
    :effect (and (increase (total-cost) (effort ?a))
                 (probabilistic 1/4 (on ?a) 0.5 (when (closed mains) (and (on ?a) (on ?b))))))
  (:action close :effect (and (not (closed mains)) (closed mains) (increase (total-cost) 3)))
  (:action wait :effect ()))
"""
PROBLEM = """(define (problem two) (:domain lamps)
  (:objects a b c - lamp)
  (:init (wired a a) (wired a b) (wired c a) (broken c) (= (effort a) 2))
  (:goal (and (on a) (not (on c))))
  (:metric minimize (total-cost)))
"""


@pytest.fixture
def load(tmp_path):
    def load(domain=DOMAIN, problem=PROBLEM, encoding="utf-8", **options):
        for name, text in (("domain.pddl", domain), ("problem.pddl", problem)):
            (tmp_path / name).write_bytes(text.encode(encoding))
        return kn.planning.load(tmp_path / "domain.pddl", tmp_path / "problem.pddl", **options)

    return load


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (str, "utf-8"),
        (str.upper, "latin-1"),
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", "\r").replace(" ", "\t"), "utf-16"),
        (lambda text: '(in-package "PDDL")\n' + DOMAIN + PROBLEM + "; The end", "utf-8"),
    ],
)
def test_every_supported_feature_reads_alike_however_it_is_saved(load, change, encoding):
    problem = load(change(DOMAIN), change(PROBLEM), encoding)
    assert (problem.name, problem.env.action_names) == ("two", ["(close)", "(press a b)"])
    # With the mains closed, a press works 3 times in 4. Without, 1 in 4 is worth trying once.
    closed = 3 + 2 / 0.75
    costs = problem.teacher(*problem.env.reset())
    np.testing.assert_allclose(costs, [closed, 2 + 0.75 * closed], rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(not (on ?a))", "(forall (?x) (on ?x))", "domain.pddl.*line 9.*quantifiers are not"),
        ("(not (on ?a))", "(or (on ?a) (on ?b))", "disjunctions are not"),
        ("(not (on ?a))", "(= (effort ?a) 1)", "numeric fluents are not"),
        ("(not (on ?a))", "(not (and (on ?a)))", "negations are not"),
        ("(increase (total-cost) 3)", "(increase (effort mains) 3)", "numeric fluents are not"),
        (":action wait", ":durative-action wait", "durative actions are not"),
        ("(not (on ?a))", "(on ?z)", "`press` uses `.z`"),
        ("(not (on ?a))", "(lit ?a)", "`lit`. Declare it"),
        ("(not (on ?a))", "(on ?a ?b)", "`on` 2 arguments"),
        ("(total-cost) 3)))", "(total-cost) 3))))", "line 13.*too many"),
        (":effect ()))", ":effect ())", "line 1 is never closed"),
        (":parameters", ":params", "not valid PDDL.*:params at line 8"),
        ("0.5", "0.8", "at most 1"),
        ("(total-cost) 3", "(total-cost) -3", "not be negative"),
        ("c - lamp", "c - lamb", "problem.pddl.*`lamb`"),
        ("(broken c)", "(broken d)", "`d`.*:objects"),
        ("(= (effort a) 2)", "", r"Add `\(= \(effort a\)"),
        ("(:domain lamps)", "(:domain blocks)", "`blocks`, not of `lamps`"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(load, old, new, message):
    with pytest.raises(ValueError, match=message):
        load(DOMAIN.replace(old, new), PROBLEM.replace(old, new))


def test_swapped_files_are_recognised(load):
    with pytest.raises(ValueError, match="domain's file first"):
        load(PROBLEM, DOMAIN)


@pytest.mark.parametrize("precondition", ["", "(not (= ?e ?e))"])
def test_ten_billion_groundings_are_refused_without_being_listed(load, precondition):
    domain = f"""(define (domain d) (:predicates (p ?x))
      (:action a :parameters (?a ?b ?c ?d ?e) :precondition (and {precondition}) :effect (p ?a)))"""
    objects = " ".join(f"o{number}" for number in range(100))
    problem = f"(define (problem p) (:domain d) (:objects {objects}) (:goal (p o1)))"
    with pytest.raises(ValueError, match="too large.*max_actions=500"):
        load(domain, problem, max_actions=500)


def test_a_huge_file_is_refused_before_it_is_parsed(load):
    with pytest.raises(ValueError, match="over 300,000 words"):
        load(problem=PROBLEM + "nonsense " * 300_000)


def test_grounding_keeps_just_the_reachable_actions():
    assert generators.load("triangle_tireworld", 20).env.action_space.n == 2139
    rooms, balls, hands = ("room-a", "room-b"), ("ball-1", "ball-2"), ("left", "right")
    expected = [
        *itertools.product(["drop", "pick"], balls, rooms, hands),
        *itertools.product(["move"], rooms, rooms),
    ]
    names = generators.load("gripper", 2).env.action_names
    assert names == [f"({' '.join(action)})" for action in sorted(expected)]


def test_a_sound_problem_gives_no_warning(load, recwarn):
    load()
    assert not recwarn


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "(broken c)",
            "(broken c) (broken mains)",
            r"`mains` in \(broken mains\) is not of the type `device`",
        ),
        ("(on a)", "(broken a)", "'two' is unsolvable"),
        ("(wired a b)", "(wired b a) (= (effort b) 1)", None),
    ],
)
def test_likely_slips_in_a_problem_warn(load, recwarn, old, new, message):
    load(problem=PROBLEM.replace(old, new))
    assert [bool(re.search(message, str(x.message))) for x in recwarn] == [True] * bool(message)


def test_plan_refuses_an_unsolvable_problem(load):
    with pytest.warns(UserWarning, match="unsolvable"):
        problem = load(problem=PROBLEM.replace("(on a)", "(broken a)"))
    with pytest.raises(RuntimeError, match="'two' is unsolvable"):
        kn.planning.plan(kn.agents.Imitation(), problem)


def test_a_negative_cost_names_its_action(load):
    with pytest.raises(ValueError, match=r"the action \(press a b\) costs -2"):
        load(problem=PROBLEM.replace("(effort a) 2", "(effort a) -2"))
