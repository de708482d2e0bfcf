"""A user's replay or loop that would lose something is refused."""

import numpy as np
import pytest

import keras_noisy as kn
from tests.helpers import Counter


class Tagged(kn.replay.Uniform):
    def open(self, setup):
        super().open(setup)
        self.tags = np.zeros(self.capacity)

    def get_state(self):
        return super().get_state() | {"tags": self.tags}

    def set_state(self, state):
        super().set_state(state)
        self.tags = state["tags"].copy()


class Forgetful(kn.replay.Uniform):
    def get_state(self):
        return {"mine": 1}


def built(replay, masked=False):
    agent = kn.agents.DQN(replay=replay, hidden_units=2, noisy=False)
    agent.build_for(Counter(masked=masked))
    return agent


def test_state_for_each_slot_loads_only_into_the_same_capacity(tmp_path):
    path = tmp_path / "agent.weights.h5"
    saved = built(Tagged(4))
    saved.replay.tags[1] = 7
    saved.save_weights(path)
    same = built(Tagged(4))
    same.load_weights(path)
    assert same.replay.tags.tolist() == [0, 7, 0, 0]
    with pytest.raises(ValueError, match="cannot take the rows of a Tagged of capacity 4"):
        built(Tagged(6)).load_weights(path)


def test_a_state_without_the_rows_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="leaves out the rows"):
        built(Forgetful(4)).save_weights(tmp_path / "agent.weights.h5")
    assert not list(tmp_path.iterdir())


def test_a_step_of_a_masked_agent_needs_its_own_mask():
    replay = built(kn.replay.Uniform(4), masked=True).replay
    step = ([0.0], 0, 1.0, [1.0], True, False)
    with pytest.raises(ValueError, match="Pass `action_mask=`"):
        replay.add_step(*step)
    replay.add_step(*step, action_mask=[1, 0])
    replay.end_episodes()
    assert replay.take(np.arange(1))["action_mask"].tolist() == [[True, False]]
