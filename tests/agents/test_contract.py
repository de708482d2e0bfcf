"""What every agent promises. A new agent joins by an entry in `contract.CASES`."""

import contextlib
import json
import zipfile
from types import SimpleNamespace

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import keras_noisy as kn
from keras_noisy.saving import read_state
from tests.agents.contract import (
    CASES,
    COMPILED,
    ENVS,
    FIRST_STEPS,
    QUICK,
    SECOND_STEPS,
    THOROUGH,
    make,
    train,
)
from tests.helpers import assert_same, events, run_python, slow_but_for

HAS_LITERT = int(keras.__version__.split(".")[1]) >= 13

RESUME = """
import pathlib, sys, keras
from tests.agents.contract import SECOND_STEPS, make, train
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    from_weights = make(folder.name)
    from_weights.load_weights(folder / "agent.weights.h5")
    agents = {"h5": from_weights, "keras": keras.saving.load_model(folder / "agent.keras")}
    for kind, agent in agents.items():
        train(agent, folder.name, SECOND_STEPS)
        agent.save_weights(folder / f"resumed-{kind}.weights.h5")
"""

SERVE = """
import json, pathlib, sys
import numpy as np, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
results = {}
for path in pathlib.Path(sys.argv[1]).glob("*/policy*"):
    inputs = dict(np.load(path.with_name("inputs.npz")))
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        run = lambda x: session.run(None, x)
    elif path.suffix == ".tflite":
        runner = Interpreter(str(path)).get_signature_runner()
        run = lambda x: list(runner(**x).values())
    else:
        model = tf.saved_model.load(path)
        pack = lambda x: list(x.values()) if len(x) > 1 else x["observation"]
        run = lambda x: tf.nest.flatten(model.serve(pack(x)))
    cuts = [slice(0, 1), slice(1, 8), slice(8, None)]
    actions = [run({name: array[cut] for name, array in inputs.items()})[0] for cut in cuts]
    results[f"{path.parent.name}/{path.name}"] = np.concatenate(actions).tolist()
assert "keras_noisy" not in sys.modules
print(json.dumps(results))
"""


class Compilations:
    """Counts traces, and the shapes that compiled functions are called with, which XLA keys on."""

    def __init__(self, patch):
        self.seen = set()
        function = tf.function
        constant = tf.constant

        def count_trace(*arguments, **options):
            self.seen.add(object())
            return function(*arguments, **options)

        def count_shape(value, *arguments, **options):
            if tf.executing_eagerly():
                self.seen.add((np.shape(value), str(np.asarray(value).dtype)))
            return constant(value, *arguments, **options)

        patch.setattr(tf, "function", count_trace)
        patch.setattr(tf, "constant", count_shape)


def export_and_act(agent, name, folder):
    """Exports the policy, and returns what `act` does on the inputs that it leaves beside it."""
    env = gym.make(ENVS[name])
    rng = np.random.default_rng(0)
    env.observation_space.seed(0)
    inputs = {"observation": np.array([env.observation_space.sample() for _ in range(1000)])}
    masks = [None] * 1000
    if "action_mask" in env.reset()[1]:
        three_actions = rng.integers(6, size=(1000, 3))
        masks = np.eye(6, dtype=np.int8)[three_actions].max(1)
        inputs["action_mask"] = masks
    if agent.sequence_length:
        state_size = agent.policy_model().inputs[-1].shape[-1]
        inputs["state"] = np.zeros((1000, state_size), np.float32)
    np.savez(folder / "inputs", **inputs)

    def act(count):
        for observation, mask in zip(inputs["observation"][:count], masks, strict=False):
            agent.reset_state()
            yield agent.act(observation, action_mask=mask)

    # So short a training may leave one action best everywhere, which any export would match.
    trained = agent.get_weights()
    for _ in range(30):
        if len(np.unique(list(act(50)))) > 1:
            break
        for weight in agent.network.trainable_weights:
            weight.assign(rng.normal(0, 1, weight.shape) * (weight.name != "bias"))
    agent.export(folder / "policy")
    if name in THOROUGH:
        lacking = pytest.raises(ValueError, match="needs Keras 3.13")
        with contextlib.nullcontext() if HAS_LITERT else lacking:
            agent.export(folder / "policy.tflite", format="litert")
        agent.export(folder / "policy.onnx", format="onnx")
    actions = list(act(1000))
    agent.set_weights(trained)
    return actions


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Trains each agent that a selected test needs, saves it, trains it on, and exports it."""
    tests = [test for test in request.session.items if test.path == request.path]
    names = {test.callspec.params["name"] for test in tests if "runs" in test.fixturenames}
    root = tmp_path_factory.mktemp("contract")
    found = {}
    for name in sorted(names):
        agent = make(name)
        folder = root / name
        with pytest.MonkeyPatch.context() as patch:
            compilations = Compilations(patch)
            train(agent, name, FIRST_STEPS)
            agent.save(folder / "agent.keras")
            agent.save_weights(folder / "agent.weights.h5")
            warm = set(compilations.seen)
            train(agent, name, SECOND_STEPS)
            late = compilations.seen - warm
        agent.save_weights(folder / "whole.weights.h5")
        actions = export_and_act(agent, name, folder)
        found[name] = SimpleNamespace(
            agent=agent, folder=folder, warm=warm, late=late, actions=actions
        )
    run_python(RESUME, root)
    served = json.loads(run_python(SERVE, root).splitlines()[-1])
    for name, run in found.items():
        run.served = {key: value for key, value in served.items() if key.startswith(f"{name}/")}
    return found


def state(path):
    return read_state(path, "agent")["state"]


def test_every_agent_class_has_a_case():
    exported = (getattr(kn.agents, name) for name in kn.agents.__all__)
    classes = {cls.__name__ for cls in exported if issubclass(cls, kn.agents.Agent)}
    # Imitation's `fit` takes problems, so its own tests hold it to the contract.
    assert classes - {cls.__name__ for make in CASES.values() for cls in type(make()).mro()} == {
        "SupervisedAgent",
        "Imitation",
    }


@pytest.mark.parametrize("kind", ["keras", "h5"])
@pytest.mark.parametrize("name", slow_but_for(QUICK, CASES))
def test_resuming_in_a_new_process_gives_the_same_bits(runs, name, kind):
    folder = runs[name].folder
    whole = state(folder / "whole.weights.h5")
    assert_same(state(folder / f"resumed-{kind}.weights.h5"), whole)
    assert (
        whole["progress"]["updates"] > state(folder / "agent.weights.h5")["progress"]["updates"] > 0
    )
    with zipfile.ZipFile(folder / "agent.keras") as archive:
        assert json.loads(archive.read("config.json"))["config"]["format_version"] == 2


def summary(agent):
    lines = []
    agent.summary(print_fn=lines.append)
    return "\n".join(lines)


@pytest.mark.parametrize("name", slow_but_for(QUICK, COMPILED))
def test_it_learns_with_xla(runs, name):
    assert "\n Learns with: XLA" in summary(runs[name].agent)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in COMPILED])
def test_the_others_learn_with_xla_by_default_too(name):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    agent = CASES[name]()
    history = agent.fit(ENVS[name], FIRST_STEPS, num_envs=2, verbose=0).history
    assert agent.updates and np.isfinite(history["loss"]).all()
    assert "\n Learns with: XLA" in summary(agent)


@pytest.mark.parametrize("name", slow_but_for(QUICK, CASES))
class TestContract:
    def test_it_acts_with_numpy(self, runs, name):
        assert " Acts with: NumPy" in summary(runs[name].agent).splitlines()

    def test_a_weights_file_restores_the_whole_state(self, runs, name):
        agent = make(name)
        path = runs[name].folder / "agent.weights.h5"
        agent.load_weights(path)
        assert_same(agent.get_state(), state(path))

    def test_nothing_is_traced_or_compiled_after_the_first_fit(self, runs, name):
        assert runs[name].warm and not runs[name].late

    def test_exports_give_the_actions_of_act(self, runs, name):
        run = runs[name]
        assert len(run.served) == (2 + HAS_LITERT if name in THOROUGH else 1)
        assert len(np.unique(run.actions)) > 1
        for actions in run.served.values():
            np.testing.assert_allclose(actions, run.actions, atol=1e-4)

    def test_the_same_seed_gives_the_same_bits_with_stock_callbacks_on(self, runs, name, tmp_path):
        agent = make(name)
        if name not in THOROUGH:  # The trained agent takes the new one's state, to save a trace.
            agent.compile()
            agent.build_for(ENVS[name])
            runs[name].agent.set_state(agent.get_state())
            agent = runs[name].agent
        stock = [
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.ModelCheckpoint(
                tmp_path / "best.keras", "val_episode_return", save_best_only=True
            ),
            callbacks.EarlyStopping("episode_return", patience=9),
            callbacks.ReduceLROnPlateau("loss", patience=9),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate),
            callbacks.BackupAndRestore(str(tmp_path / "backup")),
            callbacks.TerminateOnNaN(),
            callbacks.TensorBoard(tmp_path / "stock"),
            kn.callbacks.NoisyTensorBoard(tmp_path / "noisy"),
        ]
        validation = {"validation_env": ENVS[name], "validation_episodes": 1}
        history = train(agent, name, FIRST_STEPS, callbacks=stock, **validation).history
        assert_same(agent.get_state(), state(runs[name].folder / "agent.weights.h5"))
        assert {len(values) for values in history.values()} == {3}
        assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
        best = keras.saving.load_model(tmp_path / "best.keras")
        assert best.env_steps == history["step"][np.argmax(history["val_episode_return"])]
        logged = events(tmp_path / "noisy")
        assert [event.step for event in logged.Scalars("train/step")] == [50, 100, 102]
        assert any(node.name.startswith("update/") for node in logged.Graph().node)
        for path in kn.layers.noisy_layers(agent.network):
            assert len(logged.Scalars(f"sigma/online/{path}")) == 4
        assert "epoch_loss" in events(tmp_path / "stock/train").Tags()["tensors"]
