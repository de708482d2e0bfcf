"""Data sets that Minari itself wrote and read."""

import numpy as np
import pytest
from gymnasium import spaces

import keras_noisy as kn

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

LINE = spaces.Box(-1, 1, (1,))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes three episodes of two steps. `changes` go to all of them, and `second` to one."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(observation_space=LINE, action_space=LINE, second=None, **changes):
        columns = {
            "observations": np.float32([[0], [0.1], [0.2]]),
            "actions": np.float32([[0], [0.5]]),
            "rewards": [1.0, 2.0],
            "terminations": [False, False],
            "truncations": [False, True],
        } | changes
        episodes = [columns, columns | (second or {}), columns]
        return minari.create_dataset_from_buffers(
            "tiny/test-v0",
            [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes],
            observation_space=observation_space,
            action_space=action_space,
        )

    return write


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"observations": np.zeros((2, 1))}, "It has 2 steps, so `observations` needs 3 rows"),
        ({"observations": np.zeros((3, 2))}, r"Row 0 of `observations` must have shape \(1,\)"),
        ({"rewards": [0, np.nan]}, "Row 1 of `rewards`"),
        ({"actions": np.zeros((3, 1))}, "`actions` has 3 rows"),
    ],
)
def test_a_bad_episode_is_named_and_can_be_left_out(write, second, message):
    dataset = write(second=second)
    with pytest.raises(ValueError, match=f"Episode 1 of .*{message}"):
        kn.Dataset.from_minari(dataset)
    assert len(kn.Dataset.from_minari(dataset.filter_episodes(lambda e: e.id != 1))) == 4


def test_an_action_outside_the_bounds_can_be_clipped(write):
    dataset = write(second={"actions": np.float32([[0], [1.4]])})
    with pytest.raises(ValueError, match="Episode 1 .*Row 1 of `actions`.*clip_actions=True"):
        kn.Dataset.from_minari(dataset)
    data = kn.Dataset.from_minari(dataset, clip_actions=True)
    assert data.actions.ravel().tolist() == [0, 0.5, 0, 1, 0, 0.5]


def test_constant_text_is_left_out_and_other_text_becomes_numbers(write):
    space = spaces.Dict(place=LINE, mission=spaces.Text(9), colour=spaces.Text(3))
    seen = {"place": np.zeros((3, 1)), "mission": ["go"] * 3, "colour": ["a", "bc", "a"]}
    data = kn.Dataset.from_minari(write(space, observations=seen))
    assert set(data.observation_space) == {"place", "colour"}
    assert data.observations["colour"][:2].tolist() == [[97, 0, 0], [98, 99, 0]]


def test_a_tuple_mask_is_joined(write):
    masks = np.int8([[1, 0], [1, 1], [0, 1]]), np.int8([[1, 0, 0], [1, 1, 0], [0, 0, 1]])
    columns = {"actions": np.zeros((2, 2), int), "infos": {"action_mask": masks}}
    data = kn.Dataset.from_minari(write(action_space=spaces.MultiDiscrete([2, 3]), **columns))
    assert data.action_masks[1].tolist() == [1, 1, 1, 1, 0]
    assert data.next_action_masks[1].tolist() == [0, 1, 0, 0, 1]
