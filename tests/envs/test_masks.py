import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.envs import open_stepper
from tests.agents.corridor import student
from tests.distributed.test_modes import InProcess
from tests.envs.scripted import FORMS, Scripted, collector, in_form
from tests.helpers import Counter, stored


class WithMethod(Counter):
    """Only the action `count % 2` is legal."""

    def action_masks(self):
        return [self.count % 2 == 0, self.count % 2 == 1]


def wrapped():
    return gym.wrappers.TimeLimit(WithMethod(3), 9)


@pytest.fixture(scope="module")
def shared_agent():
    return collector()


@pytest.mark.parametrize("form", [*FORMS, "async", "workers"])
def test_action_masks_is_used(shared_agent, form):
    agent = shared_agent
    steps_before = agent.env_steps
    if form == "async":
        env = gym.vector.AsyncVectorEnv([wrapped] * 2)
        agent.fit(gym.wrappers.vector.RecordEpisodeStatistics(env), 30, verbose=0)
        env.close()
    elif form == "workers":
        agent.fit(wrapped, 30, workers=InProcess(1), verbose=0)
    else:
        agent.fit(steps=30, verbose=0, **in_form(form, wrapped))
    rows = {name: column[steps_before:] for name, column in stored(agent).items()}
    assert len(rows["action"]) >= 30
    assert_array_equal(rows["action"], rows["observation_0"][:, 0] % 2)
    following = rows["next_action_mask"].argmax(1) != rows["action"]
    assert following[rows["discount"] > 0].all()


@pytest.mark.parametrize("env", [wrapped, lambda: Counter(masked=True)])
def test_an_agent_built_for_spaces_takes_the_mask_of_its_first_environment(env):
    agent = collector()
    agent.build_for(observation_space=Counter.observation_space, action_space=Counter.action_space)
    agent.fit(env, 30, verbose=0)
    rows = stored(agent)
    assert_array_equal(rows["action"], rows["observation_0"][:, 0] % 2)


def test_an_agent_that_learned_without_a_mask_refuses_one(tmp_path):
    agent = collector()
    agent.fit(Counter(), 5, verbose=0)
    for call in (agent.fit, agent.evaluate):
        with pytest.raises(ValueError, match="learned without a mask.*mask_key=None"):
            call(wrapped, 5, verbose=0)
    agent.save_weights(tmp_path / "agent.weights.h5")
    ignoring = collector(mask_key=None)
    ignoring.load_weights(tmp_path / "agent.weights.h5")
    ignoring.fit(wrapped, 5, verbose=0)
    assert len(ignoring.replay) == 10 and "action_mask" not in stored(ignoring)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", [None, [0, 0, 0]])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_target_needs_the_mask_of_a_truncated_step_alone(form, mask, end):
    stepper = open_stepper(
        **in_form(form, lambda: Scripted(legal=[1, 1, 0], at=1, mask=mask, **{end: True}))
    )
    stepper.needs_truncated_masks = True
    stepper.reset(0)
    stepper.use(stepper.detect_spaces("auto"))
    actions = np.zeros(stepper.num_envs, int)
    if end == "terminated":
        assert all(stepper.step(actions)[2])
    else:
        with pytest.raises(ValueError, match="truncated"):
            stepper.step(actions)


def test_fit_refuses_a_truncation_whose_mask_is_gone():
    env = gym.vector.SyncVectorEnv(
        [lambda: WithMethod(3, truncates=True)], autoreset_mode="SameStep"
    )
    agent = collector()
    with pytest.raises(ValueError, match="step 3: an episode was truncated.*NEXT_STEP"):
        agent.fit(env, 9, verbose=0)
    assert agent.evaluate(env, 1, verbose=0)["returns"] == [3]


def test_action_masks_may_be_a_property():
    class WithProperty(Counter):
        action_masks = property(WithMethod.action_masks)

    agent = collector()
    agent.fit(WithProperty, 12, verbose=0)
    assert_array_equal(stored(agent)["action"], [0, 1, 0] * 4)


@pytest.mark.parametrize("form", ["single", "NextStep"])
def test_a_mask_that_reset_did_not_give_is_refused(form):
    stepper = open_stepper(**in_form(form, lambda: Scripted(at=None, mask=[1, 0, 0])))
    stepper.reset(0)
    stepper.use(stepper.detect_spaces("auto"))
    with pytest.raises(ValueError, match="though `reset` gave none"):
        stepper.step(np.zeros(stepper.num_envs, int))


def test_action_masks_is_left_alone_where_it_does_not_apply():
    other_actions = gym.wrappers.TransformAction(wrapped(), lambda a: a % 2, spaces.Discrete(4))
    for env, mask_key in ((other_actions, "auto"), (wrapped(), None)):
        stepper = open_stepper(env)
        stepper.reset(0)
        assert stepper.detect_spaces(mask_key).mask_key is None


@pytest.mark.parametrize("mask", [(np.int8([0, 1]), np.int8([0, 0, 1])), [0, 1, 0, 0, 1]])
def test_every_route_takes_each_form_of_a_multi_discrete_mask(mask):
    def make():
        return Scripted(actions=spaces.MultiDiscrete([2, 3]), legal=mask)

    agent = kn.agents.PPO(hidden_units=2, seed=0)
    for form in FORMS:
        stepper = open_stepper(**in_form(form, make))
        stepper.reset(0)
        stepper.use(stepper.detect_spaces("auto"))
        for _ in range(4):
            view = stepper.step(np.ones((stepper.num_envs, 2), int))[0]
            assert_array_equal(view[-1][0], [0, 1, 0, 0, 1])
    assert_array_equal(stepper.spaces.checked([[0, 0]], [mask])[-1], [[0, 1, 0, 0, 1]])
    agent.build_for(make)
    assert_array_equal(agent.act([0, 0], action_mask=mask), [1, 2])


def test_the_newest_of_stacked_masks_counts():
    space = spaces.Dict(x=Counter.observation_space, action_mask=spaces.MultiBinary(2))
    env = gym.wrappers.TransformObservation(
        Counter(), lambda x: {"x": x, "action_mask": np.eye(2, dtype=np.int8)[int(x[0]) % 2]}, space
    )
    env, agent = gym.wrappers.FrameStackObservation(env, 2), collector()
    agent.fit(env, 9, verbose=0)
    assert_array_equal(stored(agent)["action"], [0, 1, 0] * 3)
    env.reset()
    frames = [env.step(0)[0] for _ in range(2)]
    batch = {key: np.stack([each[key] for each in frames]) for key in space}
    assert [agent.act(each) for each in frames] == [1, 0]
    assert_array_equal(agent.policy_model()(batch), [1, 0])


def test_act_refuses_to_go_without_its_mask():
    agent = collector()
    agent.build_for(wrapped)
    for call in (lambda: agent.act([0]), lambda: agent.act_batch([[0]], explore=True)):
        with pytest.raises(ValueError, match="action_mask="):
            call()


def test_imitation_may_meet_dead_ends():
    env = Scripted(legal=[1, 1, 0], at=None, mask=[0, 0, 0])
    agent = student(batches_per_epoch=1)
    history = agent.fit(kn.Problem(env, lambda *_: 0), epochs=1, verbose=0).history
    assert history["episode_length"] == [1] and history["success_rate"] == [0]
    assert agent.evaluate(env, 1, verbose=0)["returns"] == [1]
