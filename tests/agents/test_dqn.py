import functools

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.agents import DQN, CategoricalValues, QuantileValues, Rainbow
from keras_noisy.exploration import EpsilonGreedy
from tests.helpers import Counter, Random, assert_same, linear, network, quick, stored

ONE = np.ones((1, 1))


def built(*arguments, env=None, **settings):
    agent = quick(DQN, *arguments, **settings)
    agent.build_for(env or Counter())
    return agent


def eager(*arguments, **settings):
    """As `built`. A few updates cost less without a trace."""
    agent = built(*arguments, **settings)
    agent.compile(run_eagerly=True)
    return agent


def noisy_network(*middle):
    return keras.Sequential([keras.Input((1,)), *middle, kn.layers.NoisyDense(2)])


def batch(size=8, inputs=1):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(2, size, inputs))
    return kn.Transition(
        observations[0],
        rng.integers(2, size=size),
        rng.normal(size=size),
        np.full(size, 0.9),
        observations[1],
    )


@pytest.mark.parametrize(
    ("settings", "mask", "expected"),
    [
        ({"double": False}, None, (1 + 50 - 3) ** 2 / 2),
        ({"double": True}, None, (1 + 0.5 - 3) ** 2 / 2),
        ({"double": False}, [1, 0], (1 + 0.5 - 3) ** 2 / 2),
        ({"double": True}, [0, 1], (1 + 50 - 3) ** 2 / 2),
        ({"double": False, "huber_delta": 2.0}, None, 2 * (48 - 1)),
    ],
)
def test_the_loss_by_hand(settings, mask, expected):
    agent = eager(linear([3, 2]), **settings)
    agent.target_network.set_weights(linear([1, 100]).get_weights())
    transition = kn.Transition(ONE, [0], [1], [0.5], ONE, next_action_mask=mask and [mask])
    assert agent.train_on_batch(transition) == {"loss": pytest.approx(expected), "q_value": 3}


@pytest.mark.parametrize(
    ("action", "mask", "bonus"), [(0, None, 0), (1, None, -0.6), (1, [0, 1], 0), (2, None, -1)]
)
def test_munchausens_term_by_hand(action, mask, bonus):
    values = [3, 2.4, 0]
    env = Random(Counter.observation_space)
    agent = eager(linear(values), env=env, munchausen=0.5, normalize_rewards=False)
    agent.target_network.set_weights(linear([4, 4, 0]).get_weights())
    transition = kn.Transition(ONE, [action], [1], [0.5], ONE, action_mask=mask and [[*mask, 1]])
    target = 1 + 0.5 * bonus + 0.5 * (4 + 0.03 * np.log(2))  # Two next actions tie.
    loss = agent.train_on_batch(transition)["loss"]
    assert loss == pytest.approx((target - values[action]) ** 2 / 2, rel=1e-4)


@pytest.mark.parametrize(("reward", "error"), [(1.0, 0.0), (-2.0, 3.0)])
def test_a_distributions_priority_is_the_error_of_its_mean_however_wide_it_is(reward, error):
    # Both actions have the quantiles -8 and 12, whose mean is 2.
    model = keras.Sequential([linear([-8, 12, -8, 12]), keras.layers.Reshape((2, 2))])
    agent = eager(model, distribution=QuantileValues(2), normalize_rewards=False)
    ones = tf.ones((1, 1))
    transition = kn.Transition(ones, tf.constant([0]), reward * ones[0], 0.5 * ones[0], ones)
    loss, priority = agent.compute_td_loss(transition, online=model, target=model)
    assert loss > 1
    assert_allclose(priority, [error], atol=1e-6)


def test_quantiles_count_a_rare_penalty_in_full():
    """One row in 100 costs 1,000, which no quantile shows. Their best mean is the true one."""
    reward = np.float32([-1000] + [0] * 99)
    rows = kn.Transition(None, None, reward, np.zeros(100, np.float32), None)
    levels = np.arange(-20.0, 5.0)

    def loss(level):
        quantiles = tf.fill((100, 16), np.float32(level))
        return np.mean(QuantileValues(16).loss(quantiles, rows, quantiles, scale=1.0))

    assert min(levels, key=loss) == -9  # The quantiles' own loss pulls by at most one unit.


def test_no_legal_action_at_a_terminal_state_is_harmless_and_regularizers_count():
    model = linear([3, 2])
    model.layers[0].bias.regularizer = keras.regularizers.L1(10.0)
    transition = kn.Transition(ONE, [0], [1], [0], ONE, next_action_mask=[[0, 0]])
    assert eager(model).train_on_batch(transition)["loss"] == pytest.approx(2 + 50)


class OneState(Counter):
    def observe(self):
        return np.zeros(1, np.float32)


def test_a_time_limit_is_not_a_terminal_state():
    settings = {"gamma": 0.9, "target_update_interval": 4, "exploration": EpsilonGreedy(1.0)}
    agent = quick(DQN, linear([0, 0]), optimizer=keras.optimizers.SGD(0.5), **settings)
    agent.fit(OneState(5, truncates=True), 800, verbose=0)
    assert_allclose(agent.predict(0 * ONE), 10, atol=0.05)


class Match(gym.Env):
    """Pays 1 for naming the state, of which the last is never legal to name."""

    observation_space, action_space = spaces.Discrete(3, start=1), spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(1, 4)
        return self.state, {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action in (-1, 0)
        return self.state, float(action == self.state % 2 - 1), True, False, {}


@pytest.mark.parametrize(
    ("agent_class", "settings"),
    [
        (DQN, {}),
        (Rainbow, {}),
        (Rainbow, {"distribution": CategoricalValues(11, -1, 2), "dueling": False, "noisy": False}),
        (kn.agents.PosteriorDQN, {}),
    ],
)
@pytest.mark.slow
def test_a_masked_task_is_learned(agent_class, settings):
    agent = quick(
        agent_class,
        optimizer=keras.optimizers.Adam(5e-3),
        batch_size=32,
        hidden_units=32,
        **settings,
    )
    agent.fit(Match(), 600, verbose=0)
    assert agent.evaluate(Match(), 20, verbose=0)["episode_return"] == 1
    assert_allclose(agent.predict([1, 2, 3])[[0, 1, 2], [1, 0, 1]], 1, atol=0.25)


@pytest.mark.parametrize("burst", [1, 7])
def test_the_counts_do_not_depend_on_the_burst(burst):
    agent = quick(DQN, linear([0, 0]), burst=burst, updates_per_step=0.3, target_update_interval=5)
    agent.fit(Counter(), 43, steps_per_epoch=20, verbose=0)
    assert (agent.env_steps, agent.updates, len(agent.replay)) == (43, 10, 43)
    assert_same(agent.target_network.get_weights(), agent.network.get_weights())
    synced = agent.network.get_weights()
    history = agent.fit(Counter(), 14, verbose=0)
    assert (history.epoch, agent.updates, int(agent.optimizer.iterations)) == ([3], 14, 14)
    assert_same(agent.target_network.get_weights(), synced)


def test_a_hard_update_copies_statistics_and_a_soft_one_blends():
    agent = eager(noisy_network(keras.layers.BatchNormalization()), tau=0.25)
    before = agent.target_network.get_weights()
    agent.train_on_batch(batch())
    agent.update_target()
    pairs = zip(
        before, agent.network.get_weights(), agent.target_network.get_weights(), strict=True
    )
    for old, new, blended in pairs:
        assert_allclose(blended, 0.75 * old + 0.25 * new, atol=1e-6)
    agent.update_target(1)
    assert agent.network.layers[0].moving_mean.numpy().any()
    assert_same(agent.target_network(ONE).numpy(), agent.network(ONE).numpy())


def test_each_pass_has_its_own_noise_and_only_the_first_trains():
    outputs = []

    class Recording(DQN):
        def compute_td_loss(self, batch, online, target):
            following = batch.next_observation
            outputs[:] = (
                online(batch.observation),
                online(following),
                online(following),
                target(following),
            )
            return super().compute_td_loss(batch, online, target)

    same = batch()._replace(next_observation=batch().observation)
    for model, distinct in (
        (noisy_network(), 4),
        (kn.layers.strip_noise(noisy_network(keras.layers.Dropout(0.5))), 2),
    ):
        agent = Recording(model)
        agent.compile(run_eagerly=True)
        agent.build_for(Counter())
        agent.train_on_batch(same)
        assert len({output.numpy().tobytes() for output in outputs}) == distinct


@functools.cache
def weight_change(policy):
    """Returns how far one update under a dtype policy moves the first layer's second weight."""
    keras.config.set_dtype_policy(policy)
    agent = built(network(1), optimizer=keras.optimizers.SGD(0.1))
    rng = np.random.default_rng(0)
    start = [0.2 * rng.normal(size=weight.shape) for weight in agent.get_weights()]
    agent.set_weights(start)
    agent.train_on_batch(batch())
    assert agent.act(np.ones(1), explore=True) in (0, 1)
    is_scaled = isinstance(agent.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (policy == "mixed_float16")
    return agent.get_weights()[1] - start[1]


def test_an_update_in_another_precision_is_close_to_float32(precision):
    found = weight_change(precision)
    expected = weight_change("float32")
    assert np.abs(expected).max() > 0
    assert_allclose(found, expected, atol=0.1 * np.abs(expected).max())


def test_settings_take_effect_after_tracing_or_are_read_only():
    agent = built(linear([0, 0]), optimizer=keras.optimizers.SGD(0.1))

    def moves():
        before = agent.get_weights()[1]
        agent.train_on_batch(batch())
        return not np.array_equal(before, agent.get_weights()[1])

    assert moves()
    agent.optimizer.learning_rate = 0.0
    assert not moves()
    agent.optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    assert moves()
    with pytest.raises(AttributeError, match="`gamma` is read-only"):
        agent.gamma = 0.5


def test_weights_that_are_set_act_next():
    agent = built(linear([1, 0]), exploration=[], learning_starts=99, n_step=1)
    assert agent.act(np.ones(1)) == 0
    agent.network.set_weights(linear([0, 1]).get_weights())
    assert (agent.act(np.ones(1)), agent.act(np.ones(1), action_mask=[1, 0])) == (1, 0)
    flip = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: agent.network.set_weights(linear([1, 0]).get_weights())
    )
    with pytest.warns(UserWarning, match="no exploration"):
        agent.fit(Counter(), 4, steps_per_epoch=2, callbacks=[flip], verbose=0)
    assert stored(agent)["action"].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("seed", [None, 1])
def test_a_compiled_exploring_pass_varies(seed):
    def unknown(x):
        return x + 0 * tf.math.lgamma(x * x + 1)

    layers = [
        keras.Input((1,)),
        keras.layers.Lambda(unknown),
        kn.layers.NoisyDense(9, sigma0=9, seed=seed),
    ]
    env = Random(Counter.observation_space, spaces.Discrete(9))
    agent = built(keras.Sequential(layers), env=env, exploration=kn.exploration.LayerNoise())
    assert len({agent.act(np.ones(1), explore=True) for _ in range(20)}) > 3
    assert len({agent.act(np.ones(1)) for _ in range(20)}) == 1


def test_a_loop_of_ones_own_updates_priorities():
    agent = eager(linear([0, 0]), replay=kn.replay.Prioritized(4, alpha=1))
    agent.replay.add(batch(2)._replace(reward=[1, 9], discount=[0, 0]))
    agent.train_on_batch(agent.replay.sample(8))
    assert_allclose(agent.replay.get_state()["masses"], [1, 9], rtol=1e-5)


def test_a_changed_batch_keeps_its_priorities_unless_its_rows_were_overwritten():
    agent = eager(
        linear([0, 0]),
        replay=kn.replay.Prioritized(2, alpha=1),
        optimizer=keras.optimizers.SGD(0.0),
    )
    agent.replay.add(batch(2)._replace(reward=[1, 9], discount=[0, 0]))
    first, second = agent.replay.sample(8), agent.replay.sample(8)
    assert len(first) == 8 and isinstance(first, kn.Transition)
    agent.train_on_batch(first._replace(reward=2 * first.reward)._replace(weight=None))
    assert_allclose(agent.replay.get_state()["masses"], [2, 18], rtol=1e-5)
    agent.replay.add(batch(1))
    agent.train_on_batch(second)
    assert_allclose(agent.replay.get_state()["masses"], [18, 9], rtol=1e-5)


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("eagerly", [False, True])
def test_an_augmented_observation_trains_and_an_augmented_next_one_does_not(own_loss, eagerly):
    class Augmenting(DQN):
        def compute_td_loss(self, batch, online, target):
            now, following = batch.observation + 100, batch.next_observation - 500
            if not own_loss:
                batch = batch._replace(observation=now, next_observation=following)
                return super().compute_td_loss(batch, online, target)
            best = kn.losses.select(target(following), kn.losses.best_action(online(following)))
            error = best - kn.losses.select(online(now), batch.action)
            return error**2, error

    norm = keras.layers.BatchNormalization(momentum=0.5)
    agent = Augmenting(keras.Sequential([keras.Input((1,)), norm, keras.layers.Dense(2)]))
    agent.compile(jit_compile=False, run_eagerly=eagerly)
    agent.build_for(Counter())
    agent.train_on_batch(batch())
    assert_allclose(norm.moving_mean, [(batch().observation.mean() + 100) / 2], rtol=1e-5)


@pytest.mark.slow
def test_the_defaults_learn_cartpole():
    agent, stop = DQN(seed=0), kn.callbacks.StopOnReturn(475)
    agent.fit("CartPole-v1", 50_000, validation_env="CartPole-v1", callbacks=[stop], verbose=0)
    assert stop.stopped_epoch is not None
    assert agent.evaluate("CartPole-v1", seed=1000, verbose=0)["episode_return"] > 400


def test_summary_says_how_it_runs(capsys):
    agent = Rainbow(hidden_units=4)
    agent.build_for("CartPole-v1")
    agent.summary()
    text = capsys.readouterr().out
    for part in (
        "DuelingHead",
        "LayerNoise",
        "Acts with: NumPy",
        "XLA, up to 32",
        "Prioritized(",
        "MB",
    ):
        assert part in text
    pixels = DQN(hidden_units=4, noisy=False, dueling=False)
    pixels.build_for(Random(spaces.Box(0, 255, (84, 84, 4), np.uint8)))
    pixels.summary()
    assert "Learns with: XLA, up to 17 updates" in capsys.readouterr().out


def atoms_network():
    layers = [keras.layers.Dense(10), keras.layers.Reshape((2, 5))]
    return keras.Sequential([keras.Input((1,)), *layers])


def test_returns_outside_the_support_are_refused():
    agent = eager(atoms_network(), distribution=CategoricalValues(5, -1, 1))
    with pytest.raises(ValueError, match="pile up on an edge"):
        agent.fit(Counter(50), 40, verbose=0)


def test_a_distribution_that_a_file_fills_in_brings_its_check(tmp_path):
    path = tmp_path / "agent.weights.h5"
    eager(atoms_network(), distribution=CategoricalValues(5, -1, 1)).save_weights(path)
    agent = DQN(atoms_network())
    agent.load_weights(path)
    with pytest.raises(ValueError, match="pile up on an edge"):
        agent.fit(Counter(50), 40, verbose=0)


def test_a_time_limit_scores_an_environment_that_never_ends():
    results = built(linear([0, 0])).evaluate(
        gym.wrappers.TimeLimit(Counter(10**9), 7), 2, verbose=0
    )
    assert results == {
        "episode_return": 7,
        "episode_return_std": 0,
        "episode_length": 7,
        "returns": [7, 7],
    }


def softmax_network():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DQN(network(3)), r"\(None, 3\).*\(None, 4\).*keras.Input\(\(4,\)\)"),
        (lambda: DQN(network(4, 5)), r"shape \(None, 2\).*Received: shape \(None, 5\)"),
        (lambda: DQN(network(), distribution=QuantileValues(7)), r"distribution=.*\(None, 2, 7\)"),
        (lambda: DQN(softmax_network()), "Remove the softmax"),
        (lambda: DQN(network(), hidden_units=8), "applies only to the default network"),
        (lambda: DQN(gamma=1.5), "gamma=1.5"),
        (lambda: DQN("CartPole-v1"), "the environment goes to `fit`"),
        (lambda: DQN(replay=1000), r"kn.replay.Uniform\(capacity\)"),
        (lambda: DQN(exploration=0.1), "EpsilonGreedy"),
        (lambda: DQN(exploration=kn.exploration.GaussianNoise(1)), "is for NAF agents"),
        (lambda: DQN(noisy=False, exploration=kn.exploration.LayerNoise()), "needs noisy layers"),
        (lambda: DQN(mask_key="legal"), "no action mask under mask_key='legal'"),
        (lambda: DQN(replay=kn.replay.Uniform(10**12)), "GB"),
        (lambda: kn.agents.NAF(), "NAF needs a Box"),
        (lambda: kn.agents.PosteriorDQN(network()), "ends in one `kn.layers.PosteriorHead`"),
        (lambda: built(), "This agent is built for"),
    ],
)
def test_mistakes_fail_before_the_first_step(make, message):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        make().fit(env, 10, verbose=0)
    assert env.episode_lengths == 0 and not env.return_queue


def test_a_failed_build_can_be_tried_again():
    agent = DQN(network(1))
    with pytest.raises(ValueError, match="Use `kn.agents.NAF`"):
        agent.build_for("Pendulum-v1")
    with pytest.raises(ValueError, match="takes an input of shape"):
        agent.build_for("CartPole-v1")
    with pytest.raises(ValueError, match="build_for"):
        agent.act(np.ones(1))
    agent.build_for(Counter())
    with pytest.raises(ValueError, match=r"one observation with 'observation' of shape \(1,\)"):
        agent.act(np.ones((1, 1)))
