"""The heuristics, and the teacher's search."""

import re
import time

import numpy as np
import pytest

import keras_noisy as kn
from examples.pddl import generators
from keras_noisy.planning import _exact, _heuristics, _lrtdp
from keras_noisy.planning._tables import tables_of

ERRANDS = """(define (domain errands) (:predicates (key) (open) (fed) (calm))
  (:action fetch :effect (and (key) (increase (total-cost) 2)))
  (:action unlock :precondition (key) :effect (and (open) (increase (total-cost) 3)))
  (:action cook :precondition (key) :effect (and (fed) (increase (total-cost) 4)))
  (:action order :effect (and (fed) (not (calm)) (increase (total-cost) 9))))
(define (problem day) (:domain errands) (:init (calm)) (:goal (and (open) (fed))))"""
CORRIDOR = """(define (domain corridor) (:predicates (at ?x) (next ?x ?y) (end ?x) (out))
  (:action walk :parameters (?x ?y) :precondition (and (at ?x) (next ?x ?y))
    :effect (and (at ?y) (not (at ?x))))
  (:action leave :parameters (?x) :precondition (and (at ?x) (end ?x))
    :effect (and (out) (decrease reward 1))))
(define (problem five) (:domain corridor) (:objects a b c d e)
  (:init (at a) (not (out)) (end e) (next a b) (next b a) (next b c) (next c b) (next c d)
    (next d c) (next d e) (next e d))
  (:goal (out)) (:metric maximize reward))"""


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "both.pddl").write_text(text)
        return kn.planning.load(tmp_path / "both.pddl", **options)

    return load


def estimates(task, state):
    tables, flags = tables_of(task), task.to_flags(state)
    scratch = _heuristics.scratch_for(tables)
    relaxed = [_heuristics.explore(tables, flags, tables.cost, x, scratch) for x in (False, True)]
    return *relaxed, _heuristics.lm_cut(tables, flags, scratch)[0]


def test_heuristics_and_landmarks_by_hand(load):
    env = load(ERRANDS, heuristics=True).env
    assert estimates(env.task, env.task.initial) == (6, 5 + 6, 9)
    assert env.action_names == ["(cook)", "(fetch)", "(order)", "(unlock)"]
    observation, _ = env.reset()
    assert observation["landmark_alone"].tolist() == [0, 1, 0, 1]
    assert observation["landmark_shared"].tolist()[::2] == [1, 1]
    *_, (observation, *_) = [env.step(action) for action in (1, 1, 2)]
    assert observation["landmark_alone"].tolist() == [0, 0, 0, 1]
    assert not observation["landmark_shared"].any()
    assert observation["execution_count"].tolist() == [0, 2, 1, 0]
    assert not env.reset()[0]["execution_count"].any()
    stuck = load(ERRANDS.replace("(open) (fed))))", "(open) (calm))))"))
    stuck.env.step(2)
    assert estimates(stuck.env.task, stuck.env._state) == (np.inf,) * 3


@pytest.mark.parametrize(("domain", "size"), [("gripper", 3), ("triangle_tireworld", 2)])
def test_lm_cut_lies_between_h_max_and_the_optimum(domain, size):
    task = generators.load(domain, size).env.task
    values, _ = _exact.solve(task, task.initial, 500.0, np.inf)
    found = np.array([(*estimates(task, state), values[state]) for state in list(values)[::7]])
    h_max, _, lm_cut, optimum = np.minimum(found, 500).T
    assert (h_max <= lm_cut).all() and (lm_cut <= optimum + 1e-6).all()
    assert (h_max < lm_cut).any() or domain != "gripper"


@pytest.mark.parametrize(("domain", "size"), [("gripper", 2), ("triangle_tireworld", 2)])
def test_the_search_is_near_the_exact_teacher_in_every_state(domain, size):
    task = generators.load(domain, size).env.task
    values, _ = _exact.solve(task, task.initial, 500.0, np.inf)
    search = _lrtdp.Search(tables_of(task), 500.0)
    found = np.array([search.value(task.to_flags(x), time.monotonic() + 9) for x in values])
    excess = found - list(values.values())
    # It finds a real policy, which an overestimating heuristic may keep from being the best.
    assert excess.min() > -0.01 and np.median(excess) < 0.01 and excess.max() <= 2.01


def test_a_full_graph_starts_afresh(monkeypatch):
    monkeypatch.setattr(_lrtdp, "_MOST_NODES", 120)
    task = generators.load("triangle_tireworld", 2).env.task
    values, _ = _exact.solve(task, task.initial, 500.0, np.inf)
    search = _lrtdp.Search(tables_of(task), 500.0)
    first, near = search._graph, [state for state, value in values.items() if value <= 3]
    found = [search.value(task.to_flags(state), time.monotonic() + 9) for state in near]
    assert search._graph is not first
    assert found == pytest.approx([values[state] for state in near], abs=0.01)


@pytest.mark.parametrize("most_states", [1, 100])
def test_free_actions_lead_to_the_goal(load, most_states, monkeypatch):
    monkeypatch.setattr(_exact, "_MOST_STATES", most_states)
    problem, taken = load(CORRIDOR), []
    observation, _ = problem.env.reset()
    for _ in range(5):
        costs = problem.teacher(observation)
        [action] = np.flatnonzero(costs == costs.min())
        observation, *_, info = problem.env.step(action)
        taken.append(costs.min())
    assert info["is_success"] and taken == pytest.approx([1] * 5, abs=0.1 * (most_states == 1))


@pytest.mark.parametrize("most_states", [1, 100])
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_best_actions_do_not_depend_on_the_unit_of_cost(load, unit, most_states, monkeypatch):
    monkeypatch.setattr(_exact, "_MOST_STATES", most_states)
    problem = load(re.sub(r"cost\) (\d)", lambda x: f"cost) {int(x[1]) * unit}", ERRANDS))
    observation, *_ = problem.env.step(1)
    costs = problem.teacher(observation)
    np.testing.assert_allclose(costs / unit, [7, 9, 12, 7])
    assert costs[0] == costs[3] and costs.max() < problem.dead_end_cost


def test_a_question_out_of_time_is_skipped_and_the_next_is_answered(recwarn):
    problem = generators.load("triangle_tireworld", 12, teacher_seconds=0.05)
    (observation, _), names = problem.env.reset(), problem.env.proposition_names
    assert [problem.teacher(observation) for _ in range(3)] == [None] * 3
    [warning] = [x for x in recwarn if "teacher" in str(x.message)]
    assert "'triangle-tireworld-12' after teacher_seconds=0.05" in str(warning.message)
    for place, truth in (("l-1-1", 0), ("l-2-24", 1)):
        observation["truth"][names.index(f"(car-at {place})")] = truth
    assert problem.teacher(observation).min() == 1


def test_a_file_of_several_problems_needs_a_name(load):
    text = ERRANDS + "(define (problem Night) (:domain errands) (:goal (key)))"
    assert [load(text, name=name).name for name in ("day", "NIGHT")] == ["day", "NIGHT"]
    problem = load(text, name="night")
    assert problem.teacher(*problem.env.reset()).min() == 2
    for name in (None, "noon"):
        with pytest.raises(ValueError, match="holds 2 problems: day, night. Pass `name=`"):
            load(text, name=name)


def test_either_takes_each_of_its_types_and_a_random_start_is_named(load):
    text = """(define (domain zoo) (:types cat dog fish) (:predicates (fed ?x - (either cat dog)))
      (:action feed :parameters (?x -(either dog
         cat)) :effect (fed ?x)))
      (define (problem one) (:domain zoo) (:objects a - cat b - dog c - fish) (:init)
        (:goal (fed a)) (:metric minimize total-time))"""
    assert load(text).env.action_names == ["(feed a)", "(feed b)"]
    with pytest.raises(ValueError, match="random initial states are not supported"):
        load(text.replace("(:init)", "(:init (probabilistic 0.5 (fed b)))"))


def test_a_policy_with_heuristics_writes_its_plan(load, tmp_path):
    problem = load(CORRIDOR, heuristics=True)
    network = kn.planning.ASNet(
        tmp_path / "both.pddl", heuristics=True, proposition_layers=1, seed=0
    )
    agent = kn.agents.Imitation(network, rollouts_per_epoch=2, batches_per_epoch=150, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(problem, epochs=1, verbose=0)
    steps = ["walk a b", "walk b c", "walk c d", "walk d e", "leave e"]
    assert kn.planning.plan(agent, problem) == "".join(f"({step})\n" for step in steps)
    with pytest.raises(RuntimeError, match="reached `max_episode_steps` after 2 actions"):
        kn.planning.plan(agent, load(CORRIDOR, heuristics=True, max_episode_steps=2))
    with pytest.raises(ValueError, match="Load the problem with `heuristics=True`"):
        kn.planning.plan(agent, load(CORRIDOR))
