"""Replays that a user writes, on the public interface alone."""

import collections

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import keras_noisy as kn
from tests.helpers import Counter, assert_same, linear, quick
from tests.replay.parts import feed_of, opened
from tests.replay.test_single_steps import chain, collect


@keras.saving.register_keras_serializable("tests")
class Hindsight(kn.replay.Uniform):
    """Stores each episode a second time, as if its goal had been the place where it ended."""

    def __init__(self, capacity, prize=1.0):
        super().__init__(capacity)
        self.prize = prize

    def open(self, setup):
        super().open(setup)
        self.episodes = collections.defaultdict(list)

    def add_steps(self, steps, stream):
        super().add_steps(steps, stream)
        for time, env in zip(*steps["valid"].nonzero(), strict=True):
            step = {name: column[time, env] for name, column in steps.items()}
            self.episodes[stream, env].append(step)
            if step["terminated"] or step["truncated"]:
                self.relabel(self.episodes.pop((stream, env)))

    def end_episodes(self):
        while self.episodes:
            self.relabel(self.episodes.popitem()[1])
        super().end_episodes()

    def relabel(self, episode):
        steps = {name: np.array([[step[name]] for step in episode]) for name in episode[0]}
        goal = self.setup.column_of("desired_goal")
        reached = steps["next_" + self.setup.column_of("achieved_goal")]
        steps[goal][:] = reached[-1]
        steps["next_" + goal][:] = reached[-1]
        steps["reward"] = self.prize * (reached == reached[-1]).all(-1)
        steps["truncated"][-1] = True
        super().add_steps(steps, stream="hindsight")


@keras.saving.register_keras_serializable("tests")
class Reservoir(kn.replay.Replay):
    """Holds a uniform sample of all the rows that it was ever given."""

    seen = 0

    def open(self, setup):
        super().open(setup)
        self.seen = 0
        self.rows = {
            name: np.zeros((self.capacity, *shape), dtype)
            for name, (shape, dtype) in setup.columns.items()
        }

    def __len__(self):
        return min(self.seen, self.capacity)

    def store(self, rows):
        for index in range(len(rows["reward"])):
            slot = (
                self.seen if self.seen < self.capacity else self.setup.rng.integers(self.seen + 1)
            )
            self.seen += 1
            if slot < self.capacity:
                for name, column in rows.items():
                    self.rows[name][slot] = column[index]

    def take(self, slots):
        return {name: column[slots] for name, column in self.rows.items()}

    def get_state(self):
        return {"seen": self.seen, "rows": self.rows}

    def set_state(self, state):
        self.seen = state["seen"]
        self.rows = {name: column.copy() for name, column in state["rows"].items()}


class Walk(gym.Env):
    """Takes three steps forward, and never reaches its goal."""

    place = spaces.Box(0, 9, (1,))
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == 3, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.steps]), "desired_goal": np.float32([9])}


def test_hindsight_relabels_whole_episodes_before_they_are_joined(tmp_path):
    network = {"hidden_units": 4, "noisy": False, "dueling": False}
    agent = quick(replay=Hindsight(99, prize=4.0), gamma=0.5, n_step=2, **network)
    agent.fit(Walk, 16, num_envs=2, steps_per_epoch=4, verbose=0)
    assert agent.updates > 0
    agent.save(tmp_path / "agent.keras")
    replay = keras.saving.load_model(tmp_path / "agent.keras").replay
    assert repr(replay) == "Hindsight(capacity=99, prize=4.0)"

    rows = replay.take(np.arange(len(replay)))
    place = rows[replay.setup.column_of("achieved_goal")][:, 0]
    goal = rows[replay.setup.column_of("desired_goal")][:, 0]
    found = collections.Counter(zip(goal, place, rows["reward"], strict=True))
    # Each environment made two whole episodes, and two steps of a third.
    assert found == {
        (9, 0, 0): 6,
        (9, 1, 0): 6,
        (9, 2, 0): 4,
        (3, 0, 0): 4,
        (3, 1, 2): 4,
        (3, 2, 4): 4,
        (2, 0, 2): 2,
        (2, 1, 4): 2,
    }
    with pytest.raises(ValueError, match=r"no array under the keys \('goal',\).*'desired_goal'"):
        replay.setup.column_of("goal")


def test_a_replay_with_its_own_storage_overlaps_is_probed_and_resumes_exactly(tmp_path):
    noise = kn.exploration.ParameterNoise()
    agent = quick(kn.agents.DQN, linear([0, 1]), replay=Reservoir(20), exploration=noise)
    agent.compile(overlap=True)
    before = noise.get_state()
    agent.fit(Counter(reward=float), 60, verbose=0)
    assert noise.get_state() != before
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        each.fit(Counter(reward=float), 20, verbose=0)
    assert_same(loaded.get_state(), agent.get_state())
    assert loaded.replay.seen == 80
    lines = []
    agent.summary(print_fn=lambda line, **_: lines.append(line))
    assert " Replay: Reservoir(capacity=20), 20 held" in lines


def test_it_gets_the_rows_that_uniform_gets():
    own = feed_of(Reservoir(99))
    uniform = feed_of(kn.replay.Uniform(99))
    for feed in (own, uniform):
        collect(feed, seeds=[0, 1])
        feed.end_episodes()
    assert_same(own.replay.sample_batches((2, 9), 0), uniform.replay.sample_batches((2, 9), 0))
    assert_same(own.replay.sample(9).reward, uniform.replay.sample(9).reward)


def test_what_it_lacks_is_refused():
    class Flipped(kn.replay.Uniform):
        def take(self, slots):
            return super().take(slots[::-1])

    for kind in (Reservoir, Flipped):
        with pytest.raises(ValueError, match=f"sequences, which {kind.__name__} cannot read"):
            feed_of(kind(9), sequence_length=2)
    feed = feed_of(Reservoir(9))
    with pytest.raises(ValueError, match="Reservoir cannot hold logged data"):
        feed.add_dataset(chain())
    collect(feed, seeds=[0])
    with pytest.raises(ValueError, match="span several steps"):
        kn.Dataset.from_replay(feed.replay).log.require_targets(feed.replay.setup.spaces)

    state = feed.get_state(copy=True)
    with pytest.raises(ValueError, match="made with gamma=0.9.*`include_replay=False`"):
        feed.adopt(state, {"gamma": 0.9})
    for other in (Reservoir(10), kn.replay.Uniform(9)):
        with pytest.raises(ValueError, match="cannot take the rows of a Reservoir of capacity 9"):
            feed_of(other).set_state(state)


def test_a_store_that_leaves_rows_out_never_joins_the_wrong_steps():
    class Picky(kn.replay.Uniform):
        calls = 0

        def store(self, rows):
            self.calls += 1
            if self.calls != 2:
                super().store(rows)

    feed = feed_of(Picky(99))
    collect(feed, seeds=[0])
    with pytest.raises(ValueError, match="span several steps"):
        kn.Dataset.from_replay(feed.replay).log.require_targets(feed.replay.setup.spaces)
    with pytest.raises(ValueError, match="sequences need each step once"):
        collect(feed_of(Picky(99), sequence_length=2), seeds=[0])


def test_priorities_reach_a_replay_that_asks_for_them():
    class Listening(kn.replay.Uniform):
        def update_priorities(self, slots, errors):
            self.heard = slots, errors

    feed = feed_of(Listening(99), batch_size=2)
    assert feed.prioritized and not feed_of(Reservoir(9)).prioritized
    feed.set_burst_length(2, drawn_bytes=0)
    collect(feed, seeds=[0])
    burst = next(feed.bursts(step=0, flush=False))
    feed.feedback(burst, {"priority": burst.inputs["reward"]})
    slots, errors = feed.replay.heard
    assert errors.shape == (4,)
    assert_array_equal(feed.replay.take(slots)["reward"], errors)


@pytest.mark.parametrize(
    ("method", "returned", "message"),
    [
        ("draw", np.zeros((2, 4), int), r"must return `\(slots, weights\)`"),
        ("draw", (np.full((2, 4), 50), None), "the others hold no row"),
        ("draw", (np.zeros((2, 4), int), np.ones(4)), r"weights of shape \(2, 4\)"),
        ("take", {"action": np.zeros(8)}, "a column 'reward' of shape .8,.*no such column"),
    ],
)
def test_a_wrong_result_of_a_hook_is_named(method, returned, message):
    feed = feed_of(Reservoir(99))
    collect(feed, seeds=[0])
    setattr(feed.replay, method, lambda *_: returned)
    with pytest.raises(ValueError, match=f"`Reservoir.{method}`.*{message}"):
        feed.replay.sample_batches((2, 4), step=0)


def test_the_config_is_the_constructors_arguments():
    class Tuned(kn.replay.Prioritized):
        def __init__(self, depth=1, **kwargs):
            super().__init__(**kwargs)

    replay = opened(Tuned(depth=2, capacity=5, beta=1.0))
    with pytest.raises(ValueError, match="Keep it as `self.depth`, or override `get_config`"):
        replay.get_config()
    replay.depth = 2
    assert replay.get_config() == {"depth": 2, "capacity": 5, "alpha": 0.5, "beta": 1.0}
