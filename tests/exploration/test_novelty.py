"""`Novelty` and its parts. Most tests run it on random play, with no network."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.envs import Spaces
from keras_noisy.exploration import Context, Novelty, Traits, show_steps
from keras_noisy.exploration._cells import Readings, Tiles
from keras_noisy.exploration._map import END, Moves, find_ways
from keras_noisy.exploration._turns import Turns
from keras_noisy.replay._single_steps import noted_rows
from tests.helpers import assert_same, quick

RNG = np.random.default_rng


class Player:
    """Plays at random with a `Novelty` on top, and shows it the steps a hundred at a time."""

    def __init__(self, env, novelty=None, mask_key=None):
        self.env = env
        self.spaces = Spaces(env.observation_space, env.action_space, mask_key)
        self.novelty = novelty or Novelty()
        self.novelty.attach(Traits(self.spaces.actions, ["action"], False, self.spaces.leaves))
        self.context = Context(1, self.spaces.actions, RNG(0), noise_layout=None)
        self.env.action_space.seed(0)
        self.view = self._view(*env.reset(seed=0))

    def _view(self, observation, info):
        masks = [info["action_mask"]] if self.spaces.mask_in_info else None
        return self.spaces.stack([observation], masks)

    def play(self, steps):
        """Returns the columns of the steps."""
        rows = [self._step() for _ in range(min(steps, 100))]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        show_steps([self.novelty], columns, self.spaces)
        if steps <= 100:
            return columns
        pieces = [columns, *(self.play(100) for _ in range(steps // 100 - 1))]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in columns}

    def _step(self):
        context = self.context
        context.observation = self.view
        if self.spaces.mask_key is None:
            drawn = self.env.action_space.sample()
        else:
            context.mask = self.view[-1]
            drawn = self.env.action_space.sample(np.int8(context.mask[0]))
        action = self.novelty.choose(context, np.array([drawn]))
        observation, reward, terminated, truncated, info = self.env.step(action[0])
        following = self._view(observation, info)
        row = dict(zip(self.spaces.fields, self.view, strict=True))
        row |= dict(zip(self.spaces.next_fields, following, strict=True))
        row |= {"action": action, "reward": [reward], "terminated": [terminated], "valid": [True]}
        self.view = following
        if terminated or truncated:
            self.view = self._view(*self.env.reset())
            self.novelty.on_episode_begin(context, [0])
        return row

    @property
    def share(self):
        return self.novelty.logs(0)["novelty_share"]


def moves_of(rows, options=2):
    """Each row is a cell, an option, the next cell, the visits and their summed gain."""
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    legal = np.ones((len(rows), options), bool)
    return Moves(*columns, legal=legal, next_legal=legal & (columns[2] != END)[:, None])


def test_the_ways_by_hand():
    moves = moves_of(
        [
            (10, 0, 10, 3, 0.0),
            (10, 1, 20, 3, 0.0),
            (10, 1, END, 1, 0.0),
            (20, 0, END, 2, 6.0),
            (20, 0, END, 2, 2.0),
        ]
    )
    ways = find_ways(moves.merged(), seeks_gain=True)
    assert ways.cells.tolist() == [END, 10, 20]
    # From cell 10, option 1 reaches cell 20 three times in four, and option 0 stays.
    onwards = 0.99 * 0.75
    assert_allclose(ways.to_novelty[1:], [[1 / 4, onwards], [1 / 5, 1]])
    assert_allclose(ways.to_gain[1:], [[0, onwards * 2], [2, 0]])


def test_an_option_that_was_never_legal_is_not_sought():
    moves = moves_of([(10, 0, 20, 9, 0.0), (20, 0, END, 9, 0.0)])
    moves.legal[:, 1] = False
    moves.next_legal[:, 1] = False
    assert_allclose(find_ways(moves, seeks_gain=False).to_novelty[1:], [[0.1, 0], [0.1, 0]])


def cells_of(values, fitted_to):
    def readings(x):
        return Readings(np.zeros(len(x), np.uint32), np.float64(x).reshape(len(x), -1))

    return Tiles.fit(readings(fitted_to[:-1]), readings(fitted_to[1:])).cells(readings(values))


def groups(cells):
    return [cells.index(cell) for cell in cells]


@given(st.integers(-30, 30), st.sampled_from([0.0, 2.0**20]))
def test_cells_depend_on_no_unit(exponent, offset):
    walk = np.round(RNG(0).normal(size=(1001, 2)).cumsum(axis=0) * 64)
    other = (walk + offset) * 2.0**exponent
    assert groups(cells_of(other, other)) == groups(cells_of(walk, walk))
    assert 10 < len(set(cells_of(walk, walk))) <= 251


def test_a_board_has_a_cell_for_each_square_in_spite_of_a_glitch():
    seen = 0.25 * np.abs(RNG(0).choice([-1, 1], 1001).cumsum())
    seen[500] = -9999
    assert len(set(cells_of(0.25 * np.arange(200), seen))) == 200


def test_an_entry_that_was_still_or_mere_noise_counts_once_it_moves():
    assert len(set(cells_of([7, 8, 9, 10, 6], np.full(1001, 7)))) == 5
    jitter = RNG(0).normal(100, 1, 1001)
    assert groups(cells_of([98, 100, 102, 150], jitter)) == [0, 0, 0, 3]


def test_it_finds_the_treasure_goes_back_for_it_and_then_fades(monkeypatch):
    player = Player(kn.envs.DeepSea(16))
    assert np.count_nonzero(player.play(8000)["reward"] > 0) > 20
    assert 0.2 < player.share < 0.5
    assert player.novelty.logs(0)["novelty_cells"] == 16 * 17 // 2
    # This player never learns, so the rewards come only from the guide.
    monkeypatch.setattr("keras_noisy.exploration._atlas._GAINS_A_HALVING", 20)
    player.play(50_000)
    assert player.share == 0


def test_a_share_of_zero_is_random_play():
    player = Player(kn.envs.DeepSea(16), Novelty(0))
    assert player.play(8000)["reward"].max() == 0


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_it_steps_back_where_rewards_come_often(name):
    player = Player(gym.make(name))
    player.play(1500)
    assert player.share == 0


def test_it_steps_back_where_no_cell_recurs():
    space = spaces.Box(0, 1, (100,))
    noise = RNG(0)
    env = gym.wrappers.TransformObservation(
        kn.envs.DeepSea(4), lambda _: noise.random(100, np.float32), space
    )
    player = Player(env)
    player.play(1500)
    assert player.share == 0


def test_noise_in_the_rewards_is_no_reason_to_step_back():
    noise = RNG(0)
    player = Player(gym.wrappers.TransformReward(kn.envs.DeepSea(16), lambda _: noise.normal()))
    player.play(1500)
    assert player.share > 0.4


def test_it_comes_back_when_the_rewards_dry_up():
    factor = [1.0]
    player = Player(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: factor[0]))
    player.play(1500)
    factor[0] = 0.0
    player.play(11_500)
    assert player.share == 0.5


def test_a_guide_keeps_to_the_mask():
    player = Player(gym.make("Taxi-v4"), Novelty(1), mask_key="action_mask")
    steps = player.play(3000)
    assert player.share > 0.5
    assert np.take_along_axis(steps["action_mask"], steps["action"][..., None], -1).all()


def test_it_drives_a_box_to_a_far_goal():
    env = gym.make("MountainCarContinuous-v0")
    assert not Player(env, Novelty(0)).play(8000)["terminated"].any()
    assert Player(env, Novelty(1)).play(8000)["terminated"].sum() > 3


def test_a_worker_guides_alike_without_the_moves():
    player = Player(kn.envs.DeepSea(8), Novelty(1))
    player.play(1300)
    state = player.novelty.state_for_worker()
    assert state["from_steps"]["moves"] == []
    actions = []
    for given_state in (state, player.novelty.get_state()):
        other = Player(kn.envs.DeepSea(8), Novelty(1))
        other.novelty.set_state(given_state)
        actions.append(other.play(96)["action"])
    assert_same(*actions)


@pytest.mark.parametrize("steps", [600, 1400])
def test_a_saved_agent_goes_on_exactly_in_the_survey_and_with_a_map(steps, tmp_path):
    agent = quick(learning_starts=10**6)
    agent.fit(kn.envs.DeepSea(12), steps, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        history = each.fit(kn.envs.DeepSea(12), 1000, verbose=0).history
        assert history["novelty_cells"][-1] > 40
    assert_same(loaded.get_state(), agent.get_state())


def test_evaluation_counts_no_visit_and_a_users_own_loop_does():
    env = kn.envs.DeepSea(10)
    agent = quick(exploration=Novelty())
    agent.build_for(env)
    agent.evaluate(env, episodes=110, explore=True, verbose=0)
    [novelty] = agent.exploration
    assert novelty.get_state()["record"]["waiting_steps"] == 0
    for _ in range(100):
        observation, _ = env.reset()
        for _ in range(10):
            following, reward, terminated, truncated, _ = env.step(0)
            agent.replay.add_step(observation, 0, reward, following, terminated, truncated)
            observation = following
    assert novelty.logs(0) == {"novelty_share": 0.5, "novelty_cells": 10}


def test_a_guide_leads_a_circling_policy_away_for_twelve_steps():
    class Draws:
        """The first draw leaves the episode to the policy, and every later one is for the guide."""

        values = iter([0.9])

        def random(self):
            return next(self.values, 0.0)

    circling = Turns(options=2)
    draws = Draws()
    guided = [circling.next_walk(step % 2, 0.5, draws) is not None for step in range(24)]
    assert guided == [False] * 8 + [True] * 12 + [False] * 4
    moving = Turns(options=2)
    draws.values = iter([0.9])
    assert not any(moving.next_walk(step, 0.5, draws) for step in range(100))


def test_a_sum_ends_before_an_action_that_is_not_the_networks_once_there_is_a_map():
    class AlwaysTheFirst(kn.agents.DQN):
        def decide(self, outputs, mask):
            decision = super().decide(outputs, mask)
            return decision | {"action": 0 * decision["action"]}

    agent = AlwaysTheFirst(hidden_units=4, learning_starts=10**6, seed=0)
    agent.fit(kn.envs.DeepSea(10), 2000, verbose=0)
    rows = noted_rows(agent.replay)
    actions = rows["action"].reshape(200, 10)
    spans = rows["steps"].reshape(200, 10)
    assert (spans[:100, :8] == 3).all()
    goes_on = actions[150:, 1:] == 0
    expected = 1 + goes_on[:, :8] * (1 + goes_on[:, 1:])
    assert set(expected.ravel()) == {1, 2, 3}
    assert_same(spans[150:, :8].tolist(), expected.tolist())


class Lock(gym.Env):
    """Eight digits of four. A wrong one goes back to the start, and the last pays 1."""

    observation_space = spaces.Discrete(9)
    action_space = spaces.Discrete(4)

    def __init__(self, code=0, cost=0.0):
        self.code = RNG(code).integers(4, size=8)
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.code[self.place] else 0
        self.time += 1
        is_open = self.place == 8
        return self.place, is_open - self.cost, is_open, self.time == 30, {}


def test_it_starts_a_new_map_when_the_task_changes():
    player = Player(Lock())
    assert (player.play(6000)["reward"] > 0).sum() > 50
    player.env.code = Lock(code=1).code
    player.play(6000)
    assert (player.play(2000)["reward"] > 0).sum() > 20


def test_it_comes_back_when_nothing_is_left_but_a_cost():
    player = Player(gym.make("Pendulum-v1"))
    player.play(1000)
    assert player.share == 0
    player.env = gym.wrappers.TransformReward(player.env, lambda _: -0.01)
    player.play(11_500)
    assert player.share == 0.5


def test_a_clock_that_never_resets_makes_no_cell():
    ticks = iter(range(10**6))
    space = spaces.Box(0, np.inf, (2,))
    env = gym.wrappers.TransformObservation(Lock(), lambda x: np.float32([x, next(ticks)]), space)
    player = Player(env)
    assert (player.play(6000)["reward"] > 0).sum() > 20
    assert player.novelty.logs(0)["novelty_cells"] == 8


def test_it_does_not_go_on_seeking_an_action_that_a_users_loop_replaces():
    env = Lock()
    banned, safe = (env.code[0] + [1, 2]) % 4
    agent = quick(learning_starts=10**6)
    wins = 0
    with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
        place, _ = env.reset()
        for _ in range(5000):
            action = run.act(place)
            if place == 0 and action == banned:
                action = safe
            place, reward, terminated, truncated, _ = env.step(action)
            run.observe(reward, place, terminated, truncated, action=action)
            wins += reward
            if terminated or truncated:
                place, _ = env.reset()
    assert wins > 20
    rows = noted_rows(agent.replay)
    [field] = agent.replay.setup.spaces.fields
    assert banned not in rows["action"][rows[field] == 0]


@pytest.mark.parametrize("steps", [900, 1400])
def test_a_file_without_the_replay_holds_no_observation(steps, tmp_path):
    readings = []

    def read(place):
        readings.append(np.float64([place + RNG(len(readings)).normal() / 100]))
        return readings[-1]

    space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    env = gym.wrappers.TransformObservation(Lock(), read, space)
    agent = quick(learning_starts=10**6)
    agent.fit(env, steps, verbose=0)
    path = tmp_path / "agent.weights.h5"
    agent.save_weights(path, include_replay=False)
    saved = path.read_bytes()
    # A median or a limit of the statistics may be one of the readings.
    assert sum(reading.tobytes() in saved for reading in readings) < 5
    agent.load_weights(path)
    assert agent.fit(env, 1000, verbose=0).history["novelty_share"][-1] == 0.5


def test_refusals():
    with pytest.raises(ValueError, match="share"):
        Novelty(1.5)
    with pytest.raises(TypeError, match="goes into `exploration`"):
        kn.agents.DQN(add_ons=[Novelty()])
    with pytest.raises(ValueError, match="takes only `LayerNoise`;"):
        kn.agents.ActorCritic(exploration=Novelty())
    with pytest.raises(ValueError, match="Discrete or Box"):
        agent = kn.agents.PPO(exploration=Novelty())
        agent.build_for(observation_space=spaces.Box(0, 1), action_space=spaces.MultiBinary(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_agent",
    [lambda: kn.agents.DQN(seed=0), lambda: kn.agents.PPO(exploration=Novelty(), seed=0)],
    ids=["dqn", "ppo"],
)
def test_an_agent_solves_deep_sea(make_agent):
    agent = make_agent()
    agent.fit(kn.envs.DeepSea(14), 24_000, verbose=0)
    assert agent.evaluate(kn.envs.DeepSea(14), 1, verbose=0)["episode_return"] > 0.98
