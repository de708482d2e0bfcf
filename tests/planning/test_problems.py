import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from examples.pddl.generators import load
from keras_noisy.envs._spaces import Spaces
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._labels import Labeller

TYRES = "triangle_tireworld"


@pytest.mark.parametrize(
    ("domain", "size", "states", "cost"),
    [(TYRES, 1, 42, 5.5), (TYRES, 2, 946, 11.5), (TYRES, 3, 19_562, 17.5), ("gripper", 4, 256, 11)],
)
def test_the_teacher_finds_the_known_optimum(domain, size, states, cost):
    problem = load(domain, size)
    assert problem.teacher(*problem.env.reset()).min() == pytest.approx(cost)
    # Gripper's goal ends an episode, which hides one state: all delivered, and the robot back.
    assert len(problem.teacher._values) == states - (domain == "gripper")


def test_the_short_way_ends_at_a_dead_end_half_the_time():
    problem = load(TYRES, 1)
    env, names = problem.env, problem.env.action_names
    risky, last = (names.index(f"(drive l-1-{n} l-1-{n + 1})") for n in (1, 2))
    costs = problem.teacher(*env.reset(seed=0))
    assert costs[risky] == 251.5 and sorted(costs)[2:] == [500] * (len(names) - 2)
    outcomes = []
    for _ in range(400):
        env.reset()
        result = env.step(risky)
        result = result if result[2] else env.step(last)
        outcomes.append((*result[1:4], result[4]["is_success"]))
    assert set(outcomes) == {(-501, True, False, False), (-1, True, False, True)}
    assert np.mean(outcomes, 0)[-1] == pytest.approx(0.5, abs=0.08)


@pytest.mark.filterwarnings("ignore:.*(minimum values are equal|not having a spec)")
def test_it_is_a_valid_gymnasium_environment():
    env = load("gripper", 1, max_episode_steps=2).env
    check_env(env, skip_render_check=True)
    observation, _ = env.reset()
    names = np.array(env.proposition_names)
    assert names[observation["goal"] == 1].tolist() == ["(ball-in ball-1 room-b)"]
    assert "(robot-in room-a)" in names[observation["truth"] == 1]
    assert isinstance(env.observation_space, gym.spaces.Dict)
    assert [env.step(0)[1:4] for _ in range(2)] == [(-1, False, False), (-1, False, True)]


def test_one_visit_labels_the_way_to_the_goal_and_stores_no_wiring():
    problem = load("gripper", 2)
    spaces = Spaces(problem.env.observation_space, problem.env.action_space, "action_mask")
    examples, (observation, info) = Examples(spaces), problem.env.reset()
    labeller = Labeller("two", problem, examples, np.random.default_rng(0))
    labeller.visit(spaces.stack([observation]), observation, info)
    examples.add(labeller.rows)
    columns = examples.get_state()["columns"]
    assert columns["costs"].min(1).tolist() == [5, 4, 3, 2, 1]
    assert all(column.ndim <= 2 for column in columns.values())
