"""The lowest versions, and configs that another version of Keras wrote."""

import tomllib

import keras
import pytest

from keras_noisy._common.configs import for_this_keras
from tests.helpers import ROOT


def serialized(name, /, **config):
    return {"module": "keras.layers", "class_name": name, "config": config}


def test_an_argument_that_this_keras_lacks_is_dropped_only_if_it_is_unused():
    found = for_this_keras({"layers": [serialized("Flatten", name="a", use_gate=False)]})
    assert found == {"layers": [serialized("Flatten", name="a")]}
    for config in (serialized("Flatten", use_gate=True), serialized("LayerOfNextYear")):
        with pytest.raises(ValueError, match=f"which Keras {keras.__version__} lacks. Upgrade"):
            for_this_keras(config)


def test_ci_runs_the_lowest_versions_that_are_allowed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = sorted(f"{need.replace('>=', '==')}.0" for need in needs if ">=" in need)
    assert (ROOT / ".ci/lowest.txt").read_text().split() == lowest
