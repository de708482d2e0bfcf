"""Files of released formats must open, whole, for ever. Never rewrite those of a release.

`python -m tests.test_fixtures FOLDER` writes a set for a new format version.
"""

import json
import shutil
import sqlite3
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import _saving
from tests.helpers import ROOT, assert_same
from tests.layers import models

V1 = ROOT / "tests/fixtures/v1"
AGENTS = {
    "rainbow.keras": "CartPole-v1",
    "naf.weights.h5": "Pendulum-v1",
    "ppo.keras": "CartPole-v1",
}
SMALL = {"hidden_units": 4, "seed": 0}


def make(name):
    if name == "ppo.keras":
        return kn.agents.PPO(rollout_steps=20, noisy=True, **SMALL)
    if name == "rainbow.keras":
        return kn.agents.Rainbow(learning_starts=20, normalize_observations=True, **SMALL)
    return kn.agents.NAF(learning_starts=20, exploration=kn.exploration.ParameterNoise(), **SMALL)


def outputs(agent):
    observations = np.linspace(-1, 1, 12).reshape(-1, agent.network.input.shape[1])
    return np.concatenate([x.ravel() for x in keras.tree.flatten(agent.predict(observations))])


def every_layer():
    flat, image = keras.Input((4,)), keras.Input((3, 3, 4))
    ends = [
        models.apply(make(), image if k == "conv" else flat) for k, make in models.MAKERS.items()
    ]
    return keras.Model(
        [flat, image], keras.layers.concatenate([keras.layers.Flatten()(x) for x in ends])
    )


def layer_outputs(model):
    return np.ravel(model([np.ones((1, 4)), np.ones((1, 3, 3, 4))]))


def write(folder):
    expected = {}
    for name, env in AGENTS.items():
        agent, logs = make(name), [folder / "sigma.csv", f"sqlite:///{folder}/sigma.db"]
        loggers = [kn.callbacks.SigmaLogger(log) for log in logs if name == "rainbow.keras"]
        agent.fit(env, 60, steps_per_epoch=30, callbacks=loggers, verbose=0)
        (agent.save if name.endswith(".keras") else agent.save_weights)(folder / name)
        expected[name] = outputs(agent).tolist()
    model = every_layer()
    model.save(folder / "layers.keras")
    expected["layers.keras"] = layer_outputs(model).tolist()
    (folder / "outputs.json").write_text(json.dumps(expected) + "\n")


def expected(name):
    return json.loads((V1 / "outputs.json").read_text())[name]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_opens_whole_and_trains_on(name):
    agent = keras.saving.load_model(V1 / name) if name.endswith(".keras") else make(name)
    if not agent.built:
        agent.load_weights(V1 / name)
    assert_allclose(outputs(agent), expected(name), atol=1e-4)
    assert_same(agent.get_state(), _saving.read(V1 / name)["state"])
    agent.jit_compile, updates = False, agent.updates
    agent.fit(AGENTS[name], 20, verbose=0)
    assert agent.env_steps == 80 and agent.updates > updates > 0


def test_a_model_with_every_layer_opens():
    model = keras.saving.load_model(V1 / "layers.keras")
    assert_allclose(layer_outputs(model), expected("layers.keras"), atol=1e-4)


def test_sigma_logs_are_read_and_appended_to(tmp_path):
    for name in ("sigma.csv", "sigma.db"):
        shutil.copy(V1 / name, tmp_path)
    logs = [tmp_path / "sigma.csv", f"sqlite:///{tmp_path}/sigma.db"]
    agent = keras.saving.load_model(V1 / "rainbow.keras")
    agent.fit(
        "CartPole-v1", 1, callbacks=[kn.callbacks.SigmaLogger(log) for log in logs], verbose=0
    )
    assert list(kn.plots.sigma(logs[0]).axes[0].lines[0].get_xdata()) == [30, 60, 61]
    steps = sqlite3.connect(tmp_path / "sigma.db").execute("SELECT DISTINCT step FROM sigma")
    assert sorted(steps) == [(30,), (60,), (61,)]


if __name__ == "__main__":
    write(Path(sys.argv[1]))
