"""An export is tried before it takes its path, and refuses what `act` refuses."""

import sys
import uuid

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy.acting import _export, _policy_model, _proof, _validity
from keras_noisy.acting._agreement import action_fault
from keras_noisy.acting._trial_inputs import typical_states
from keras_noisy.actions import Reference, actions_for
from keras_noisy.agents import DQN, PPO
from tests.helpers import Counter, Random, assert_same, linear, quick, seed_keras

needs_litert = pytest.mark.skipif(
    int(keras.__version__.split(".")[1]) < 13, reason="This Keras has no export to LiteRT."
)
NAMES = {"tf_saved_model": "policy", "litert": "policy.tflite", "onnx": "policy.onnx"}
# `make test` starts LiteRT's converter and runtime for one test, and CI for all.
LITERT = pytest.param("litert", marks=[needs_litert, pytest.mark.slow])
FORMATS = ["tf_saved_model", LITERT, "onnx"]
BOX = spaces.Box(-1, 1, (2,))


class Week(Random):
    """Has a mask, a discrete part, and an action space that starts below 0."""

    def __init__(self):
        parts = spaces.Dict([("stock", BOX), ("day", spaces.Discrete(7))])
        super().__init__(parts, spaces.Discrete(3, start=-1))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": np.int8([1, 0, 1])}


def built(agent, env):
    agent.build_for(env)
    return agent


def dense(activation, outputs=3):
    hidden = keras.layers.Dense(8, activation)
    return keras.Sequential([keras.Input((2,)), hidden, keras.layers.Dense(outputs)])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def plain():
    seed_keras()
    return built(DQN(dense("gelu")), Random(BOX))


@pytest.fixture(scope="module")
def weekly():
    memory = keras.layers.SimpleRNN(2, return_sequences=True)
    network = keras.Sequential([keras.Input((None, 9)), memory, keras.layers.Dense(3)])
    return built(DQN(network, sequence_length=2), Week())


def week_inputs():
    """Row 0 is valid, and allows only action 1. Each other row has one fault."""
    inputs = {
        "day": np.zeros(8, np.int64),
        "stock": np.ones((8, 2), np.float32),
        "action_mask": np.int8([[0, 0, 1]] * 8),
        "state": np.full((8, 2), 0.5, np.float32),
    }
    inputs["stock"][1:4, 0] = np.nan, np.inf, 1e19
    inputs["day"][4:6] = 99, 2**32
    inputs["action_mask"][6:] = [0, 0, 0], [0, 2, 1]
    return inputs


def nested(inputs):
    observation = {"stock": inputs["stock"], "day": inputs["day"]}
    return [observation, inputs["action_mask"], inputs["state"]]


def assert_only_the_first_row_acts(action, state):
    assert_array_equal(action, [1] + [-2] * 7)
    assert_array_equal(np.asarray(state) == 0.5, [[False] * 2] + [[True] * 2] * 7)


def test_the_policy_model_marks_invalid_rows_and_saves_as_plain_keras(weekly, tmp_path):
    model = weekly.policy_model()
    model.save(tmp_path / "policy.keras")
    for each in (model, keras.saving.load_model(tmp_path / "policy.keras")):
        assert_only_the_first_row_acts(*each(nested(week_inputs())))


def test_a_saved_model_raises_for_invalid_rows_and_the_agent_stays_as_it_was(weekly, tmp_path):
    weekly.act({"stock": [1, 1], "day": 3}, action_mask=[1, 1, 1])
    before = weekly.get_state()
    weekly.export(tmp_path)
    assert_same(weekly.get_state(), before)
    policy = tf.saved_model.load(tmp_path)
    rows = [{name: x[row : row + 1] for name, x in week_inputs().items()} for row in range(8)]
    assert policy.serve(nested(rows[0]))[0] == 1
    for row in rows[1:]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="no action"):
            policy.signatures["serving_default"](**row)


def test_onnx_has_names_and_marks_invalid_rows(weekly, tmp_path):
    weekly.export(tmp_path / "policy.onnx", format="onnx", opset_version=13)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [each.name for each in session.get_inputs()] == list(week_inputs())
    assert [each.name for each in session.get_outputs()] == ["action", "next_state"]
    assert_only_the_first_row_acts(*session.run(None, week_inputs()))


@needs_litert
def test_litert_has_names_and_the_manuals_order_and_marks_invalid_rows(weekly, tmp_path):
    weekly.export(path := tmp_path / "policy.tflite", format="litert")
    outputs = Interpreter(str(path)).get_signature_runner()(**week_inputs())
    assert_only_the_first_row_acts(outputs["action"], outputs["next_state"])

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for entry, values in zip(interpreter.get_input_details(), week_inputs().values(), strict=True):
        interpreter.set_tensor(entry["index"], values[:1])
    interpreter.invoke()
    action, state = (interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details())
    assert action == 1
    assert_allclose(state, outputs["next_state"][:1], 1e-5)


@needs_litert
@pytest.mark.slow
def test_litert_gives_float64_actions_inside_their_space(tmp_path):
    actions = spaces.Box(-0.1, 0.1, (2,), np.float64)  # In float32, 0.1 rounds up.
    agent = built(PPO(linear([5, -0.5], inputs=2)), Random(BOX, actions))
    agent.export(path := tmp_path / "policy.tflite", format="litert")
    runner = Interpreter(str(path)).get_signature_runner()
    valid, invalid = runner(observation=np.float32([[0, 0], [0, np.nan]]))["action"]
    assert valid.dtype == np.float64 and valid in actions and np.isnan(invalid).all()
    assert_allclose(valid, [0.1, -0.05], 1e-6)


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"], indirect=True)
def test_onnx_runs_gelu(precision, tmp_path):
    agent = built(PPO(dense("gelu", outputs=2)), Random(BOX, spaces.Box(-9, 9, (2,))))
    agent.export(tmp_path / "policy.onnx", format="onnx")
    batch = np.float32([[1, -1], [0.3, 0.7]])
    [found] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": batch}
    )
    assert_allclose(found, agent.act_batch(batch), atol=1e-5 if precision == "float32" else 0.02)


@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_file_is_refused_and_the_earlier_one_stays(plain, format, tmp_path, monkeypatch):
    # With a name, a batch size and a dtype of the user's.
    signature = [tf.TensorSpec((3, 2), tf.float64, "Level")]
    plain.export(tmp_path / NAMES[format], format, input_signature=signature)
    before = files(tmp_path)
    monkeypatch.setattr(_policy_model, "strip_noise", lambda model: linear([0, 0, 1], inputs=2))
    with pytest.raises(ValueError, match="Nothing was exported.*differ from those of `act`"):
        plain.export(tmp_path / NAMES[format], format)
    assert files(tmp_path) == before


def test_a_file_that_acts_on_nan_is_refused(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(_validity, "check_floats", lambda x, limit: _validity.Checked(x, None))
    monkeypatch.setattr(_validity, "check_results", lambda decided, actions: [])
    with pytest.raises(ValueError, match="the value nan in 'observation'"):
        plain.export(tmp_path / "policy.onnx", format="onnx")


def test_a_drawn_state_that_the_network_cannot_take_is_left_out(tmp_path):
    agent = built(DQN(dense(keras.ops.log)), Random(BOX))
    agent.network.layers[0].set_weights([np.ones((2, 8)), np.zeros(8)])
    agent.export(tmp_path / "policy.onnx", format="onnx")
    agent.network.layers[0].set_weights([np.ones((2, 8)), np.full(8, -9)])
    with pytest.raises(ValueError, match="NaN or infinity in every state"):
        agent.export(tmp_path / "policy.onnx", format="onnx")


class Masked(Random):
    def reset(self, *, seed=None, options=None):
        size = np.sum(getattr(self.action_space, "nvec", 3))
        return super().reset(seed=seed)[0], {"action_mask": np.ones(size, np.int8)}


def logarithm(weights):
    """A network that gives NaN below 0, and infinities at 0."""
    inputs = keras.Input((1,))
    start = keras.initializers.Constant([weights])
    dense = keras.layers.Dense(len(weights), kernel_initializer=start)
    return keras.Model(inputs, dense(keras.ops.log(inputs)))


def run_export(agent, format, folder, **inputs):
    path = folder / NAMES[format]
    agent.export(path, format)
    if format == "onnx":
        return onnxruntime.InferenceSession(path).run(["action"], inputs)[0]
    return Interpreter(str(path)).get_signature_runner()(**inputs)["action"]


@pytest.mark.parametrize("format", FORMATS)
def test_nan_from_the_network_is_invalid_and_infinity_keeps_to_the_mask(format, tmp_path):
    agent = built(DQN(logarithm([-1, 1, 1])), Masked(spaces.Box(-1, 1, (1,))))
    observation = np.float32([[-1], [0], [0], [0]])
    mask = np.int8([[0, 1, 1], [0, 1, 1], [0, 0, 1], [1, 0, 1]])
    with np.errstate(divide="ignore"):
        assert_array_equal(agent.act_batch(observation[1:], action_mask=mask[1:]), [1, 2, 0])
    if format != "tf_saved_model":
        found = run_export(agent, format, tmp_path, observation=observation, action_mask=mask)
        assert_array_equal(found, [-1, 1, 2, 0])
        return
    assert_array_equal(agent.policy_model()([observation, mask]), [-1, 1, 2, 0])
    agent.export(tmp_path)
    policy = tf.saved_model.load(tmp_path)
    assert_array_equal(policy.serve([observation[1:], mask[1:]]), [1, 2, 0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="the network gave NaN"):
        policy.serve([observation, mask])


def test_an_infinite_box_action_is_invalid_and_a_file_that_acts_on_it_is_refused(
    tmp_path, monkeypatch
):
    agent = built(PPO(logarithm([1, 1])), Random(spaces.Box(-1, 1, (1,)), BOX))
    found = agent.policy_model()(np.float32([[-1], [0], [1]]))
    assert_array_equal(np.isnan(found), [[True, True], [True, True], [False, False]])
    monkeypatch.setattr(_validity, "check_results", lambda decided, actions: [])
    monkeypatch.setattr(_proof, "typical_states", lambda network, seen: [np.float32([[1], [0]])])
    with pytest.raises(ValueError, match="in a state that `act` refuses"):
        agent.export(tmp_path / "policy.onnx", format="onnx")


@needs_litert
@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent_class", "actions", "wanted"),
    [(DQN, spaces.Discrete(3), [2, 1, 0]), (PPO, spaces.MultiDiscrete([3, 2]), [2, 1, 1, 1, 0, 0])],
)
def test_a_masked_agent_exports_in_integers(agent_class, actions, wanted, tmp_path):
    size = np.sum(getattr(actions, "nvec", 3))
    agent = built(agent_class(linear(list(range(size)), inputs=2)), Masked(BOX, actions))
    masks = np.int8([[1, 1, 1, 1, 1], [1, 1, 0, 0, 1], [1, 0, 0, 1, 0]])[:, :size]
    rows = np.random.default_rng(0).uniform(-1, 1, (20, 1, 2)).astype("float32")
    agent.export(
        path := tmp_path / "policy.tflite",
        format="litert",
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: ([row, masks[:1]] for row in rows),
        inference_input_type=tf.int8,
    )
    runner = Interpreter(str(path)).get_signature_runner()
    found = runner(observation=np.zeros((3, 2), np.int8), action_mask=masks)["action"]
    assert_array_equal(found.ravel(), wanted)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_the_flat_formats_name_odd_keys_as_the_manual_says(format, tmp_path):
    names = {"a b": "a_b", "x角": "x_u89d2", "_id": "input_id", "action": "action_", "Up": "Up"}
    parts = spaces.Dict(dict.fromkeys(names, BOX))
    agent = built(DQN(hidden_units=2, noisy=False, dueling=False), Random(parts))
    batch = {key: values[None] for key, values in parts.sample().items()}
    found = run_export(agent, format, tmp_path, **{names[key]: batch[key] for key in names})
    assert_array_equal(found, agent.act_batch(batch))


def test_an_input_cannot_be_given_the_name_of_an_output(plain, tmp_path):
    signature = [tf.TensorSpec((None, 2), tf.float32, "action")]
    with pytest.raises(ValueError, match="the name of an output"):
        plain.export(tmp_path / "policy.onnx", format="onnx", input_signature=signature)


def test_a_file_that_does_not_run_is_refused(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(_export._onnx, "write", lambda _, path, *rest: path.write_text("junk"))
    with pytest.raises(ValueError, match="does not run in ONNX Runtime"):
        plain.export(tmp_path / "policy.onnx", format="onnx")
    assert not files(tmp_path)


def test_a_missing_runtime_is_named_before_anything_is_written(plain, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"onnxruntime.*\[onnx\]"):
        plain.export(tmp_path / "new" / "policy.onnx", format="onnx")
    assert not list(tmp_path.iterdir())


@needs_litert
@pytest.mark.slow
def test_quantisation_is_allowed_unless_it_changes_the_policy_or_hides_nan(plain, tmp_path):
    def options(size):
        rows = np.random.default_rng(0).uniform(-size, size, (50, 1, 1, 2)).astype("float32")
        return {
            "format": "litert",
            "optimizations": [tf.lite.Optimize.DEFAULT],
            "representative_dataset": lambda: map(list, rows),
        }

    path = tmp_path / "policy.tflite"
    plain.export(path, **options(1), inference_input_type=tf.int8)
    with pytest.raises(ValueError, match="on average.*less quantisation"):
        plain.export(path, **options(1000), inference_input_type=tf.int8)
    with pytest.raises(ValueError, match="NaN.*inference_input_type"):
        plain.export(path, **options(1))


def test_one_rename_replaces_a_saved_model_at_a_url(plain, monkeypatch):
    def refuse(*arguments, **options):
        raise tf.errors.UnavailableError(None, None, "no connection")

    url = f"ram://{uuid.uuid4().hex}/policy"
    built(DQN(linear([0, 0, 1])), Random(Counter.observation_space)).export(url)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no connection"):
        patch.setattr(tf.io.gfile, "rename", refuse)
        plain.export(url)
    assert tf.saved_model.load(url).serve(np.zeros((1, 1), "float32")) == 2

    renames = []
    rename = tf.io.gfile.rename

    def note_rename(source, path, overwrite):
        renames.append(path)
        rename(source, path, overwrite)

    monkeypatch.setattr(tf.io.gfile, "rename", note_rename)
    plain.export(url)
    assert renames == [f"{url}/saved_model.pb"]
    assert tf.saved_model.load(url).serve(np.ones((1, 2), "float32")) == plain.act([1, 1])


def test_with_no_stored_states_the_trial_follows_the_statistics():
    env = Random(spaces.Box(4990, 5010, (2,)))
    agent = quick(DQN, hidden_units=2, noisy=False, dueling=False, learning_starts=1000)
    agent.build_for(Random(spaces.Box(-np.inf, np.inf, (2,))))
    agent.fit(env, 40, verbose=0)
    [drawn] = typical_states(agent._parts.policy.network, seen=None)
    assert np.abs(drawn - 5000).max() < 50 and drawn.std() > 2


@pytest.mark.parametrize(
    ("found", "is_lossy", "fault"),
    [
        ([0, 0, 0], False, None),
        ([1, 0, 0], False, None),  # A near tie.
        ([0, 1, 0], False, "at worst"),
        ([0, 1, 0], True, None),
        ([2, 0, 0], True, "on average"),
        ([0, 0, 1], True, "the mask forbids"),
        ([0, 0, 3], True, "not in Discrete"),
    ],
)
def test_a_choice_is_judged_by_the_value_that_it_gives_up(found, is_lossy, fault):
    scores = np.float32([[101, 100.999, 100], [101, 100.97, 100], [101, -1e9, 100]])
    reference = Reference(np.zeros(3, int), scores, masks=scores > 0, rounding=1e-5)
    given = action_fault(np.array(found), reference, actions_for(spaces.Discrete(3)), is_lossy)
    assert given is None if fault is None else fault in given


@pytest.mark.parametrize(("error", "is_good"), [(0.4, True), (0.6, False), (np.nan, False)])
def test_a_box_action_is_judged_by_its_range(error, is_good):
    reference = Reference(np.float32([[1050]]), scores=None, masks=None, rounding=1e-5)
    actions = actions_for(spaces.Box(1000, 1100, (1,)))
    assert (action_fault(reference.actions + error, reference, actions, False) is None) == is_good


@pytest.mark.parametrize(
    ("space", "marker"),
    [
        (spaces.Discrete(3, start=5), -1),
        (spaces.Discrete(3, start=-1), -2),
        (spaces.MultiBinary(2), [-1, -1]),
        (spaces.MultiDiscrete([255, 255], np.uint8, start=[0, 1]), [255, 0]),
        (spaces.MultiDiscrete([2], np.int8, start=[-128]), [-126]),
    ],
)
def test_the_mark_of_an_invalid_row_lies_outside_the_space(space, marker):
    found = actions_for(space).no_action()
    assert found.dtype == space.dtype and found.tolist() == marker
