"""A kind of action is one class. These tests define one, and change nothing else."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.actions import ChoiceActions, MultiDiscreteActions, _actions, actions_for
from tests.helpers import linear

LINE = spaces.Box(-1, 1, (1,))
DIALS = spaces.Box(np.int64([3, -1]), np.int64([5, 0]), dtype=np.int64)


@pytest.fixture
def new_kinds(monkeypatch):
    monkeypatch.setattr(_actions, "_KINDS", list(_actions._KINDS))

    class IntegerBoxActions(MultiDiscreteActions):
        def __init__(self, space):
            counts = space.high - space.low + 1
            ChoiceActions.__init__(
                self, space, shape=(counts.size,), counts=counts, first=space.low
            )

        @classmethod
        def takes(cls, space):
            return isinstance(space, spaces.Box) and space.dtype.kind == "i"


class Dials(gym.Env):
    """Pays for each dial that is set to `[4, 0]`. The first dial's last setting is illegal."""

    observation_space = LINE
    action_space = DIALS
    info = {"action_mask": np.int8([1, 1, 0, 1, 1])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), self.info

    def step(self, action):
        assert DIALS.contains(action) and action[0] != 5
        return np.float32([0]), float(np.sum(action == [4, 0])), True, False, self.info


def test_without_its_class_a_space_is_refused():
    with pytest.raises(ValueError, match="wrap the environment in an ActionWrapper"):
        actions_for(DIALS)


def test_a_new_kind_learns_with_a_mask_and_is_saved_and_exported(new_kinds, tmp_path):
    agent = kn.agents.ActorCritic(linear([0, 0, 9, 0, 0]), linear([0]), rollout_steps=32, seed=0)
    agent.compile(keras.optimizers.Adam(0.1), jit_compile=False)
    agent.fit(Dials(), 320, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    mask = Dials.info["action_mask"]
    assert_array_equal(loaded.act([0], action_mask=mask), [4, 0])
    exported = loaded.policy_model()([np.float32([[0], [np.nan]]), np.stack([mask, mask])])
    assert_array_equal(exported, [[4, 0], [-1, -2]])


def test_a_new_kind_is_imitated(new_kinds):
    agent = kn.agents.Imitation(linear([0] * 5), batches_per_epoch=2, rollouts_per_epoch=1, seed=0)
    agent.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    agent.fit(kn.Problem(Dials(), lambda *_: [4, 0]), epochs=1, verbose=0)
    assert_array_equal(agent.act([0], action_mask=Dials.info["action_mask"]), [4, 0])


def test_algorithms_and_strategies_for_other_kinds_refuse_a_new_one(new_kinds):
    with pytest.raises(
        ValueError, match="SAC needs a Box of actions. Use `kn.agents.DQN` or `PPO`"
    ):
        kn.agents.SAC().build_for(Dials())
    traits = kn.exploration.Traits(actions_for(DIALS), outputs=["action"], noisy_layers=False)
    with pytest.raises(ValueError, match="GaussianNoise is for .* Box actions"):
        kn.exploration.GaussianNoise(0.1).attach(traits)
