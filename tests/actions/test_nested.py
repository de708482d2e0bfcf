"""Actions that are a `Dict` or a `Tuple`, and Q-values for several decisions."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import keras_noisy as kn
from keras_noisy.actions import ManyDecisions, actions_for
from keras_noisy.envs import read_masks
from keras_noisy.envs._checks import require_legal
from tests.helpers import Random, assert_same, linear, quick

LINE = spaces.Box(-1, 1, (1,))
# The keys are not in sorted order, and the Box comes first.
MIXED = spaces.Dict(
    [
        ("power", spaces.Box(0, 100, (1,))),
        ("machine", spaces.Discrete(3, start=1)),
        ("extras", spaces.Tuple([spaces.Discrete(2), spaces.Box(-4, 0, ())])),
    ]
)
CHOICES = spaces.Dict([("b", spaces.Discrete(3)), ("a", spaces.MultiDiscrete([2, 2]))])
ACTION = {"power": [75], "machine": 3, "extras": (1, -3)}
MASK = {"power": None, "machine": np.int8([0, 1, 1]), "extras": (np.int8([1, 0]), None)}


class Masked(Random):
    def __init__(self):
        super().__init__(LINE, MIXED)

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": MASK}

    def step(self, action):
        assert action["machine"] != 1 and action["extras"][0] == 0
        return *super().step(action)[:4], {"action_mask": MASK}


def test_the_flat_form_has_the_choices_and_then_the_scaled_amounts():
    actions = actions_for(MIXED)
    flat = actions.from_env([ACTION])
    assert_array_equal(flat, [[2, 1, 0.5, -0.5]])
    [back] = actions.to_list(flat)
    assert MIXED.contains(back)
    assert_array_equal(actions.from_env(actions.to_env(flat)), flat)
    assert back["machine"] == 3 and back["power"] == 75 and back["extras"] == (1, -3)
    with pytest.raises(ValueError, match=r"must have the part \['machine'\]"):
        actions.from_env([{"power": [1], "extras": (0, 0)}])


@pytest.mark.parametrize(
    "masks",
    [
        [MASK],
        [{"machine": [0, 1, 1], "extras": ([1, 0],)}],
        {"machine": [[0, 1, 1]], "extras": ([[1, 0]], None)},
        np.int8([[0, 1, 1, 1, 0]]),
    ],
)
def test_a_mask_is_a_nest_over_the_discrete_parts(masks):
    assert_array_equal(read_masks(masks, actions_for(MIXED)), [[0, 1, 1, 1, 0]])


def test_a_mask_with_a_misspelt_key_is_refused():
    with pytest.raises(ValueError, match="nested as"):
        read_masks([{"machines": [0, 1, 1], "extras": None}], actions_for(MIXED))


def test_the_amounts_lie_around_the_means_of_the_choice():
    actions = actions_for(spaces.Tuple([spaces.Discrete(2), LINE]))
    distribution = actions.policy_distribution(log_stddev=-1.0, dtype="float32")
    outputs = tf.constant([[0.0, 1.0, -0.5, 0.25]])
    found = distribution.log_probability(outputs, tf.constant([[0.0, 0.1]]), None)
    wanted = special.log_softmax([0, 1])[0] + stats.norm.logpdf(0.1, -0.5, np.exp(-1))
    assert_allclose(found, [wanted], rtol=1e-5)
    assert_allclose(distribution.decide(outputs, None)["action"], [[1, 0.25]])
    assert_allclose(distribution.decide(outputs, np.array([[True, False]]))["action"], [[0, -0.5]])


def test_the_value_of_several_decisions_is_the_mean_of_their_choices():
    decisions = ManyDecisions([2, 3])
    values = tf.constant([[1.0, 9.0, 3.0, 5.0, 7.0]])
    assert_array_equal(decisions.value_of(values, tf.constant([[0, 1]])), [3])
    assert_array_equal(decisions.best(values, None), [[1, 2]])
    mask = tf.constant([[True, False, True, True, False]])
    assert_array_equal(decisions.best(values, mask), [[0, 1]])
    assert_array_equal(decisions.mask_rows(None, like=values), [[1, 1, 0], [1, 1, 1]])


def test_a_dqn_of_several_decisions_has_one_error():
    agent = quick(kn.agents.DQN, linear([1, 9, 3, 5, 7]), normalize_rewards=False)
    agent.compile(run_eagerly=True)
    agent.build_for(Random(LINE, spaces.MultiDiscrete([2, 3])))
    batch = kn.Transition([[0]], [[0, 1]], reward=[2], discount=[0.5], next_observation=[[0]])
    assert agent.train_on_batch(batch)["loss"] == pytest.approx((2 + 0.5 * 8 - 3) ** 2 / 2)


@pytest.mark.parametrize("strategy", ["EpsilonGreedy", "EpsilonZGreedy", "Boltzmann"])
def test_each_entry_explores_among_its_own_legal_choices(strategy):
    exploration = getattr(kn.exploration, strategy)(1.0)
    agent = kn.agents.DQN(linear([0] * 7), exploration=exploration, seed=0)
    agent.build_for(Random(LINE, CHOICES))
    mask = {"b": [[1, 0, 1]] * 200, "a": None}
    taken = agent.act_batch(np.zeros((200, 1)), explore=True, action_mask=mask)
    assert set(taken["b"]) == {0, 2}
    assert len(set(map(tuple, taken["a"]))) == 4


def test_a_data_set_keeps_the_form_of_the_space(tmp_path):
    steps = {"observations": [0, 1], "next_observations": [1, 1], "rewards": [0, 1]}
    action = ACTION | {"extras": (0, -3)}
    data = kn.Dataset(
        LINE, MIXED, actions=[action] * 2, terminations=[0, 1], action_masks=[MASK] * 2, **steps
    )
    data.save(tmp_path / "data.h5")
    assert_same(kn.Dataset.load(tmp_path / "data.h5").actions, data.actions)
    assert data.actions["machine"].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"Row 1 of `actions\['power'\]`"):
        kn.Dataset(
            LINE, MIXED, actions=[action, action | {"power": [101]}], terminations=[0, 1], **steps
        )


def small(agent_class, **settings):
    if agent_class is kn.agents.SAC:
        return quick(agent_class, hidden_units=4, optimizer="sgd", **settings)
    agent = agent_class(hidden_units=4, rollout_steps=8, batch_size=8, seed=0, **settings)
    agent.compile("sgd", jit_compile=False)
    return agent


@pytest.mark.parametrize("agent_class", [kn.agents.SAC, kn.agents.PPO])
@pytest.mark.slow
def test_mixed_actions_keep_to_a_mask_and_resume_exactly(agent_class, tmp_path):
    agent = small(agent_class)
    agent.fit(gym.vector.SyncVectorEnv([Masked] * 2), 24, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        with each.interact(LINE, MIXED, verbose=0) as run:
            for _ in range(8):
                assert run.act([0], MASK)["machine"] != 1
                run.observe(1.0, [0], False, False, MASK)
    assert agent.updates
    assert_same(agent.get_weights(), loaded.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("agent_class", [kn.agents.SAC, kn.agents.PPO])
def test_every_export_has_an_output_and_a_mask_for_each_part(agent_class, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = small(agent_class)
    agent.build_for(Masked())
    agent.export(tmp_path / "policy.tflite", format="litert")
    agent.export(tmp_path / "policy.onnx", format="onnx")
    agent.export(tmp_path / "policy")
    wanted = agent.act([0.5], action_mask=MASK)
    masks = {"machine": np.int8([[0, 1, 1]]), "extras": (np.int8([[1, 0]]),)}
    served = tf.saved_model.load(tmp_path / "policy").serve([np.float32([[0.5]]), masks])
    assert served["action_machine"][0] == wanted["machine"]
    inputs = {
        "observation": np.float32([[0.5]]),
        "action_mask_machine": masks["machine"],
        "action_mask_extras_0": masks["extras"][0],
    }
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_allclose(session.run(["action_power"], inputs)[0][0], wanted["power"], rtol=1e-4)


def test_mixed_actions_are_imitated():
    wanted = ACTION | {"extras": (0, -3)}
    agent = kn.agents.Imitation(
        linear([0] * 15), batches_per_epoch=40, rollouts_per_epoch=4, seed=0
    )
    agent.compile(keras.optimizers.SGD(0.5), jit_compile=False)
    agent.fit(kn.Problem(Masked(), lambda *_: wanted), epochs=1, verbose=0)
    found = agent.act([0], action_mask=MASK)
    assert found["machine"] == 3
    assert_allclose([found["power"][0], found["extras"][1]], [75, -3], rtol=0.03)


def test_each_algorithm_names_the_agents_for_an_action_that_it_lacks():
    with pytest.raises(
        ValueError, match="DQN needs discrete actions. Use `kn.agents.PPO` or `SAC`"
    ):
        kn.agents.DQN().build_for(Masked())
    with pytest.raises(ValueError, match="SAC needs a Box of actions. Use `kn.agents.DQN`"):
        kn.agents.SAC().build_for(Random(LINE, CHOICES))


def test_text_is_left_out_of_an_observation():
    space = spaces.Dict(mission=spaces.Text(5), place=LINE)
    agent = quick(hidden_units=4, optimizer="sgd")
    agent.compile(run_eagerly=True)
    agent.fit(Random(space), 16, verbose=0)
    assert agent.act({"mission": "go", "place": [0.5]}) == agent.act({"place": [0.5]})
    lines = []
    agent.summary(print_fn=lines.append)
    assert " Text, which no network gets: mission" in lines


def test_errors_name_the_part():
    actions = actions_for(MIXED)
    with pytest.raises(ValueError, match=r"the part \['machine'\]"):
        actions.from_env([ACTION | {"machine": 0}])
    with pytest.raises(ValueError, match="has the key 'Machine'"):
        read_masks([MASK | {"Machine": [1, 1, 1]}], actions)
    with pytest.raises(ValueError, match=r"no action for the part \['extras', 0\]"):
        require_legal(np.array([[1, 1, 1, 0, 0]], bool), actions)
