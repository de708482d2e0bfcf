"""Files of format version 1 must stay readable.

`python -m tests.planning.test_fixtures` made them. Do not make them again for a later version.
"""

import sys

import keras
import pytest

import keras_noisy as kn
from examples.pddl.generators import domain_path, load
from keras_noisy.imitation import _dataset
from tests.helpers import ROOT, assert_same
from tests.test_fixtures import assert_has_state_of

AGENT = ROOT / "tests/fixtures/v1/asnet.keras"
DATASET = ROOT / "tests/fixtures/v1/gripper_data.h5"


def read_labels():
    return _dataset.read_dataset(DATASET, name="unused", owner="unused", mask_key="auto")


def test_the_agent_loads_without_plado_still_plans_and_trains_on(monkeypatch):
    problem = load("gripper", 6)
    monkeypatch.setitem(sys.modules, "plado.parser", None)
    with pytest.raises(ImportError, match=r"pip install.*planning"):
        load("gripper", 1)
    agent = keras.saving.load_model(AGENT)
    assert (agent.updates, int(agent.optimizer.iterations)) == (300, 300)
    assert_has_state_of("v1/asnet.keras", agent.get_state())
    results = agent.evaluate(problem, episodes=1, verbose=0)
    assert (results["success_rate"], results["episode_length"]) == (1, 17)
    assert_same(agent.get_state()["replay"], _dataset.to_state(read_labels()))
    brief = kn.agents.Imitation(agent.network, batches_per_epoch=1)
    brief.compile(run_eagerly=True)
    brief.load_weights(AGENT)
    brief.fit(dataset=DATASET, epochs=1, verbose=0)
    assert (brief.updates, int(brief.optimizer.iterations)) == (301, 301)


def test_the_data_set_holds_what_the_teacher_says_today():
    examples = read_labels()["gripper-2"]
    problem = load("gripper", 2)
    spaces = examples.spaces
    columns = examples.get_state()["columns"]
    assert spaces.observation_space == problem.env.observation_space and len(examples) > 10
    truth = spaces.fields[[leaf.name for leaf in spaces.leaves].index("truth")]
    expected = [problem.teacher({"truth": flags}, {}).tolist() for flags in columns[truth]]
    assert columns["costs"].tolist() == expected


if __name__ == "__main__":
    network = kn.planning.ASNet(domain_path("gripper"), hidden_units=8, seed=0)
    student = kn.agents.Imitation(network, batch_size=16, batches_per_epoch=150, seed=0)
    student.compile(keras.optimizers.Adam(5e-3), jit_compile=False)
    student.fit([load("gripper", size) for size in (2, 3)], epochs=2)
    student.save(AGENT)
    student.save_dataset(DATASET)
