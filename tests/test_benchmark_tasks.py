"""The tasks on which defaults are chosen. No agent runs here."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

# The mean returns of random actions and of the rule. They keep a task from changing unnoticed.
REFERENCES = {
    "Queue": (-1.15446, -0.66674),
    "Thermostat": (-35.9479, -11.4779),
    "Battery": (-2588.9, 5104.18),
    "Scheduling": (-86243, -37986.7),
    "Stock": (161012, 279668),
    "StockBox": (154788, 280683),
}


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("learning_runs")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium advises against natural units.
@pytest.mark.parametrize("variant", ["", "@shifted"])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_task_keeps_to_its_spaces(runs, name, variant):
    env = runs.make_env(name + variant)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    for step in range(1, env.unwrapped.LENGTH + 1):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        assert observation in env.observation_space
        assert (terminated or truncated) == (step == env.unwrapped.LENGTH)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_task_and_its_rule_are_fixed(runs, name):
    env = runs.make_env(name)
    assert runs.reference_returns(env, 5, 0) == pytest.approx(REFERENCES[name], rel=1e-4)
    assert env.rule(env.reset(seed=0)[0]) in env.action_space


@pytest.mark.parametrize(("variant", "factor"), [("large", 1000), ("small", 0.001), ("shifted", 1)])
def test_a_variant_changes_only_the_units(runs, variant, factor):
    name = f"CartPole-v1@{variant}"
    plain = runs.make_env("CartPole-v1")
    other = runs.make_env(name)
    for env in (plain, other):
        env.reset(seed=0)
    observation, *_ = plain.step(0)
    changed, reward, *_ = other.step(0)
    scale, offset = (100, 500) if variant == "shifted" else (1, 0)
    np.testing.assert_array_equal(changed, observation * scale + offset)
    high = plain.observation_space.high * scale + offset
    np.testing.assert_array_equal(other.observation_space.high, high)
    assert reward == factor
    assert runs.figures(name, reward) == {"return": pytest.approx(1)}


def test_random_scores_zero_and_the_rule_one(runs):
    raw = runs.figures("Scheduling", 0)["raw"]
    assert runs.figures("Scheduling", raw["random"])["return"] == 0
    assert runs.figures("Scheduling@large", 1000 * raw["rule"])["return"] == pytest.approx(1)


def test_each_default_agent_that_fits_gets_its_budget(runs):
    budgets = {name: runs.default_steps(name, "Battery") for name in runs.fitting_agents("Battery")}
    assert budgets == dict.fromkeys(("naf", "sac", "td3"), 60_000) | {
        "ppo": 200_000,
        "actor-critic": 400_000,
    }
    assert set(runs.fitting_agents("Queue@small")) == set(runs.DEFAULT_AGENTS) - {
        "naf",
        "sac",
        "td3",
    }
    with pytest.raises(ValueError, match="Queue@tiny"):
        runs.make_env("Queue@tiny")
