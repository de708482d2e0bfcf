import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.envs import open_stepper
from tests.agents.corridor import student
from tests.distributed.test_modes import InProcess
from tests.envs.scripted import FORMS, Scripted, collector, episodes_of, in_form
from tests.helpers import stored

BYTES, INTS = Box(0, 255, (2,), np.uint8), Box(0, 9, (2,), np.int32)
MASKED = {"legal": np.int8([1, 1, 0])}


def first_step(**script):
    stepper = open_stepper(Scripted(at=1, **script))
    stepper.reset(0)
    stepper.use(stepper.detect_spaces("auto"))
    return stepper.step(np.zeros((1, *stepper.spaces.actions.shape), int))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"space": Discrete(5), "observation": 7}, r"holds 7 .* lie in Discrete\(5\)"),
        ({"space": Discrete(5), "observation": -1}, "holds -1"),
        ({"space": Discrete(5), "observation": 2.7}, "holds 2.7"),
        ({"space": Discrete(2, start=3), "observation": 0}, "holds 0"),
        ({"space": MultiDiscrete([2, 5]), "observation": [3, 3]}, "holds 3"),
        ({"space": MultiBinary(2), "observation": [0, 2]}, "holds 2"),
        ({"space": MultiBinary(2), "observation": [0, 256]}, "holds 256"),
        ({"space": BYTES, "observation": [0, 0.5]}, "holds 0.5 .* uint8 cannot"),
        ({"space": BYTES, "observation": np.int8([0, -1])}, "holds -1 .* uint8 cannot"),
        ({"space": Box(0, 1, (1,), np.float16), "observation": [1e6]}, "float16 cannot"),
        ({"space": Dict(a=INTS), "observation": {"b": 1}}, r"the part \['a'\]"),
        ({"space": Dict(a=INTS), "observation": {"a": 1}}, r"'a' of shape \(2,\)"),
        ({"observation": np.zeros(3)}, r"shape \(2,\).* shape \(3,\)"),
        ({"observation": [1, [2, 3]]}, "ragged"),
        ({"observation": ["a", "b"]}, "numeric"),
        ({"observation": np.float32([0, -1e30])}, r"holds -1e\+30 .* square overflows"),
        ({"reward": 1e18}, r"the reward is 1e\+18, .* square overflows"),
        ({"reward": np.ones(2)}, r"the reward must be one value.* shape \(2,\)"),
        ({"terminated": np.zeros(2, bool)}, "`terminated` must be one value"),
        ({"truncated": "False"}, "`truncated` must be numeric"),
        ({**MASKED, "mask": [0, -np.inf, 0]}, "1 for each legal action and 0.*-inf"),
        ({**MASKED, "mask": np.int8([0, 2, 1])}, "1 for each legal action and 0"),
        ({**MASKED, "mask": [0, 0, 0]}, "allows no action"),
        ({**MASKED, "mask": [1, 1]}, r"mask must have shape \(3,\)"),
        ({**MASKED, "mask": None}, "is missing"),
        ({"actions": MultiDiscrete([1, 2]), **MASKED, "mask": [0, 1, 1]}, "for entry 0"),
        ({"actions": MultiDiscrete([1, 2]), **MASKED, "mask": ([1, 1], [1])}, r"sizes \[1, 2\]"),
    ],
)
def test_a_bad_value_is_named(script, message):
    with pytest.raises(ValueError, match=f"{message}.*`step` of Scripted"):
        first_step(**script)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "script",
    [
        {"space": INTS, "observation": [0, np.nan]},
        {"space": Discrete(2), "observation": np.inf},
        {"observation": [0, 1e300]},
        {"observation": np.float32([np.nan, 0])},
        {"reward": np.float16("inf")},
        {"terminated": np.nan},
    ],
)
def test_what_is_not_finite_has_its_own_error(script):
    with pytest.raises(FloatingPointError, match="not finite"):
        first_step(**script)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "script",
    [
        {"observation": [5, -9e17]},
        {"observation": np.float16([6e4, 0])},
        {"space": BYTES, "observation": [3.0, 255.0]},
        {"space": INTS, "observation": np.int64([-4, 99])},
        {"space": Discrete(5), "observation": 4.0},
        {"space": MultiBinary(2), "observation": [True, False]},
        {"reward": np.array(1), "terminated": 0, "truncated": None},
        {"reward": np.ones((1, 1)), "terminated": np.array([False])},
        {**MASKED, "mask": [1.0, -0.0, 0.0]},
        {**MASKED, "mask": (True, False, True)},
        {**MASKED, "mask": [0, 0, 0], "truncated": True},
    ],
)
def test_what_converts_without_loss_is_taken(script):
    view, rewards, terminated, *_ = first_step(**script)
    assert list(rewards) == [1] and list(terminated) == [False]
    for name, array in (("observation", view[0]), ("mask", view[-1])):
        if name in script:
            assert_array_equal(array[0], np.asarray(script[name], array.dtype))


@pytest.mark.parametrize("form", FORMS)
def test_the_steps_before_a_fault_are_kept_and_the_agent_trains_on(form):
    agent, good = collector(n_step=3), 24 if form == "single" else 48
    faults = [{"observation": 7}, {"observation": [1, 2]}, {"mask": np.zeros(3)}, {"reward": 1e25}]
    make = functools.partial(Scripted, Discrete(5), **MASKED)
    for count, fault in enumerate(faults, 1):
        with pytest.raises(ValueError, match=f"at step {count * good + 1}: .* of Scripted"):
            agent.fit(steps=99, verbose=0, **in_form(form, functools.partial(make, **fault)))
        assert agent.env_steps == len(agent.replay) == count * good
    agent.fit(make(), 5, verbose=0)
    rows = stored(agent)
    assert rows["next_observation_0"].max() < 5 and rows["reward"].max() < 3
    assert rows["next_action_mask"].any(1).all() and len(agent.replay) == 4 * good + 5


def test_a_bad_reset_keeps_the_episode_before_it():
    env, agent = Scripted(), collector()
    reset = env.reset
    env.reset = lambda **options: ([np.nan, 0], {}) if env.total else reset(**options)
    with pytest.raises(FloatingPointError, match="at step 5: .*`reset` of Scripted"):
        agent.fit(env, 9, verbose=0)
    assert_array_equal(stored(agent)["discount"] > 0, [True, True, True, False])


def test_an_environment_is_named_by_its_id():
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: [reward] * 2)
    with pytest.raises(ValueError, match="at step 1: the reward .* of CartPole-v1"):
        collector().fit(env, 5, verbose=0)


def test_a_workers_fault_keeps_its_good_steps():
    agent = collector()
    with pytest.raises(ValueError, match="at step 25: expected one observation.* of Scripted"):
        agent.fit(lambda: Scripted(observation=[0]), 99, workers=InProcess(1), verbose=0)
    assert len(agent.replay) == 24


def test_evaluation_validation_and_imitation_are_checked():
    agent, bad = collector(), functools.partial(Scripted, at=6, observation=[0, np.nan])
    with pytest.raises(FloatingPointError, match="at step 2 of episode 2: .* holds nan"):
        agent.evaluate(bad, verbose=0)
    with pytest.raises(FloatingPointError, match="Evaluation stopped"):
        agent.fit(Scripted(), 4, validation_env=bad, verbose=0)
    with pytest.raises(ValueError, match="'odd' is bad, at step 2 of episode 2: the reward must"):
        student().fit(kn.Problem(Scripted(at=6, reward=[1, 2]), None, name="odd"), epochs=1)


def test_what_a_user_passes_is_checked():
    agent = collector()
    agent.build_for(Scripted(BYTES))
    good = kn.Transition([[1, 2]], [0], [1], [1], [[1, 2]])
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        agent.act([0.5, 0.5])
    with pytest.raises(ValueError, match=r"returns \(observation, info\)"):
        agent.act(Scripted(BYTES).reset())
    for change, message in [
        ({"next_observation": [[1, 300]]}, "uint8 cannot hold"),
        ({"reward": [-1e25]}, "square overflows"),
        ({"next_action_mask": [[0, -np.inf, 0]]}, "1 for each legal action"),
    ]:
        for route in (agent.replay.add, agent.train_on_batch):
            with pytest.raises(ValueError, match=message):
                route(good._replace(**change))
    assert len(agent.replay) == agent.updates == 0


def test_a_reward_may_be_one_array_that_changes():
    class Reusing(Scripted):
        reward = np.zeros(1)

        def step(self, action):
            observation, _, ended, *rest = super().step(action)
            self.reward[0] = ended
            return observation, self.reward, ended, *rest

    agent = collector()
    assert episodes_of(agent, 10, env=Reusing()) == [(1, 4)] * 2
    assert_array_equal(stored(agent)["reward"], [0, 0, 0, 1, 0, 0, 0, 1, 0, 0])
    assert agent.evaluate(Reusing(), 2, verbose=0)["returns"] == [1, 1]


class NoReset(gym.Env):
    observation_space = action_space = Discrete(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collector().build_for(NoReset()), "NoReset has no `reset`. Define"),
        (lambda: collector().build_for(gym.wrappers.FlattenObservation(NoReset())), "no `reset`"),
        (lambda: kn.agents.DQN(learning_rate=1e-3), "`learning_rate`. Pass it to `compile`"),
        (lambda: kn.agents.PPO(optimizer="adam"), "Pass it to `compile`"),
        (lambda: kn.agents.PPO(num_envs=2), "Pass it to `fit`"),
        (lambda: kn.agents.Rainbow(gama=0.9), "Did you mean `gamma`"),
        (lambda: collector().evaluate(Scripted(), explore="False"), "explore='False'"),
        (lambda: collector().save("a.keras", include_replay="no"), "include_replay='no'"),
        (lambda: collector().save("a.keras", overwrite="no"), "overwrite='no'"),
    ],
)
def test_a_mistake_is_told_its_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_keras_own_keywords_pass():
    assert kn.agents.DQN(name="mine", dtype="float32", trainable=True).name == "mine"
