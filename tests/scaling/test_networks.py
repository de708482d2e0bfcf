"""New statistics change no output, and a user's own model learns in any units."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN, NAF, PPO, SAC, PosteriorDQN
from tests.helpers import assert_same, quick, seed_keras, slow_but_for

SHAPE = (2,)


class Sign(gym.Env):
    """Pays for naming the sign of the first of some numbers in [-1, 1], shown in any units.

    `wild` maps steps to rewards that take the place of the true ones.
    """

    def __init__(self, gain=1.0, shift=0.0, pay=1.0, bonus=0.0, dtype=np.float32, **others):
        self.shape = others.get("shape", SHAPE)
        self.wild = others.get("wild", {})
        self.observation_space = spaces.Box(0, 255, self.shape, dtype)
        self.action_space = spaces.Box(-1, 1, (1,)) if others.get("box") else spaces.Discrete(2)
        self.gain = gain
        self.shift = shift
        self.pay = pay
        self.bonus = bonus
        self.total = 0

    def shown(self, numbers):
        return (numbers * self.gain + self.shift).astype(self.observation_space.dtype)

    def examples(self, count=200):
        """Returns observations, and the right action for each."""
        numbers = np.random.default_rng(0).uniform(-1, 1, (count, *self.shape))
        return self.shown(numbers), numbers.reshape(count, -1)[:, 0] > 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        self.numbers = self.np_random.uniform(-1, 1, self.shape)
        return self.shown(self.numbers)

    def step(self, action):
        is_right = (np.ravel(action)[0] > 0) == (self.numbers.flat[0] > 0)
        self.total += 1
        reward = self.wild.get(self.total, self.pay * is_right + self.bonus)
        return self.observe(), reward, False, self.total % 20 == 0, {}


def readme_network():
    seed_keras()
    stack = [
        keras.Input(SHAPE),
        layers.Dense(16, activation="relu"),
        layers.LayerNormalization(),
        kn.layers.NoisyDense(16, activation="relu"),
        kn.layers.DuelingHead(2, noisy=True),
    ]
    return keras.Sequential(stack)


def plain_network(*first, outputs=2, dtype=None, shape=SHAPE):
    seed_keras()
    stack = [keras.Input(shape, dtype=dtype), *first, layers.Flatten(), layers.Dense(16, "relu")]
    return keras.Sequential([*stack, layers.Dense(outputs)])


class Subclassed(keras.Model):
    """It has a noisy first layer, and two streams of its own."""

    def __init__(self):
        super().__init__()
        seed_keras()
        self.first = kn.layers.NoisyDense(16, "relu")
        self.value = layers.Dense(1)
        self.hidden = layers.Dense(16, "relu")
        self.advantage = layers.Dense(2)

    def call(self, x):
        x = self.first(x)
        value = self.value(x)
        advantage = self.advantage(self.hidden(x))
        return value + advantage - keras.ops.mean(advantage, axis=1, keepdims=True)


def own_critic():
    inputs = [keras.Input(SHAPE), keras.Input((1,))]
    x = layers.Dense(16, "relu")(layers.Concatenate()(inputs))
    return keras.Model(inputs, layers.Dense(1)(x))


def learner(network=None, **settings):
    settings = {"gamma": 0.5, "n_step": 1, "batch_size": 32, "learning_starts": 100} | settings
    optimizer = keras.optimizers.Adam(0.01)
    return quick(DQN, network, optimizer=optimizer, burst=32, updates_per_step=1, **settings)


def accuracy(agent, env):
    observations, right = env.examples()
    return np.mean(agent.act_batch(observations) == right)


def outputs_of(agent, observations):
    """Returns what each network and each target network gives."""
    networks = agent._parts.networks
    every = [*networks.online.values(), *networks.targets.values()]
    leaves = [keras.ops.convert_to_tensor(observations)]
    state = keras.ops.zeros((len(observations), 4))
    outputs = [x.forward(leaves, state)[0] for x in every if x.inputs is not None]
    return [np.asarray(x) for x in keras.tree.flatten(outputs)]


FROZEN = {"learning_starts": 40, "batch_size": 8, "updates_per_step": 0.01, "seed": 0}
TRAINED = {
    "dqn": lambda: DQN(hidden_units=8, **FROZEN),
    "posterior": lambda: PosteriorDQN(hidden_units=8, **FROZEN),
    "recurrent": lambda: DQN(hidden_units=4, sequence_length=2, **FROZEN),
    "image": lambda: DQN(hidden_units=8, **FROZEN),
    "own": lambda: DQN(Subclassed(), **FROZEN),
    "own-with-layer": lambda: DQN(plain_network(kn.layers.Standardize()), **FROZEN),
    "sac": lambda: SAC(critic=own_critic(), hidden_units=8, **FROZEN),
    "ppo": lambda: PPO(hidden_units=8, rollout_steps=500, update_epochs=1, seed=0),
}


@pytest.mark.parametrize("name", slow_but_for(("dqn", "own", "image"), TRAINED))
def test_new_statistics_change_no_output(name):
    shown = {"shift": 500.0, "box": name == "sac", "shape": (5, 5, 2) if name == "image" else SHAPE}
    agent = TRAINED[name]()
    agent.compile(keras.optimizers.SGD(1e-3, clipvalue=1e-9), jit_compile=False, overlap=False)
    first = Sign(gain=20.0, pay=1000.0, bonus=-500.0, **shown)
    agent.fit(first, 1500, verbose=0)
    observations, _ = first.examples(20)
    scaling = agent._parts.scaling
    scaling.before_updates(learns=lambda: True)
    before = outputs_of(agent, observations)
    state = agent.get_state()

    # The level of the values is learning's to move, so the mean reward stays as it was.
    scaling.history.observations.convert(1.6, 500 * (1 - 1.6) + 6, mixed_steps=0)
    measured = scaling.returns.measured
    level = scaling.returns.outputs[0].layer.read().level
    scaling.returns.measured = measured._replace(peak=5 * measured.peak, level=level)
    scaling.returns.set_units(5 * agent.return_scale, offset=0)
    scaling._is_due = True
    scaling.before_updates(learns=lambda: True)

    for old, new in zip(before, outputs_of(agent, observations), strict=True):
        assert_allclose(new, old, rtol=1e-4, atol=1e-3 * np.abs(old).max())
    after = agent.get_state()
    moved = zip(
        state["variables"] + state["scaling"]["variables"],
        after["variables"] + after["scaling"]["variables"],
        strict=True,
    )
    assert sum(not np.allclose(old, new, rtol=0.3) for old, new in moved) >= 3


@pytest.mark.parametrize("own", [False, True])
def test_with_no_update_or_a_rate_of_zero_no_data_changes_an_output(own):
    agent = learner(readme_network() if own else None, hidden_units=None if own else 8)
    agent.fit(Sign(shift=100.0), 200, verbose=0)
    observations, _ = Sign(shift=100.0).examples(20)
    before = agent.predict(observations)
    agent.replay.add(agent.replay.sample(1)._replace(reward=[-1000.0]))
    assert_array_equal(agent.predict(observations), before)
    scale = agent.return_scale
    agent.optimizer.learning_rate = 0.0
    agent.fit(Sign(gain=1e3, pay=1e3), 400, verbose=0)
    assert agent.return_scale > 30 * scale
    assert_allclose(agent.predict(observations), before, atol=1e-3)


UNITS = {
    "small": {"gain": np.float32([0.001, 1])},
    "offset": {"gain": 50.0, "shift": 5000.0},
    "faint": {"pay": 1e-4},
    "bonus": {"bonus": 1e5},
}


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("make", [readme_network, pytest.param(Subclassed, marks=pytest.mark.slow)])
def test_the_users_own_model_learns_and_then_acts_as_the_agent_on_raw_observations(make, units):
    env = Sign(**UNITS[units])
    model = make()
    agent = learner(model)
    agent.fit(env, 700, verbose=0)
    observations, right = env.examples()
    assert agent.network is model and accuracy(agent, env) >= 0.95
    assert_array_equal(np.argmax(model(observations), 1), agent.act_batch(observations))
    values = agent.predict(observations)
    true = env.pay * (1 + np.eye(2)[right * 1]) + 2 * env.bonus
    assert np.median(np.abs(values - true)) < 0.3 * env.pay
    if not env.bonus:
        assert_allclose(model(observations), values, rtol=1e-4)


def test_a_model_that_has_learned_keeps_its_function_in_a_second_agent(tmp_path):
    env = Sign(**UNITS["offset"], pay=1e-4)
    first = learner(plain_network())
    first.fit(env, 500, verbose=0)
    first.network.save(tmp_path / "network.keras")
    model = keras.saving.load_model(tmp_path / "network.keras")
    observations, _ = env.examples()
    second = learner(model)
    second.compile(keras.optimizers.Adam(1e-6))
    second.fit(env, 200, verbose=0)
    assert second.updates
    assert_allclose(model(observations), first.predict(observations), atol=2e-6)


@pytest.mark.parametrize("first", [[], [layers.Rescaling(1 / 50, -100)]])
def test_inputs_near_one_and_those_that_the_model_scales_are_left_alone(first):
    model = plain_network(*first)
    before = model.get_weights()
    agent = learner(model)
    agent.compile(keras.optimizers.SGD(1e-3, clipvalue=1e-30))
    agent.fit(Sign(**UNITS["offset"]) if first else Sign(), 300, verbose=0)
    assert agent.updates and agent.return_scale == 1
    for old, new in zip(before, model.get_weights(), strict=True):
        assert_allclose(new, old, atol=1e-20)


@pytest.mark.parametrize(
    ("first", "env"),
    [
        (lambda: layers.Activation("relu"), UNITS["offset"]),
        (lambda: layers.Activation("tanh"), UNITS["small"]),
        (lambda: layers.Dropout(0.1), UNITS["offset"]),
        (lambda: layers.Rescaling(0.01), {"gain": 10.0, "shift": 5000.0}),
        (layers.BatchNormalization, {"gain": 1e-4}),
        (lambda: layers.Dense(4, use_bias=False), {"shift": 5000.0}),
        (layers.Identity, {"gain": 30.0, "shift": 1.7e9, "dtype": np.float64}),
    ],
)
def test_units_that_no_fold_reaches_are_refused_before_the_first_update(first, env):
    agent = learner(plain_network(first()))
    with pytest.raises(ValueError, match=r"entry \[0\] of 'observation'.*kn.layers.Standardize"):
        agent.fit(Sign(**env), 200, verbose=0)
    assert agent.updates == 0 and len(agent.replay) >= 100


@pytest.mark.parametrize(
    ("own", "env"),
    [
        (False, {"gain": 30.0, "shift": 1.7e9, "dtype": np.float64}),
        (False, {"gain": 1000, "shift": 10**12, "dtype": np.int64}),
        (True, {"gain": 30.0, "shift": 1.7e9, "dtype": np.float64}),
    ],
)
def test_an_offset_comes_off_before_the_cast(own, env):
    env = Sign(**env)
    first = kn.layers.Standardize(), layers.Activation("tanh")
    agent = learner(plain_network(*first, dtype="float64") if own else None)
    agent.fit(env, 500, verbose=0)
    observations, _ = env.examples()
    assert accuracy(agent, env) >= 0.95
    assert_array_equal(agent.policy_model()(observations), agent.act_batch(observations))
    assert_array_equal(np.argmax(agent.network(observations), 1), agent.act_batch(observations))


@pytest.mark.parametrize("setting", ["auto", True])
def test_a_network_over_a_set_stays_symmetric(setting):
    seed_keras()
    items = keras.Input((4, 2))
    x = layers.Dense(8, "relu")(items)
    x = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(1, 4)(x, x))
    agent = learner(keras.Model(items, layers.Dense(2)(x)), normalize_observations=setting)
    env = Sign(gain=np.float32([[100], [10], [1], [0]]), shift=300.0, shape=(4, 2))
    agent.fit(env, 200, verbose=0)
    observations, _ = env.examples()
    values = agent.predict(observations)
    assert values.std(0).min() > 1e-3
    assert_allclose(agent.predict(observations[:, ::-1]), values, atol=1e-4)


def test_an_image_is_scaled_by_what_it_holds():
    values = []
    for dtype in (np.uint8, np.float32):
        env = Sign(gain=5, shift=5, dtype=np.uint8, shape=(5, 5, 3))
        observations, _ = env.examples(20)
        env = gym.wrappers.TransformObservation(
            env, lambda x, dtype=dtype: x.astype(dtype), spaces.Box(0, 255, env.shape, dtype)
        )
        agent = quick(hidden_units=8, learning_starts=999)
        agent.fit(env, 100, verbose=0)
        values.append(agent.predict(observations))
    assert_array_equal(*values)
    assert np.std(agent.network.get_layer("standardize")(observations)) == pytest.approx(1, abs=0.1)


def test_a_float_one_hot_stays_as_it_is():
    sea = kn.envs.DeepSea(5)
    space = spaces.Box(-np.inf, np.inf, sea.observation_space.shape)
    agent = quick(hidden_units=8, learning_starts=999)
    agent.fit(gym.wrappers.TransformObservation(sea, np.float32, space), 50, verbose=0)
    cells = np.eye(25, dtype=np.float32).reshape(25, *space.shape)
    assert_array_equal(agent.network.get_layer("standardize")(cells), cells)


def test_one_wild_reward_and_one_wild_reading_do_not_decide_the_policy():
    class Glitching(Sign):
        def observe(self):
            return super().observe() + np.float32(1e9) * (self.total in (3, 400))

    env = Glitching(wild={5: 1e6, 350: -1e4})
    agent = learner(plain_network(), n_step=3)
    agent.fit(env, 700, verbose=0)
    assert accuracy(agent, env) >= 0.95
    assert agent.replay.get_state()["columns"]["reward"].max() >= 1e6


class Gamble(gym.Env):
    """One action pays 1. The other pays 2, but -400 one time in fifty."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        gamble = -400.0 if self.np_random.random() < 0.02 else 2.0
        return 0, gamble if action else 1.0, True, False, {}


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_a_rare_penalty_that_recurs_is_avoided(kind):
    agent = kind(hidden_units=8, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(Gamble(), 4000, verbose=0)
    assert agent.act(0) == 0


@pytest.mark.slow
def test_a_second_stage_is_learned_although_the_replay_holds_the_first(tmp_path):
    agent = learner(hidden_units=16)
    agent.fit(Sign(pay=-1000.0, bonus=1000.0), 1500, verbose=0)
    agent.fit(Sign(), 2500, verbose=0)
    assert accuracy(agent, Sign()) >= 0.95 and len(agent.replay) == 4000
    agent.save(tmp_path / "agent.keras")
    assert keras.saving.load_model(tmp_path / "agent.keras").replay.sample(999).reward.max() == 1


def test_a_run_in_folded_units_resumes_exactly(tmp_path):
    def make():
        return learner(readme_network())

    env = {"gain": 50.0, "shift": 5000.0, "pay": 1e-4}
    first = make()
    first.fit(Sign(**env), 200, verbose=0)
    first.save_weights(tmp_path / "agent.weights.h5")
    second = make()
    second.load_weights(tmp_path / "agent.weights.h5")
    for agent in (first, second):
        agent.fit(Sign(**env | {"gain": 90.0, "pay": 4e-4}), 200, verbose=0)
    assert_same(first.get_state(), second.get_state())


@pytest.mark.slow
def test_an_optimizers_average_is_in_the_models_own_units():
    env = Sign(**UNITS["offset"], pay=1e-4)
    agent = learner(plain_network())
    agent.compile(keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.9))
    agent.fit(env, 700, verbose=0)
    assert accuracy(agent, env) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac", "naf", "imitation", "offline", "interact"])
def test_every_way_to_train_takes_a_users_model_in_any_units(kind):
    env = Sign(**UNITS["offset"], pay=1e-4, box=kind in ("sac", "naf"), wild={7: 50.0})
    settings = {"gamma": 0.5, "seed": 0}
    model = plain_network(outputs=1 if kind == "sac" else 2)
    if kind == "ppo":
        agent = PPO(model, plain_network(outputs=1), **settings)
        agent.fit(env, 12_000, verbose=0)
    elif kind == "sac":
        agent = SAC(model, own_critic(), learning_starts=200, **settings)
        agent.fit(env, 3000, verbose=0)
    elif kind == "naf":
        model = keras.Sequential([*model.layers[:-1], kn.layers.NAFHead(1)])
        agent = NAF(model, learning_starts=200, **settings)
        agent.fit(env, 3000, verbose=0)
    elif kind == "imitation":
        agent = kn.agents.Imitation(model, seed=0)
        agent.fit(kn.Problem(env, lambda x, _: int(x[0] > 5000)), epochs=3, verbose=0)
    elif kind == "offline":
        logger = learner(learning_starts=9999)
        logger.fit(env, 2000, verbose=0)
        agent = learner(model)
        agent.fit_offline(kn.Dataset.from_replay(logger), 600, verbose=0)
    else:
        agent = learner(model)
        observation, _ = env.reset(seed=0)
        with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
            for _ in range(700):
                observation, reward, *_ = env.step(run.act(observation))
                run.observe(reward, observation, False, False)
    observations, right = env.examples()
    actions = agent.act_batch(observations)
    assert np.mean((actions.ravel() > 0) == right) >= 0.9
    if isinstance(env.action_space, spaces.Discrete):
        assert_array_equal(np.argmax(model(observations), 1), actions)


@pytest.mark.parametrize(("gain", "pay"), [(0.05, 1.0), (1e-3, 1e-3)])
@pytest.mark.slow
def test_an_agent_that_was_saved_without_its_steps_goes_on_in_any_units(gain, pay, tmp_path):
    first = learner(hidden_units=16)
    first.fit(Sign(), 500, verbose=0)
    first.save_weights(tmp_path / "agent.weights.h5", include_replay=False)
    agent = learner(hidden_units=16, learning_starts=1000)
    agent.load_weights(tmp_path / "agent.weights.h5")
    agent.compile(keras.optimizers.Adam(1e-6))
    agent.fit(Sign(gain=gain, pay=pay), 1100, verbose=0)
    observations, _ = Sign().examples()
    # Narrower readings are a part of the old task, and far smaller ones are that task again.
    shown = observations if pay == 1 else gain * observations
    assert np.median(np.abs(agent.predict(shown) / pay - first.predict(observations))) < 0.25


@pytest.mark.parametrize(
    "first", [lambda: layers.LSTM(8), lambda: layers.TimeDistributed(layers.Dense(8))]
)
def test_a_layer_that_runs_at_each_position_of_a_window_is_folded(first):
    model = plain_network(first(), shape=(3, 2))
    agent = learner(model)
    env = Sign(**UNITS["offset"], shape=(3, 2))
    agent.fit(env, 600, verbose=0)
    observations, right = env.examples()
    assert np.mean(np.argmax(model(observations), 1) == right) >= 0.9


def test_weights_that_lack_the_values_offset_go_on_in_another_agent():
    env = Sign(bonus=1000.0)
    first = learner(plain_network())
    first.fit(env, 500, verbose=0)
    agent = learner(plain_network())
    agent.build_for(env)
    agent.set_weights(first.get_weights())
    agent.compile(keras.optimizers.Adam(1e-6))
    agent.fit(env, 200, verbose=0)
    observations, _ = env.examples()
    assert_allclose(agent.predict(observations), first.predict(observations), atol=1)


@pytest.mark.slow
def test_litert_takes_float64_observations_that_the_agent_standardizes(tmp_path):
    agent = learner(hidden_units=4, normalize_observations=True)
    agent.fit(Sign(dtype=np.float64), 110, verbose=0)
    agent.export(tmp_path / "policy.tflite", "litert")
    assert (tmp_path / "policy.tflite").exists()


@pytest.mark.slow
def test_a_gaussian_policy_widens_again_in_a_new_stage():
    agent = PPO(hidden_units=4, rollout_steps=600, update_epochs=1, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(Sign(pay=1000.0, box=True), 1200, verbose=0)
    agent.log_stddev.assign([-3.0])
    agent.fit(Sign(pay=1000.0, box=True), 600, verbose=0)
    assert float(agent.log_stddev[0]) < -2.9
    agent.fit(Sign(box=True), 1200, verbose=0)
    assert float(agent.log_stddev[0]) == pytest.approx(agent.first_log_stddev, abs=0.1)
