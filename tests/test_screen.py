"""The screen's tasks know their best policy, and the screen fails when a run does."""

import importlib
import itertools

import numpy as np
import pytest
import scipy.linalg

from benchmarks.screen_tasks import TASKS, Aim, Arms, Chain, Echo, Regulator
from tests.helpers import ROOT


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("screen")


def played(task, policy, episodes):
    """Returns the mean discounted return, from the environment's own steps."""
    total = 0.0
    task.reset(seed=0)
    for _ in range(episodes):
        observation, _ = task.reset()
        for time in itertools.count():
            observation, reward, terminated, truncated, _ = task.step(policy(observation))
            total += task.gamma**time * reward
            if terminated or truncated:
                break
    return total / episodes


def random_policy(task):
    task.action_space.seed(0)
    return lambda observations: np.array([task.action_space.sample() for _ in observations])


@pytest.mark.parametrize("name", TASKS)
def test_the_best_policy_scores_one_within_the_spaces(name, rng):
    task = TASKS[name](rng)

    def best(observation):
        action = task.best_actions(observation)
        assert task.observation_space.contains(observation)
        assert task.action_space.contains(action)
        return action

    played(task, best, episodes=2)
    assert task.score(task.best_actions) == pytest.approx(1)


@pytest.mark.parametrize("kind", [Aim, Echo])
def test_random_actions_score_zero(kind, rng):
    task = kind(rng)
    policy = random_policy(task)
    assert np.mean([task.score(policy) for _ in range(5)]) == pytest.approx(0, abs=0.15)


def test_the_best_arms_pay_one_and_a_fixed_arm_averages_zero(rng):
    task = Arms(rng)
    assert played(task, task.best_actions, episodes=1000) == pytest.approx(1, abs=0.06)
    arms = range(task.action_space.n)
    scores = [task.score(lambda x, arm=arm: np.full_like(x, arm)) for arm in arms]
    assert np.mean(scores) == pytest.approx(0)


def test_no_policy_of_a_chain_is_better_and_its_value_is_what_it_pays(rng):
    task = Chain(rng)
    states = np.arange(task.observation_space.n)
    policies = itertools.product(range(3), repeat=len(states))
    highest = max(task.values(np.eye(3)[list(actions)]).mean() for actions in policies)
    assert task.values(np.eye(3)[task.best_actions(states)]).mean() == pytest.approx(highest)
    assert played(task, task.best_actions, episodes=1000) == pytest.approx(highest, abs=0.015)


def test_aim_costs_nothing_at_its_target_and_one_wrong_entry_fails(rng):
    task = Aim(rng)
    assert played(task, task.best_actions, episodes=20) == 0
    space = task.action_space
    is_narrowest = np.arange(space.shape[0]) == np.argmin(space.high - space.low)
    assert task.score(lambda x: np.where(is_narrowest, space.low, task.best_actions(x))) < 0.8


def test_echo_pays_at_every_step_for_its_best_action(rng):
    task = Echo(rng)
    assert played(task, task.best_actions, episodes=3) == pytest.approx(1 / (1 - task.gamma))


def test_the_regulators_gain_is_scipys_and_no_bound_cuts_it(rng):
    task = Regulator(rng)
    a = np.sqrt(task.gamma) * task.a
    b = np.sqrt(task.gamma) * task.b
    identity = np.eye(len(a))
    cost = scipy.linalg.solve_discrete_are(a, b, identity, task.r * identity)
    least_cost = np.einsum("si,ij,sj->s", task.starts, cost, task.starts).mean()
    assert -task.mean_return(task.best_actions) == pytest.approx(least_cost, rel=1e-4)
    assert task.score(np.zeros_like) == 0


def test_a_filter_leaves_the_other_runs_as_they_are(screen):
    every = screen.draw_runs(0, list(screen.AGENTS), list(TASKS), draws=2)
    some = screen.draw_runs(0, ["ppo"], ["echo"], draws=1)
    assert set(some) < set(every)
    assert not set(some) & set(screen.draw_runs(1, ["ppo"], ["echo"], draws=1))


@pytest.mark.parametrize(("score", "status"), [(0.9, 0), (0.89, 1), (np.nan, 1)])
def test_one_run_below_the_mark_fails_the_screen(screen, monkeypatch, capsys, score, status):
    def train_all(runs, processes):
        return [screen.Result(score if run is runs[-1] else 1.0, 0.0) for run in runs]

    monkeypatch.setattr(screen, "train_all", train_all)
    assert screen.main([]) == status
    assert ("- imitation on regulator, draw 1" in capsys.readouterr().out) == bool(status)
