"""Every route for a batch takes what a `Dataset` takes, and reads it alike."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import keras_noisy as kn
from keras_noisy.envs import Spaces
from tests.helpers import assert_same, quick
from tests.replay.parts import opened

ONE = spaces.Box(-9, 9, (1,))
NAMED = spaces.Dict(level=ONE, gear=spaces.Discrete(3))
PAIR = spaces.Tuple([ONE, spaces.Discrete(3)])
TABLE = pd.DataFrame({"level": [0.5, 1, 2], "gear": [2, 0, 1]}, index=[7, 5, 3])
ACTIONS = spaces.Discrete(2)


def data_of(space, given, action_space=ACTIONS, **columns):
    zeros = np.zeros(3)
    columns = {"actions": zeros, "rewards": zeros, "terminations": zeros + 1} | columns
    return kn.Dataset(space, action_space, observations=given, next_observations=given, **columns)


def replay_of(space, mask_key=None):
    return opened(kn.replay.Uniform(3), space, ACTIONS, mask_key)


@pytest.mark.parametrize(
    ("space", "given"),
    [
        (NAMED, TABLE),
        (NAMED, TABLE.convert_dtypes()),
        (NAMED, TABLE.to_dict("records")),
        (NAMED, TABLE.to_dict("list")),
        (NAMED, {"level": TABLE["level"], "gear": TABLE[["gear"]]}),
        (PAIR, TABLE),
        (PAIR, list(TABLE.itertuples(index=False))),
        (PAIR, (TABLE["level"], TABLE["gear"])),
        (ONE, TABLE["level"]),
        (spaces.Box(-9, 9, (2,)), TABLE.convert_dtypes()),
        (spaces.Box(-9, 9, (2,)), pd.Series(list(TABLE.to_numpy()))),
    ],
)
def test_a_batch_is_read_alike_for_acting_and_for_a_replay(space, given):
    expected = data_of(space, given).log.observations
    assert_same(Spaces(space, ACTIONS, None).checked(given), expected)
    replay = replay_of(space)
    column = pd.DataFrame({"any": [0, 1, 0]})
    replay.add(kn.Transition(given, column, column, [0, 0, 0], given))
    assert_same(kn.Dataset.from_replay(replay).log.observations, expected)


@pytest.mark.parametrize("space", [NAMED, PAIR])
def test_a_row_of_a_table_is_one_observation(space):
    known = Spaces(space, ACTIONS, None)
    assert_same(known.checked(TABLE.iloc[1], single=True), known.checked(TABLE[1:2]))


def test_a_list_of_columns_does_not_pass_for_rows():
    with pytest.raises(ValueError, match="A list holds rows"):
        Spaces(PAIR, ACTIONS, None).checked([[0, 1, 2], [0, 1, 2]])


def test_the_tables_of_a_transition_are_read_in_one_order():
    replay = replay_of(spaces.Box(-9, 9, (2,)))
    replay.add(kn.Transition(TABLE, [0] * 3, [0] * 3, [0] * 3, TABLE[["gear", "level"]]))
    assert kn.Dataset.from_replay(replay).next_observations[0].tolist() == [0.5, 2]


def test_a_data_set_takes_the_tuple_masks_that_act_takes():
    masks = [([1, 0], [1, 1, 0])] * 3
    choices = spaces.MultiDiscrete([2, 3])
    data = data_of(NAMED, TABLE, choices, actions=np.zeros((3, 2)), action_masks=masks)
    assert data.action_masks[0].tolist() == [1, 0, 1, 1, 0]


def test_agents_take_the_table_that_they_learned_from():
    data = data_of(NAMED, TABLE)
    agent = quick(hidden_units=4, noisy=False, dueling=False)
    agent.compile(run_eagerly=True)
    agent.fit_offline(data, 1, verbose=0)
    assert_same(agent.predict(TABLE), agent.predict(data.observations))
    assert agent.act(TABLE.iloc[0]) == agent.act_batch(TABLE)[0]
    agent.train_on_batch(kn.Transition(TABLE, [0] * 3, TABLE["level"], [0] * 3, TABLE))
    student = kn.agents.Imitation(hidden_units=4, batches_per_epoch=1)
    student.compile(run_eagerly=True)
    student.fit(dataset=data, epochs=1, verbose=0)
    expected = student.action_probabilities(data.observations)
    for given in (TABLE, TABLE.to_dict("records"), TABLE.to_dict("list")):
        assert_same(student.action_probabilities(given), expected)
    assert student.act(TABLE.iloc[0]) == student.act({"level": 0.5, "gear": 2})


def test_a_masked_replay_needs_the_next_mask_of_a_step_that_goes_on():
    replay = replay_of(ONE, "action_mask")
    step = kn.Transition([0], [0], [0], [0.9], [1], action_mask=[[1, 0]])
    with pytest.raises(ValueError, match="row 0 .*`next_action_mask`"):
        replay.add(step)
    with pytest.raises(ValueError, match="allows no action"):
        replay.add(step._replace(next_action_mask=[[0, 0]]))
    assert not len(replay)
    replay.add(step._replace(discount=[0]))
    with pytest.raises(ValueError, match="built without masks"):
        replay_of(ONE).add(step._replace(next_action_mask=[[0, 1]]))
