"""PettingZoo's games, and rows of `interact` that sit out."""

import keras
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec

import keras_noisy as kn
from tests.distributed.in_process import InProcess
from tests.envs.games import Nim, Shifts, Turns
from tests.helpers import assert_same, linear, quick, slow_but_for, stored

BOX = spaces.Box(-1, 1, (1,))
# What each seat of `Shifts` sees, earns and sees next, with the discount for a gamma of a half.
SHIFTS = {
    (1, 0, 11, 1, 1, 0.5),
    (1, 1, 12, 1, 2, 0.5),
    (1, 2, 13, 1, 3, 0.5),
    (1, 3, 14, 1, 4, 0.5),
    (2, 0, 21, 2, 1, 0.5),
    (2, 1, 22, 2, 2, 0.0),
    (3, 2, 33, 3, 3, 0.5),
    (3, 3, 34, 3, 4, 0.0),
}


def collecting(inputs=1, n_step=1):
    """An agent that never learns."""
    exploration = kn.exploration.EpsilonGreedy(0.5)
    settings = {"gamma": 0.5, "learning_starts": 10_000, "exploration": exploration}
    return kn.agents.DQN(linear([0, 1], inputs), n_step=n_step, seed=0, **settings)


def rows_of(agent):
    batch = agent.replay.sample(1000)
    table = np.column_stack(
        [batch.observation, batch.reward, batch.next_observation, batch.discount]
    )
    return set(map(tuple, table.tolist()))


@pytest.mark.filterwarnings("ignore")
def test_the_games_of_these_tests_pass_pettingzoos_own():
    def with_one_space(env):
        seen, actions = env.observation_space("a"), env.action_space("a")
        env.observation_space, env.action_space = lambda _: seen, lambda _: actions
        return env

    api_test(with_one_space(Turns()), num_cycles=10)
    parallel_api_test(with_one_space(Shifts()), num_cycles=10)


@pytest.mark.parametrize("truncates", [False, True])
def test_a_step_runs_from_a_move_to_the_same_seats_next(truncates):
    agent = collecting()
    agent.fit(Turns(truncates=truncates), 10, verbose=0)
    last = 0.5 * truncates
    of_a = {(0, 1 + 20, 2, 0.5), (2, 3 + 40, 4, 0.5), (4, 5, 5, last)}
    of_b = {(1, 2 + 30, 3, 0.5), (3, 4 + 50, 5, last)}
    assert rows_of(agent) == of_a | of_b
    assert agent.env_steps == len(agent.replay) == 10


def test_sums_of_several_steps_follow_one_seat():
    agent = collecting(n_step=2)
    agent.fit(Turns(), 10, verbose=0)
    of_a = {(0, 21 + 43 / 2, 4, 0.25), (2, 43 + 5 / 2, 5, 0), (4, 5, 5, 0)}
    assert rows_of(agent) == of_a | {(1, 32 + 54 / 2, 5, 0), (3, 54, 5, 0)}


@pytest.mark.parametrize("in_turns", [False, True])
def test_seats_join_and_leave(in_turns):
    agent = collecting(inputs=2)
    history = agent.fit(parallel_to_aec(Shifts()) if in_turns else Shifts(), 16, verbose=0)
    assert rows_of(agent) == SHIFTS
    assert history.history["episode_return"] == [pytest.approx((50 + 43 + 67) / 3)]


def test_a_return_has_the_rewards_from_before_the_first_move():
    agent = collecting()
    results = agent.evaluate(Turns(), 2, verbose=0)
    assert results["seat_returns"] == {"a": 21 + 43 + 5, "b": 10 + 32 + 54}
    assert results["episode_return"] == (69 + 96) / 2


def test_against_an_opponent_the_agent_takes_each_seat_in_turn():
    network = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    network.set_weights([np.zeros((8, 2)), np.array([0, 1])])  # It takes two where it may.
    agent = kn.agents.DQN(network)
    # It goes 7, 5, 4, 2, 1, 0 with the agent first, and 7, 6, 4, 3, 1, 0 with it second.
    results = agent.evaluate(Nim(), 3, opponent=lambda seen: 0, verbose=0)
    assert results["returns"] == [1, -1, 1] and results["episode_return"] == 0
    assert agent.evaluate(Nim(), 2, opponent=agent, verbose=0)["returns"] == [-1, 1]
    assert set(agent.evaluate(Nim(), 20, opponent="random", verbose=0)["returns"]) == {-1, 1}
    with pytest.raises(ValueError, match=r"legal action.*seat 'b'"):
        agent.evaluate(Nim(), 1, opponent=lambda seen: 5, verbose=0)
    with pytest.raises(ValueError, match="opponent"):
        collecting(4).evaluate("CartPole-v1", 1, opponent="random", verbose=0)


def test_a_seat_that_takes_no_part_costs_no_game():
    class WithGhost(Turns):
        def reset(self, seed=None, options=None):
            super().reset()
            self.agents = ["a", "b"]

    game = WithGhost()
    game.possible_agents = ("ghost", "a", "b")
    assert collecting().evaluate(game, 3, opponent="random", verbose=0)["returns"] == [69, 69, 96]


def test_each_stay_is_an_episode_in_evaluation_too():
    class Returning(Shifts):
        """Seat b sits out step 3."""

        def step(self, actions):
            self.time += 1
            self.agents = {2: ["a"], 3: ["a", "b"], 4: []}.get(self.time, self.agents)
            seats = list(dict.fromkeys([*actions, *self.agents]))
            rewards = {x: float(x in actions) for x in seats}
            ends = {x: x not in self.agents for x in seats}
            infos = {x: {} for x in seats}
            return self.observe(seats), rewards, ends, dict.fromkeys(seats, False), infos

    results = collecting(2).evaluate(Returning(), 1, verbose=0)
    assert results["episode_return"] == pytest.approx((4 + 2 + 1) / 3)
    assert results["seat_returns"] == {"a": 4, "b": 1.5}


def test_a_contest_is_known_at_any_stakes_and_after_a_team_game():
    class Lottery(Turns):
        def __init__(self, stakes):
            super().__init__(moves=2)
            self.stakes = np.array(stakes)
            self.rng = np.random.default_rng(0)

        def play(self, action):
            return self.stakes * self.rng.integers(2) * self.is_over()

    agent = collecting()
    for stakes, is_contest in (([1, 1], False), ([10, -1], True), ([1, 1], False)):
        logs = agent.fit(Lottery(stakes), 900, steps_per_epoch=300, verbose=0).history
        assert np.isfinite(logs["return_against_earlier"][-1]) == is_contest


def test_a_broken_game_names_the_seat_and_the_step():
    class Hoards(Turns):
        def forget(self, mover):
            pass

    class Glitches(Turns):
        def observe(self, agent):
            return np.float32([np.nan if self.time == 3 else 0])

    class Vanishes(Shifts):
        def step(self, actions):
            seen, rewards, terminations, truncations, infos = super().step(actions)
            return seen, rewards, dict.fromkeys(terminations, False), truncations, infos

    class Unlike(Turns):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent == "b"))

    with pytest.raises(ValueError, match=r"step 2.*seat 'b'.*_cumulative_rewards"):
        collecting().fit(Hoards(), 10, verbose=0)
    with pytest.raises(FloatingPointError, match=r"step 2.*seat 'b'"):
        collecting().fit(Glitches(), 10, verbose=0)
    with pytest.raises(ValueError, match=r"step 3.*seat 'b' has left"):
        collecting(2).fit(Vanishes(), 10, verbose=0)
    with pytest.raises(ValueError, match=r"same spaces.*'b' has"):
        collecting().fit(Unlike(), 10, verbose=0)


AGENTS = {
    "PPO": lambda: kn.agents.PPO(rollout_steps=16, seed=0),
    "recurrent PPO": lambda: kn.agents.PPO(rollout_steps=16, sequence_length=4, seed=0),
    "ActorCritic": lambda: kn.agents.ActorCritic(seed=0),
    "recurrent DQN": lambda: quick(sequence_length=2),
    "Rainbow": lambda: quick(kn.agents.Rainbow),
    "PosteriorDQN": lambda: quick(kn.agents.PosteriorDQN),
    "SAC": lambda: quick(kn.agents.SAC),
    "TD3": lambda: quick(kn.agents.TD3),
    "NAF": lambda: quick(kn.agents.NAF),
}


@pytest.mark.parametrize("name", slow_but_for({"PPO"}, AGENTS))
def test_every_agent_trains_on_copies_of_a_game(name):
    agent = AGENTS[name]()
    actions = BOX if name in ("SAC", "TD3", "NAF") else None
    history = agent.fit(
        lambda: Shifts(actions), 64, num_envs=2, validation_env=Shifts(actions), verbose=0
    )
    assert agent.updates and agent.env_steps == 64
    assert history.history["val_episode_return"] == [pytest.approx(160 / 3)]


def test_workers_play_games():
    agent = collecting(inputs=2)
    agent.fit(Shifts, 64, workers=InProcess(2), verbose=0)
    assert rows_of(agent) == SHIFTS


def test_only_opposed_seats_play_earlier_versions_and_a_file_holds_those(tmp_path):
    team = collecting(inputs=2)
    logs = team.fit(Shifts(), 400, verbose=0).history
    assert np.isnan(logs["return_against_random"]).all()
    assert not team.get_state()["league"]["versions"]

    agent = quick(hidden_units=8, updates_per_step=0.1)
    logs = agent.fit(Nim(), 800, verbose=0).history
    assert -1 < logs["return_against_random"][0] <= 1 and -1 < logs["return_against_earlier"][0] < 1
    agent.save_weights(tmp_path / "nim.weights.h5")
    resumed = quick(hidden_units=8, updates_per_step=0.1)
    resumed.load_weights(tmp_path / "nim.weights.h5")
    assert len(resumed.get_state()["league"]["versions"]) == 1
    for each in (agent, resumed):
        each.fit(Nim(), 100, verbose=0)
    assert_same(stored(agent), stored(resumed))
    assert_same(agent.get_weights(), resumed.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_self_play_finds_the_winning_moves(workers):
    agent = kn.agents.DQN(seed=0)
    logs = agent.fit(Nim, 6000, workers=InProcess(workers) if workers else None, verbose=0).history
    assert logs["return_against_random"][-1] > 0
    assert np.isfinite(logs["return_against_earlier"][-1])
    moves = [agent.act({"stones": x, "action_mask": np.int8([1, 1])}) for x in (2, 4, 5, 7)]
    assert moves == [1, 0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["agent.keras", "agent.weights.h5"])
def test_a_board_has_its_own_defaults_and_a_file_keeps_them(name, tmp_path):
    game = pettingzoo.make("aec", "classic/connect_four_v3")
    agent = kn.agents.DQN(seed=0, learning_starts=64)
    agent.fit(game, 192, verbose=0)
    if name.endswith(".keras"):
        agent.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    else:
        agent.save_weights(tmp_path / name)
        loaded = kn.agents.DQN(seed=0, learning_starts=64)
        loaded.load_weights(tmp_path / name)
    assert_same(loaded.network.get_weights(), agent.network.get_weights())
    loaded.fit(game, 64, verbose=0)
    for each in (agent, loaded):
        assert each.network.get_layer("conv_1").kernel.shape == (4, 4, 2, 64)
        assert (each.n_step, each.optimizer.shrinkage) == (1, 0.3)
        assert type(each.replay) is kn.replay.Uniform


def test_a_row_that_sits_out_is_paid_for_its_last_action():
    agent = collecting()
    with agent.interact(
        Turns().observation_space(0), spaces.Discrete(2), num_envs=2, autoreset_mode="Disabled"
    ) as run:
        for time in range(5):
            active = np.arange(2) == time % 2
            run.act(np.where(active, time, np.nan)[:, None], active=active)
            rewards = np.where(active, 1, 10) * (time + 1)
            run.observe(rewards, np.full((2, 1), time + 1), np.full(2, time == 4), [False] * 2)
    of_a = {(0, 21, 2, 0.5), (2, 43, 4, 0.5), (4, 5, 5, 0)}
    assert rows_of(agent) == of_a | {(1, 32, 3, 0.5), (3, 54, 5, 0)}
    assert agent.env_steps == 5


@pytest.mark.parametrize("name", slow_but_for({"PPO"}, ["PPO", "recurrent PPO", "recurrent DQN"]))
def test_a_team_trains_while_members_leave(name):
    agent = AGENTS[name]()
    with agent.interact(BOX, spaces.Discrete(2), num_envs=3, autoreset_mode="Disabled") as run:
        for time in range(40):
            # Row r works for r + 2 steps in each 4.
            run.act(np.full((3, 1), time % 4 / 4), active=time % 4 < np.arange(3) + 2)
            run.observe(np.ones(3), np.zeros((3, 1)), time % 4 == np.arange(3) + 1, [False] * 3)
    assert agent.env_steps == 90 and agent.updates
    assert run.history.history["episode_return"] == [3]
