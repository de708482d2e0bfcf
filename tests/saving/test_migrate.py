"""The cases of format 1 that no fixture has. `tests/test_fixtures.py` has the others."""

import numpy as np
import pytest

from keras_noisy import saving
from keras_noisy.saving._migrate import migrate_state
from tests.helpers import ROOT

AGENT_FILES = ["v1/ppo.keras", "v1/naf.weights.h5", "0.2.0/td3.weights.h5", "0.2.0/imitation.keras"]


@pytest.mark.parametrize("name", AGENT_FILES)
def test_every_agent_comes_with_the_same_keys(name):
    contents = saving.read_agent(ROOT / "tests/fixtures" / name)
    keys = "class settings other_settings build compile chosen_optimizer run_id state"
    assert set(contents) == set(keys.split())
    keys = "spaces defaults optimized scales_rewards may_fold_returns may_join_parts shared_layers"
    assert set(contents["build"]) == set(keys.split())
    keys = "optimizer steps_per_execution jit_compile run_eagerly overlap"
    assert set(contents["compile"]) == set(keys.split())
    assert not contents["build"]["may_fold_returns"]


def test_an_unbuilt_and_uncompiled_agent_stays_so():
    assert saving.migrate_build_config({}) == saving.migrate_compile_config({}) == {}


@pytest.mark.parametrize(
    ("config", "target_noise"),
    [
        ({"format_version": 1, "tau": 0.01}, 0),
        ({"format_version": 1, "tau": 0.01, "target_noise": 0.3}, 0.3),
        ({"format_version": 1, "tau": 0.01, "double": True}, None),
        ({"format_version": 1, "tau": 0.01, "normalize_rewards": "auto"}, None),
        ({"tau": 0.01}, None),
    ],
    ids=["NAF", "a subclass's own", "DQN", "SAC", "by hand"],
)
def test_only_the_first_naf_gets_a_target_noise(config, target_noise):
    assert saving.migrate_config(config).get("target_noise") == target_noise


@pytest.mark.parametrize(
    ("settings", "checksum"),
    [({"n_step": 1}, 77), ({"n_step": 3, "sequence_length": 4}, 77), ({"n_step": 3}, -1)],
)
def test_a_logged_data_set_is_forgotten_only_if_its_rows_were_summed(settings, checksum):
    state = {"replay": ["Uniform", 100, {"logged": [77, 5, 10]}]}
    contents = {"settings": settings, "build": {}, "compile": {}, "state": state}
    _, _, replay = migrate_state("agent", 1, contents)["state"]["replay"]
    assert replay == {"logged": [checksum, 5, 10], "logged_until": 15}


@pytest.mark.parametrize(
    ("after_the_gap", "lacking"),
    [([1, 1], [0, 1, 1]), ([1, 0], [0, 0, 0])],
    ids=["filled", "given"],
)
def test_next_masks_count_as_invented_only_if_they_are_as_they_were_filled_in(
    after_the_gap, lacking
):
    columns = {
        "observations": [np.array([0, 1, 5])],
        "next_observations": [np.array([1, 2, 6])],
        "terminations": np.zeros(3, bool),
        "truncations": np.zeros(3, bool),
        "action_masks": np.array([[1, 0], [0, 1], [1, 0]], bool),
        "next_action_masks": np.array([[0, 1], after_the_gap, [1, 1]], bool),
    }
    state = migrate_state("logged data set", 1, {"columns": columns})
    assert state["lacks_next_mask"].tolist() == lacking
