import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import keras_noisy as kn
from keras_noisy.envs import Spaces
from tests.helpers import assert_same, quick

SEEN = spaces.Dict(place=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(3))
MASKED = Spaces(SEEN, spaces.Discrete(2), "action_mask")
UNMASKED = Spaces(SEEN, spaces.Discrete(2), None)
ROWS = [{"place": [x, -x], "gear": x % 3} for x in range(5)]
COLUMNS = {
    "observations": ROWS[:-1],
    "actions": [0, 1, 1, 0],
    "rewards": [0, 0.5, 1, 2],
    "next_observations": ROWS[1:],
    "terminations": [0, 0, 0, 1],
}


def make(**changes):
    return kn.Dataset(SEEN, spaces.Discrete(2), **COLUMNS | changes)


def test_lists_arrays_pandas_and_a_file_give_the_same(tmp_path):
    plain = make()
    table = pd.DataFrame(COLUMNS, index=[7, 5, 3, 1])
    assert len(plain) == 4 and plain.observations["place"].dtype == np.float32
    plain.save(tmp_path / "data.h5")
    nullable = table.convert_dtypes()
    others = [
        kn.Dataset.load(tmp_path / "data.h5"),
        make(**{name: table[name] for name in COLUMNS}),
        make(observations=pd.DataFrame(ROWS[:-1]), rewards=nullable[["rewards"]]),
        make(
            actions=table["actions"].astype("category"), terminations=nullable["terminations"] > 0
        ),
        make(observations=plain.observations, actions=np.float64([[0], [1], [1], [0]])),
    ]
    for other in others:
        assert_same(other.log.columns(), plain.log.columns())
    assert not np.shares_memory(others[-1].observations["place"], plain.observations["place"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [0, 1, 2]}, "`rewards` has 3 rows and the other columns have 4"),
        ({"actions": [0, 1, 1]}, "`actions` has 3 rows"),
        ({"rewards": [0, 1, np.inf, 2]}, "Row 2 of `rewards` must be a finite"),
        ({"rewards": [0, None, 1, 2]}, "Row 1 of `rewards` must be a finite"),
        ({"rewards": pd.Series([0, 1, 2, pd.NA])}, "Row 3 of `rewards` must be numeric"),
        ({"rewards": ["0", "1", "2", "3"]}, "Row 0 of `rewards` must be numeric"),
        ({"rewards": ["0", "1", "n/a", "3"]}, "Row 2 of `rewards` must be numeric"),
        ({"rewards": np.ma.masked_equal([0, -9, 1, 2], -9)}, "Row 1 of `rewards` must be a finite"),
        ({"rewards": pd.Series(pd.to_timedelta([0, 1, 2, 3]))}, "not times"),
        ({"actions": [0, 1, 2, 0]}, r"Row 2 of `actions` must be in Discrete\(2\)"),
        ({"actions": [0, 0.5, 1, 0]}, "Row 1 of `actions`"),
        ({"terminations": [0, 0, 2, 1]}, "Row 2 of `terminations` must be true or false"),
        (
            {"observations": [*ROWS[:3], {"place": [1], "gear": 0}]},
            r"Row 3 of `obs.*'place'.*\(2,\)",
        ),
        ({"next_observations": {"place": np.zeros((4, 2))}}, r"`next_obs.*'gear'\]` is missing"),
        ({"action_masks": [[1, 1], [1, 0], [1, 1], [1, 1]]}, "Row 1 of `actions` must be legal"),
        ({"action_masks": np.ones((4, 2)), "observations": ROWS[:4][::-1]}, "`next_action_masks`"),
    ],
)
def test_a_bad_value_names_its_column_and_row(changes, message):
    with pytest.raises(ValueError, match=message):
        make(**changes)


def test_tables_with_the_same_names_are_read_in_one_order():
    table = pd.DataFrame({"a": range(5), "b": range(5, 10)})
    changes = {"observations": table[:-1], "next_observations": table[1:][["b", "a"]]}
    data = kn.Dataset(SEEN["place"], spaces.Discrete(2), **COLUMNS | changes)
    assert data.next_observations[0].tolist() == [1, 6]


def test_rows_are_counted_across_the_pieces_of_a_long_column(monkeypatch):
    monkeypatch.setattr(kn.replay._columns, "_PIECE_VALUES", 2)
    with pytest.raises(ValueError, match="Row 3 of `rewards`"):
        make(rewards=[0, 1, 2, np.nan])
    assert make(observations=[*ROWS[:3], ROWS[0]]).log.stretch_ends.tolist() == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_what_minaris_collector_wrote_trains_an_agent(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Taxi-v4", max_episode_steps=5), record_infos=True)
    seen = []
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        for _ in range(5):
            action = env.action_space.sample(info["action_mask"])
            seen.append((observation, action))
            observation, *_, info = env.step(action)
    env.create_dataset("taxi/random-v0")
    data = kn.Dataset.from_minari("taxi/random-v0")
    assert list(zip(data.observations, data.actions, strict=True)) == seen
    assert data.truncations.nonzero()[0].tolist() == [4, 9, 14]
    agent = quick(hidden_units=4, noisy=False, dueling=False)
    agent.compile(run_eagerly=True)
    taxi = gym.make("Taxi-v4", max_episode_steps=5)
    agent.fit_offline(data, 1, validation_env=taxi, validation_episodes=1, verbose=0)
    assert agent.updates == 1 and not agent.replay.sample(8).next_action_mask.all()


def rows_with_targets(data):
    [steps] = data.log.steps_with_targets(MASKED)
    return steps["valid"].ravel().tolist(), steps["truncated"].ravel().tolist()


@pytest.mark.parametrize("next_masks", [None, [[1, 1], [0, 0], [1, 1], [1, 1]]])
def test_a_truncated_row_needs_its_next_mask_for_a_target(next_masks, tmp_path):
    masks = {"action_masks": np.ones((4, 2)), "next_action_masks": next_masks}
    data = make(truncations=[0, 1, 0, 0], **masks)
    data.save(tmp_path / "data.h5")
    for each in (data, kn.Dataset.load(tmp_path / "data.h5")):
        each.log.require_targets(UNMASKED)
        with pytest.raises(ValueError, match="cut at row 1.*`next_action_masks`"):
            each.log.require_targets(MASKED)


def test_the_last_row_gives_no_target_without_its_next_mask():
    data = make(action_masks=np.ones((4, 2)), terminations=[0] * 4)
    data.log.require_targets(MASKED)
    assert rows_with_targets(data) == ([1, 1, 1, 0], [0, 0, 1, 1])
