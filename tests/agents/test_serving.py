"""The calls that a deployed agent answers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN, PPO
from tests.helpers import Counter, Random, linear, network

MIXED = spaces.Dict(position=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))


def built(agent, env):
    agent.build_for(env)
    return agent


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (DQN, spaces.Discrete(3, start=5)),
        (kn.agents.NAF, spaces.Box(10, 20, (2, 2))),
        (PPO, spaces.MultiDiscrete([2, 3])),
    ],
)
def test_a_batch_of_any_size_gets_the_actions_of_act(kind, actions):
    agent = built(kind(hidden_units=8), Random(MIXED, actions))
    rng = np.random.default_rng(0)
    batch = {"position": rng.uniform(-1, 1, (70, 2)), "gear": rng.integers(3, size=70)}
    single = np.array([agent.act({k: x[row] for k, x in batch.items()}) for row in range(70)])
    for size in (0, 1, 5, 70):
        found = agent.act_batch({k: x[:size] for k, x in batch.items()})
        assert found.shape == (size, *actions.shape) and found.dtype == actions.dtype
        assert_allclose(found, single[:size], 1e-5)
    with pytest.raises(ValueError, match="as many rows"):
        agent.act_batch(batch | {"gear": [0, 1]})
    rows = [{k: x[row] for k, x in batch.items()} for row in range(5)]
    assert_allclose(agent.act_batch(rows), single[:5], 1e-5)
    explored = agent.act_batch(batch, explore=True)
    assert all(map(actions.contains, explored)) and (explored != single).any()


def test_a_batch_takes_a_mask_for_each_row():
    agent = built(DQN(linear([0, 1])), Counter(masked=True))
    batch = np.zeros((3, 1))
    masks = [[1, 0], [1, 1], [0, 1]]
    assert agent.act_batch(batch, action_mask=masks).tolist() == [0, 1, 1]
    assert agent.act_batch(batch, action_mask=masks, explore=True)[::2].tolist() == [0, 1]
    with pytest.raises(ValueError, match="action_mask="):
        agent.act_batch(batch)
    for bad in ([[1, 0], [0, 0], [0, 1]], masks[:2]):
        with pytest.raises(ValueError, match="mask"):
            agent.act_batch(batch, action_mask=bad)


def test_each_row_of_a_recurrent_batch_is_an_episode():
    start = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    total = keras.layers.SimpleRNN(1, None, return_sequences=True, **start)
    head = keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((None, 1)), total, head])
    head.set_weights([np.array([[0, 1]]), np.array([1.5, 0])])  # 1 once the sum is over 1.5.
    agent = built(DQN(model, sequence_length=2), Counter())
    ones = np.ones((3, 1))
    assert agent.act_batch(ones).tolist() == [0, 0, 0]
    for rows in ([1], np.array([False, True, False])):
        agent.reset_state(rows)
        assert agent.act_batch(ones).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="reset_state"):
        agent.act_batch(ones[:2])
    for rows in ([3], [0, 0, 1]):
        with pytest.raises(ValueError, match="last batch of 3"):
            agent.reset_state(rows)
    agent.reset_state()
    assert agent.act_batch(ones[:2]).tolist() == [0, 0]


def test_threads_get_the_right_greedy_actions():
    agent = built(DQN(network(4, 9)), Random(spaces.Box(-9, 9, (4,)), spaces.Discrete(9)))
    batch = np.random.default_rng(0).uniform(-9, 9, (500, 4)).astype("float32")

    def ask(thread):
        rows = np.roll(batch, thread, 0)
        found = [agent.act(row) for row in rows] if thread % 2 else agent.act_batch(rows)
        return np.roll(found, -thread)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(ask, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(answers, [agent.predict(batch).argmax(1)] * 8)


def test_action_probabilities():
    agent = built(PPO(linear(np.log([1, 3]))), Counter(masked=True))
    batch = np.zeros((2, 1))
    found = agent.action_probabilities(batch, action_mask=[[1, 1], [1, 0]])
    assert_allclose(found, [[0.25, 0.75], [1, 0]], 1e-6)
    env = Random(Counter.observation_space, spaces.MultiDiscrete([2, 3]))
    found = built(PPO(linear(np.log([1, 1, 1, 2, 5]))), env).action_probabilities(batch)
    assert_allclose(found, [[0.5, 0.5, 0.125, 0.25, 0.625]] * 2, 1e-6)
    with pytest.raises(ValueError, match="`predict` gives"):
        built(DQN(linear([0, 0])), Counter()).action_probabilities(batch)
