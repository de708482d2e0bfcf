import itertools

import numpy as np
import pytest

import keras_noisy as kn
from examples.pddl import generators
from keras_noisy.imitation import owner_of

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


def test_grounding_keeps_just_the_reachable_actions():
    assert generators.load("triangle_tireworld", 20).env.action_space.n == 2139
    rooms, balls, hands = ("room-a", "room-b"), ("ball-1", "ball-2"), ("left", "right")
    expected = [
        *itertools.product(["drop", "pick"], balls, rooms, hands),
        *itertools.product(["move"], rooms, rooms),
    ]
    names = generators.load("gripper", 2).env.action_names
    assert names == [f"({' '.join(action)})" for action in sorted(expected)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "(broken c)",
            "(broken mains)",
            r"`mains` in \(broken mains\) is not of the type `device`",
        ),
        ("(on a)", "(broken a)", r"unsolvable.*with \(broken a\)"),
        ("(on a)", "(not (wired a b))", r"unsolvable.*with \(not \(wired a b\)\)"),
        ("(not (on c))", "(not (on a))", r"unsolvable.*with \(on a\)"),
        ("minimize", "maximize", "`:metric` is not supported"),
        ("(total-cost)", "(effort a)", "`:metric` is not supported"),
        ("(:metric", "(:goal-reward -1) (:metric", "`:goal-reward` must be"),
    ],
)
def test_slips_in_a_problem_are_refused(load, old, new, message):
    with pytest.raises(ValueError, match=f"problem.pddl.*{message}"):
        load(problem=PROBLEM.replace(old, new))


ROUTES = """(define (domain routes) (:predicates (there) (halfway))
  (:action fly :effect (and (there) (increase (total-cost) 9) (decrease (reward) 1)))
  (:action start :effect (and (halfway) (increase (total-cost) 2) (decrease (reward) 4)))
  (:action end :precondition (halfway) :effect (and (there) (increase (total-cost) 3))))"""


@pytest.mark.parametrize(
    ("more", "fly", "start", "dead_end_cost"),
    [
        ("(:metric minimize (total-cost)) (:goal-reward 50)", 9, 5, 301 * 9),
        ("(:metric maximize reward)", 1, 4, 301 * 4),
        ("(:metric maximize (reward)) (:goal-reward 50)", 1, 4, 50),
        ("(:metric minimize (total-time))", 1, 2, 500),
    ],
)
def test_the_metric_and_the_goal_reward_decide_the_costs(load, more, fly, start, dead_end_cost):
    problem = load(ROUTES, f"(define (problem p) (:domain routes) (:goal (there)) {more})")
    assert problem.teacher(*problem.env.reset()).tolist() == [dead_end_cost, fly, start]


def test_problems_that_only_share_the_name_in_their_files_share_no_data(load):
    dearer = PROBLEM.replace("(effort a) 2", "(effort a) 3")
    owners = [owner_of("two", load(problem=text)) for text in (PROBLEM, f"{PROBLEM} ; a", dearer)]
    assert owners[0] == owners[1] != owners[2]
    assert owner_of("x", load(name="x")) == owner_of("x", load(problem=dearer, name="x"))


def test_a_negative_cost_names_its_action(load):
    with pytest.raises(ValueError, match=r"the action \(press a b\) costs -2"):
        load(problem=PROBLEM.replace("(effort a) 2", "(effort a) -2"))
