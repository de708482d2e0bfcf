"""What ActorCritic and PPO share. Most agents here skip XLA, which would double the time."""

import math

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.acting import Experience
from keras_noisy.agents import Summary
from keras_noisy.feeds._rollout_buffer import RolloutBuffer


class Bandit(gym.Env):
    """Shows a sign, and pays `pay(sign, action)`. Each episode is one step."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, actions=None, pay=lambda sign, action: 0, mask=None):
        self.action_space, self.pay = actions or Discrete(2), pay
        self.info = {} if mask is None else {"action_mask": np.array(mask, np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = np.array([2 * self.np_random.integers(2) - 1], np.float32)
        return self.sign, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return self.sign, float(self.pay(self.sign[0], action)), True, False, self.info


def linear(units, slope=0.0, bias=0.0, **arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(units, **arguments)])
    model.set_weights([np.full((1, units), slope), np.broadcast_to(bias, units)])
    return model


def ready(agent, env=None, rate=0.05):
    agent.build_for(env or Bandit())
    agent.compile(keras.optimizers.Adam(rate), jit_compile=False)
    return agent


def eager(agent):
    """Readies an agent for one update, which costs less than tracing it."""
    agent.build_for(Bandit())
    agent.compile(keras.optimizers.SGD(0.05), run_eagerly=True)
    return agent


# With V(s) = s, gamma 0.5 and lambda 1, the advantages are 4, 6 and 100.
THREE_STEPS = kn.Rollout(
    observation=np.zeros((3, 1)),
    action=[0, 1, 1],
    reward=[1, 1, 100],
    terminated=[False, False, True],
    truncated=[False, True, False],
    next_observation=[[0], [10], [7]],
)


@pytest.mark.parametrize(("gae_lambda", "first"), [(1, 4), (0.5, 2.5)])
def test_gradients_by_hand(gae_lambda, first):
    agent = kn.agents.ActorCritic(
        linear(2), linear(1, slope=1), gamma=0.5, gae_lambda=gae_lambda, normalize_advantages=False
    )
    _, policy_bias, _, value_bias = eager(agent).compute_gradients(THREE_STEPS)
    assert_allclose(policy_bias, np.array([1, -1]) * (106 - first) / 6, rtol=1e-5)
    assert_allclose(value_bias, [-(106 + first) / 3], rtol=1e-5)
    assert agent.updates == 0


def test_the_loss_by_hand_counts_a_shared_regularizer_once():
    body = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    value = keras.Sequential([keras.Input((1,)), body])
    policy = keras.Sequential([keras.Input((1,)), body, linear(2)])
    agent = kn.agents.ActorCritic(
        policy,
        value,
        gamma=0.5,
        gae_lambda=1,
        normalize_advantages=False,
        entropy_coef=3,
        value_coef=1e-3,
    )
    logs = eager(agent).train_on_batch(THREE_STEPS)
    expected = {
        "policy_loss": math.log(2) * 110 / 3,
        "value_loss": 10052 / 3,
        "entropy": math.log(2),
        "explained_variance": 0,
    }
    expected["loss"] = expected["policy_loss"] + 10.052 / 3 - 3 * math.log(2) + 0.01
    assert logs == pytest.approx(expected, rel=1e-5)
    assert agent.updates == 1


def test_sampling_follows_the_masked_softmax():
    agent = kn.agents.PPO(linear(3, bias=[0, math.log(3), 9]), seed=0)
    agent.build_for(Bandit(Discrete(3, start=5)))
    actions = [agent.act([0], explore=True, action_mask=[1, 1, 0]) for _ in range(2000)]
    assert set(actions) == {5, 6} and np.mean(actions) == pytest.approx(5.75, abs=0.03)
    assert (agent.act([0]), agent.act([0], action_mask=[1, 1, 0])) == (7, 6)


def test_sampling_follows_the_learned_deviation():
    agent = kn.agents.PPO(linear(2, bias=[0.5, 0.15]), seed=0)
    agent.build_for(Bandit(Box(np.float32([0, -20]), np.float32([20, 20]))))
    agent.act([0], explore=True)
    agent.log_stddev.assign(np.log([0.1, 0.1]))
    actions = np.array([agent.act([0], explore=True) for _ in range(1000)])
    assert_allclose(actions.mean(0), [15, 3], atol=0.2)
    assert_allclose(actions.std(0), [1, 2], rtol=0.1)
    assert_allclose(agent.act([0]), [15, 3])
    assert Summary(agent).describe()["Acts with"] == "NumPy"


@pytest.mark.slow
def test_a_masked_multi_discrete_task_is_learned_and_exported():
    def pay(sign, action):
        assert action[1] != 3
        return int(action[0] == (sign > 0)) + int(action[1] == 1 + (sign < 0))

    env = Bandit(MultiDiscrete([2, 3], start=[0, 1]), pay, mask=[1, 1, 1, 1, 0])
    agent = ready(kn.agents.ActorCritic(linear(5), linear(1), rollout_steps=32, seed=0), env)
    logs = agent.fit(env, 2000, steps_per_epoch=1000, verbose=0).history
    assert logs["episode_return"][-1] > 1.8
    actions = agent.policy_model()([np.array([[1.0], [-1]]), np.array([[1, 1, 1, 1, 0]] * 2)])
    assert actions.numpy().tolist() == [[1, 1], [0, 2]]


@pytest.mark.slow
def test_a_gaussian_with_a_linear_baseline_learns_an_action_at_its_bound():
    env = Bandit(Box(0, 4, (2,)), lambda sign, action: action[0] - (action[1] - 2 - sign) ** 2)
    agent = kn.agents.ActorCritic(linear(2), baseline="linear", rollout_steps=50, seed=0)
    ready(agent, env, 0.03).fit(env, 4000, verbose=0)
    assert_allclose([agent.act([1]), agent.act([-1])], [[4, 3], [4, 1]], atol=0.25)
    assert agent.log_stddev[1] < -1.5 and agent.value_network is None


def test_the_linear_baseline_fits_returns_that_were_cut_short():
    """The reward is 3 plus the observation, which never changes: V rises by 10 with it."""
    agent = kn.agents.ActorCritic(linear(2), baseline="linear", gamma=0.9, rollout_steps=64)
    states = np.repeat(np.linspace(-1, 1, 10), 5)
    cuts, never = np.arange(50) % 5 == 4, np.zeros(50)
    rollout = kn.Rollout(states[:, None], never, states + 3, never, cuts, states[:, None])
    feed = eager(agent)._parts.feed
    shared = {name: tf.constant(x) for name, x in feed.from_whole_batch(rollout).shared.items()}
    value, following = agent._linear.values(feed._steps_of(shared, None))
    assert_allclose(value[5:50] - value[:45], 10 * np.diff(states[::5]).mean(), rtol=1e-3)
    assert_allclose(states + 3 + 0.9 * following[:50], value[:50], atol=0.01)


def test_rollouts_run_along_each_environment_without_reset_steps():
    def piece(reward, terminated, valid, stream=0):
        columns = {"reward": np.array(reward), "valid": np.array(valid, bool)}
        columns |= {"terminated": np.array(terminated, bool), "truncated": columns["reward"] < 0}
        return Experience(columns, int(np.sum(valid)), [], 0.0, stream=stream)

    buffer = RolloutBuffer()
    buffer.add(piece([[1, 10], [2, 20]], [[0, 0], [1, 0]], [[1, 1], [1, 1]]))
    buffer.add(piece([[100]], [[0]], [[1]], stream=5))
    buffer.add(piece([[0, 30], [3, 40]], [[0, 0], [0, 0]], [[0, 1], [1, 1]]))
    assert (buffer.steps, buffer.overshoot) == (8, 1)
    rows = buffer.take()
    assert rows["reward"].tolist() == [1, 2, 3, 10, 20, 30, 40, 100]
    assert rows["truncated"].nonzero()[0].tolist() == [2, 6, 7]
    assert rows["episode_step"].tolist() == [0, 1, 0, 0, 1, 2, 3, 0]
    buffer.add(piece([[4, 50]], [[0, 0]], [[1, 1]]))
    assert buffer.take()["episode_step"].tolist() == [1, 4]


def test_an_update_uses_the_noise_that_acted():
    """Sigma is so large that the noise alone picks the action. With other noise, half are wrong."""
    network = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2, sigma0=1e4, seed=0)])
    agent = kn.agents.ActorCritic(
        network, linear(1), rollout_steps=20, normalize_advantages=False, seed=0
    )
    taken = []

    def pay(sign, action):
        taken.append((sign, action))
        return 1

    ready(agent, rate=0.0)
    logs = agent.fit(Bandit(pay=pay), 400, verbose=0).history
    assert logs["policy_loss"][0] < 0.01  # The mean of -log(probability).
    rollouts = [set(taken[start : start + 20]) for start in range(0, 400, 20)]
    assert max(map(len, rollouts)) == 2 and len(set().union(*rollouts)) == 4

    actions, noise = [], []
    for _ in range(20):
        agent.reset_state()
        actions.append(agent.act([1], explore=True))
        agent.act_batch([[1]])  # A greedy call has no noise to show.
        noise.append(agent.last_noise)
    ones = np.ones(20)
    rollout = kn.Rollout(ones[:, None], actions, ones, ones, ones, ones[:, None], noise=noise)
    assert agent.train_on_batch(rollout)["policy_loss"] < 0.01
    assert agent.train_on_batch(rollout._replace(noise=noise[0]))["policy_loss"] > 100
    with pytest.raises(ValueError, match="agent.last_noise"):
        agent.train_on_batch(rollout._replace(noise=None))
    with pytest.raises(ValueError, match="with the paths"):
        agent.train_on_batch(rollout._replace(noise={"other": {"input": np.ones((1, 1))}}))


def test_other_precisions_agree_with_float32():
    def gradients(dtype):
        agent = kn.agents.PPO(linear(1, dtype=dtype), linear(1, 1, dtype=dtype), gamma=0.5)
        agent.build_for(Bandit(Box(-1, 1, (1,))))
        agent.log_stddev.assign([-0.5])  # Narrower, the scaled gradient overflows float16.
        agent.compile(run_eagerly=True)
        rollout = THREE_STEPS._replace(action=[[0.5], [-1], [0.1]], reward=[0.1, -4.5, 0.3])
        return np.concatenate([np.ravel(x) for x in agent.compute_gradients(rollout)])

    expected = gradients("float32")
    for policy in ("mixed_float16", "mixed_bfloat16", "float64"):
        assert_allclose(gradients(policy), expected, rtol=0.02, err_msg=policy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exploration": kn.exploration.EpsilonGreedy(0.1)}, "takes only `LayerNoise`"),
        ({"baseline": "mean"}, "`baseline` must be one of"),
        ({"baseline": "linear", "value_network": linear(1)}, "Leave one of them out"),
        ({"value_network": linear(2)}, r"one value.*Dense\(1\)"),
        ({"network": linear(3)}, r"\(None, 2\).*\(None, 3\)"),
        ({"network": linear(2, activation="softmax")}, "Remove the softmax"),
        ({"gae_lambda": 1.5}, "gae_lambda"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        kn.agents.ActorCritic(**arguments).build_for(Bandit())


@pytest.fixture(scope="module")
def built_agent():
    return eager(kn.agents.ActorCritic(linear(2), linear(1)))


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (kn.Transition(*THREE_STEPS[:5]), TypeError, "kn.Rollout"),
        (
            THREE_STEPS._replace(truncated=[False]),
            ValueError,
            r"`truncated` must have shape \(3,\)",
        ),
        (THREE_STEPS._replace(action_mask=[[1, 0]] * 3), ValueError, "step 1 is illegal"),
        (THREE_STEPS._replace(reward=[0, np.nan, 0]), FloatingPointError, "reward"),
    ],
)
def test_bad_rollouts(built_agent, batch, error, message):
    with pytest.raises(error, match=message):
        built_agent.train_on_batch(batch)


def test_a_final_sigmoid_is_refused_for_binary_actions():
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, "sigmoid")])
    with pytest.raises(ValueError, match="Remove the sigmoid"):
        kn.agents.PPO(network).build_for(
            observation_space=gym.spaces.Box(-1, 1, (1,)), action_space=gym.spaces.MultiBinary(3)
        )


def test_a_mean_that_has_run_past_its_bound_comes_back():
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: 0.0)
    policy = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")]
    )
    policy.layers[0].bias.assign([-9.0])
    agent = kn.agents.ActorCritic(policy, baseline="linear", rollout_steps=16, seed=0)
    agent.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    with pytest.warns(UserWarning, match="Every reward"):
        agent.fit(env, 16, verbose=0)
    # The gradient of (mean + 1) ** 2 is -16, and no reward adds to it.
    assert float(policy(np.zeros((1, 3)))[0, 0]) == pytest.approx(-9 + 1.6, abs=0.05)
