"""SAC and TD3."""

import keras
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from keras import layers
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.actions import actions_for
from keras_noisy.agents import SAC, TD3
from keras_noisy.exploration import Context, GaussianNoise, ParameterNoise, PinkNoise
from tests.agents.test_naf import Aim
from tests.helpers import Random, events, linear, quick, stored

LINE = Random(spaces.Box(-1, 1, (1,)), spaces.Box(0, 4, (1,)))


def eager(kind, *networks, rate=0.0, **settings):
    """An agent for a few updates, which cost less than tracing one."""
    agent = kind(*networks, learning_starts=8, batch_size=8, seed=0, **settings)
    agent.compile(keras.optimizers.SGD(rate), steps_per_execution=2, run_eagerly=True)
    return agent


def critic(kernel, bias):
    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    model.set_weights([np.float32(kernel)[:, None], np.float32([bias])])
    return model


def with_two_critics(agent):
    """Makes the first critic `s + 2 a`, and the second `3 s + 1`."""
    agent.build_for(LINE)
    agent.get_network("critic_2").set_weights([np.float32([[3], [0]]), np.float32([1])])
    agent.update_target(1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SAC, TD3])
def test_it_learns_within_any_bounds(kind):
    rate = keras.optimizers.Adam(5e-3)
    agent = quick(
        kind, optimizer=rate, burst=32, learning_starts=300, batch_size=32, hidden_units=32
    )
    agent.fit(Aim(), 2000, verbose=0)
    assert_allclose(agent.act([0.5]), [12.5, -0.5], atol=0.3)
    assert_allclose(agent.policy_model()(np.float32([[0.5]]))[0], agent.act([0.5]), atol=1e-5)
    assert np.abs(stored(agent)["action"]).max() <= 1


def test_td3s_losses_by_hand():
    agent = eager(TD3, linear([1.5]), critic([1, 2], 0), target_noise=0, policy_delay=1)
    with_two_critics(agent)
    # The actor's 1.5 is clipped to 1. At s = -1 the targets say 1 and -2, so the goal is 7 - 1.
    logs = agent.train_on_batch(kn.Transition([[0]], [[3]], [7], [0.5], [[-1]]))
    assert logs["critic_loss"] == pytest.approx(((6 - 1) ** 2 + (6 - 1) ** 2) / 2)
    assert logs["actor_loss"] == pytest.approx(0.5**2 - 2)


def test_sacs_target_pays_for_entropy_in_the_rewards_units():
    values = []
    for coef in (0.0, 2.0):
        agent = eager(SAC, linear([0.0, 0.0]), critic([0, 0], 0), entropy_coef=coef)
        agent.build_for(LINE)
        rows = 4000
        zeros = np.zeros((rows, 1))
        batch = kn.Transition(zeros, zeros + 2, np.full(rows, 100), np.ones(rows), zeros)
        values.append(agent.train_on_batch(batch)["critic_loss"] ** 0.5 * agent.return_scale)
    # The entropy of the `tanh` of a standard normal is 0.669.
    assert_allclose(values, [100, 100 + 2 * 0.669], atol=0.05)


def test_the_squashed_density_is_that_of_its_samples():
    actions = actions_for(spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf])))
    outputs = np.float32([[0.3, -2, -0.4, 0.7]])
    gaussian = kn.acting.SquashedGaussian(actions, outputs, 1.0, "float32")
    decided = {name: np.asarray(x)[0] for name, x in gaussian.decide(outputs).items()}
    action, log_density = map(np.asarray, gaussian.sample(outputs, np.float32([[1.2, -0.5]])))
    raw = np.array([np.arctanh(action[0, 0]), action[0, 1]])
    assert_allclose(raw, decided["mean"] + decided["stddev"] * [1.2, -0.5], rtol=1e-5)
    normal = scipy.stats.norm(decided["mean"], decided["stddev"]).logpdf(raw).sum()
    assert_allclose(log_density, normal - np.log(1 - action[0, 0] ** 2), rtol=1e-5)
    assert np.isfinite(gaussian.sample(1000 * outputs, np.float32([[1.2, -0.5]]))[1]).all()


@pytest.mark.parametrize("form", ["joined", "pair", "means"])
def test_sac_takes_each_form_of_actor_and_logs_every_sigma(form, tmp_path):
    observation, action = keras.Input((1,)), keras.Input((1,))
    x = kn.layers.NoisyDense(4, name="hidden")(observation)
    ends = {"joined": [2], "pair": [1, 1], "means": [1]}[form]
    outputs = [layers.Dense(units)(x) for units in ends]
    actor = keras.Model(observation, outputs if form == "pair" else outputs[0])
    value = kn.layers.NoisyDense(1, name="value", seed=1)(
        layers.Concatenate()([observation, action])
    )
    agent = eager(SAC, actor, keras.Model([observation, action], value), rate=0.01)
    agent.build_for(LINE)
    first, second = (agent.get_network(name).get_weights()[0] for name in agent.critic_names)
    assert agent.get_network("critic_1") is agent.critic and not np.isin(first, second).any()
    board = kn.callbacks.NoisyTensorBoard(tmp_path, write_graph=False)
    agent.fit(LINE, 12, steps_per_epoch=6, callbacks=board, verbose=0)
    for path in ("hidden", "critic_1/value", "critic_2/value"):
        before, *_, after = events(tmp_path).Scalars(f"sigma/online/{path}")
        assert before.value != after.value


def test_wrong_networks_and_spaces_are_named():
    with pytest.raises(ValueError, match=r"end it in `Dense\(2\)`"):
        SAC(linear([0, 0, 0])).build_for(LINE)
    with pytest.raises(ValueError, match="list of the observation and then 1 more"):
        TD3(critic=linear([0])).build_for(LINE)
    with pytest.raises(ValueError, match="SAC needs a Box"):
        SAC().build_for("CartPole-v1")


def test_parameter_noise_reaches_its_action_distance_with_td3():
    noise = ParameterNoise(target_distance=0.1, adaptation_rate=1.1)
    agent = quick(TD3, exploration=noise, hidden_units=8, learning_starts=9999)
    logs = agent.fit(Aim(), 8000, num_envs=1, verbose=0).history
    assert logs["parameter_noise_distance"][-1] == pytest.approx(0.1, rel=0.3)


def test_a_matrix_of_actions_and_images_in_a_dict():
    picture = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    seen = spaces.Dict(picture=picture, action=spaces.Box(0, 1, (2,)), gear=spaces.Discrete(3))
    env = Random(seen, spaces.Box(np.float64([[2, -9]]), np.float64([[30, 5]]), dtype=float))
    agent = eager(SAC, hidden_units=4, rate=0.01)
    assert np.isfinite(agent.fit(env, 10, verbose=0).history["loss"]).all()
    assert env.action_space.contains(agent.act(seen.sample()))


def test_pink_noise_is_standard_normal_and_lasts():
    def draws(strategy):
        context = Context(200, actions_for(LINE.action_space), np.random.default_rng(0), None)
        strategy.on_episode_begin(context, range(200))
        return np.array([strategy.choose(context, np.zeros((200, 1))) for _ in range(400)])

    pink, white = draws(PinkNoise(0.5)), draws(GaussianNoise(0.5))
    assert_allclose([pink[0].std(), pink.std()], 0.5, rtol=0.12)
    assert pink[:40].mean(0).std() > 3 * white[:40].mean(0).std()


def test_a_critic_with_swapped_inputs_of_one_size_is_refused():
    inputs = [keras.Input((1,), name=name) for name in ("action", "observation")]
    swapped = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    with pytest.raises(ValueError, match="in that order"):
        TD3(linear([1.5]), swapped).build_for(LINE)


def test_the_largest_float_as_a_bound_means_no_bound():
    most = np.finfo("float32").max
    actions = actions_for(spaces.Box(np.float32([-most, 0, 0]), np.float32([most, most, 4])))
    assert actions.to_env(np.float32([[-3, 3, 0.5]])).tolist() == [[-3, 3, 3]]


@pytest.mark.parametrize("kind", [SAC, TD3, kn.agents.NAF, kn.agents.PPO, kn.agents.ActorCritic])
@pytest.mark.parametrize(
    ("low", "high"), [(0, np.inf), (-np.inf, 5), (-np.inf, np.inf), (0, np.finfo("float32").max)]
)
def test_an_action_without_two_finite_bounds_is_refused(kind, low, high):
    actions = spaces.Box(np.float32([-1, low]), np.float32([1, high]))
    agent = kind()
    with pytest.raises(ValueError, match="two finite bounds"):
        agent.fit(Random(LINE.observation_space, actions), 10, verbose=0)
    assert not agent.built


def test_imitation_takes_an_unbounded_action():
    agent = kn.agents.Imitation(linear([300.0]))
    agent.build_for(Random(LINE.observation_space, spaces.Box(0, np.inf, (1,))))
    assert agent.act([0]) == [300]


@pytest.mark.parametrize(("size", "target"), [(1, 1.0), (1, 0.69), (1, -6), (2, 1.4), (2, -12)])
def test_sac_refuses_an_entropy_that_its_policy_cannot_reach(size, target):
    env = Random(LINE.observation_space, spaces.Box(0, 4, (size,)))
    with pytest.raises(ValueError, match="Pass a `target_entropy` between"):
        SAC(target_entropy=target).build_for(env)


def test_sac_takes_any_entropy_that_its_policy_can_reach():
    env = Random(LINE.observation_space, spaces.Box(0, 4, (2,)))
    SAC(target_entropy=1.0, hidden_units=2).build_for(env)

    def entropy(stddev):
        normal = scipy.stats.norm(0, stddev)
        log_slope = normal.expect(lambda x: -2 * np.log(np.cosh(x)), lb=-8 * stddev, ub=8 * stddev)
        return normal.entropy() + log_slope

    gaussian = kn.acting.SquashedGaussian
    most = max(entropy(stddev) for stddev in np.linspace(0.7, 1.1, 21))
    assert_allclose(gaussian.MOST_ENTROPY, most, atol=1e-4)
    assert_allclose(gaussian.LEAST_ENTROPY, entropy(np.exp(-7)), atol=1e-4)
