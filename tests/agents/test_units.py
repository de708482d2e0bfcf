"""Learning does not depend on the units of the observations or of the rewards."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from examples.ddpg import DDPG
from examples.pqn import PQN
from keras_noisy.agents import DQN, NAF, PPO, ActorCritic, CategoricalValues
from tests.helpers import Counter, assert_same, linear, network, quick, seed_keras, slow_but_for


class Plant(gym.Env):
    """A level that actions move, seen in any units. Its first rewards are 0, and one is huge."""

    def __init__(self, box=False, gains=(1, 1, 1), pay=1.0, shift=0.0, unpaid=40):
        self.gains = np.float32(gains)
        self.pay = pay
        self.shift = shift
        self.actions = []
        self.unpaid = unpaid
        high = np.float32([np.inf, 9, 1]) * self.gains
        seen = spaces.Box(shift - high, shift + high)
        self.observation_space = spaces.Dict(seen=seen, gear=spaces.Discrete(3))
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.normal()
        self.time = 0
        return self.observe(), {}

    def observe(self):
        late = len(self.actions) > 70  # The last entry is constant at first.
        seen = np.float32([self.level, self.time, late]) * self.gains + np.float32(self.shift)
        return {"seen": seen, "gear": self.time % 3}

    def step(self, action):
        self.actions.append(np.ravel(action)[0])
        push = self.actions[-1] - (np.ndim(action) == 0)
        self.level += 0.3 * push + self.np_random.normal(0, 0.1)
        self.time += 1
        total = len(self.actions)
        reward = 0.0 if total < self.unpaid else 1000.0 if total == 100 else 1 - abs(self.level)
        return self.observe(), self.pay * reward, self.time > 7, False, {}


def own_network(outputs):
    seed_keras()
    return keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(outputs)]
    )


REPLAY = {"learning_starts": 16, "batch_size": 8, "seed": 0}
SMALL = REPLAY | {"hidden_units": 8}
ROLLOUTS = {"rollout_steps": 32, "hidden_units": 8, "seed": 0}
BOTH = {"normalize_observations": True, "normalize_rewards": True}
GREEDY = {"exploration": [kn.exploration.LayerNoise()]}
#: Each takes the factor on the rewards, for the numbers that a user gives in their units.
AGENTS = {
    "dqn": lambda pay: DQN(**GREEDY, **SMALL),
    "huber": lambda pay: DQN(huber_delta=0.5 * pay, **GREEDY, **SMALL),
    "rainbow": lambda pay: kn.agents.Rainbow(**SMALL),
    "categorical": lambda pay: DQN(
        distribution=CategoricalValues(9, -900 * pay, 900 * pay), **GREEDY, **SMALL
    ),
    "recurrent": lambda pay: DQN(sequence_length=2, **GREEDY, **SMALL),
    "parameter-noise": lambda pay: DQN(
        exploration=kn.exploration.ParameterNoise(0.3, random_steps=0), **SMALL
    ),
    "own-network": lambda pay: DQN(
        own_network(3), exploration=kn.exploration.EpsilonGreedy(0.1), **BOTH, **REPLAY
    ),
    "posterior": lambda pay: kn.agents.PosteriorDQN(**SMALL),
    "posterior-no-floor": lambda pay: kn.agents.PosteriorDQN(min_return_scale=0, **SMALL),
    "naf": lambda pay: NAF(**SMALL),
    "sac": lambda pay: kn.agents.SAC(**SMALL),
    "td3": lambda pay: kn.agents.TD3(**SMALL),
    "ppo": lambda pay: PPO(update_epochs=2, **ROLLOUTS),
    "actor-critic": lambda pay: ActorCritic(**ROLLOUTS),
    "linear-baseline": lambda pay: ActorCritic(baseline="linear", **ROLLOUTS),
    "ddpg": lambda pay: DDPG(**SMALL),
    "pqn": lambda pay: PQN(**GREEDY, **ROLLOUTS),
}


def actions_and_weights(name, gains, pay):
    env = Plant(name in ("naf", "sac", "td3", "ppo", "ddpg"), gains, pay)
    if name == "huber":
        env.unpaid = 0  # Until a reward is seen, nothing says how large a delta is.
    agent = AGENTS[name](pay)
    # SGD is the cheapest to trace, and it passes any change in a gradient on to the weights.
    optimizer = None if name in ("dqn", "naf", "ppo") else keras.optimizers.SGD(0.003)
    agent.compile(optimizer, steps_per_execution=4, jit_compile=name == "naf")
    agent.fit(env, 150, verbose=0)
    assert agent.updates and len(set(env.actions[-50:])) > 1
    return env.actions, [weight.numpy() for weight in agent.trainable_weights]


@pytest.mark.parametrize("name", slow_but_for(("dqn", "own-network", "ppo"), AGENTS))
def test_a_power_of_two_in_the_units_changes_no_action(name):
    pay = 2.0**-23 if len(name) % 2 else 2.0**19
    if name == "posterior":
        pay = 1  # Its prior states the size of the rewards.
    assert_same(
        actions_and_weights(name, gains=(1, 1, 1), pay=1),
        actions_and_weights(name, gains=(2.0**21, 2.0**-17, 8), pay=pay),
    )


def test_the_statistics_by_hand():
    agent = quick(gamma=0.5, hidden_units=4, learning_starts=99)
    logs = agent.fit(Counter(3, reward=float), 6, verbose=0).history
    sums = [1, 2.5, 4.25, 4, 7, 9.5]
    assert logs["return_scale"] == [agent.return_scale] == [pytest.approx(np.std(sums) / 10)]
    to_returns = agent.network.get_layer("to_returns")
    standardize = agent.network.get_layer("standardize")
    assert_allclose(
        to_returns(np.float32([0, 10])), 21 / 4 + np.float32([0, np.std(sums)]), rtol=1e-6
    )
    assert_allclose(standardize(np.float32([[1], [2], [1e6]]))[:, 0], [0, 1.5**0.5, 10], atol=0.2)
    assert_same(agent.target_network.get_weights(), agent.network.get_weights())


def test_equal_rewards_start_values_at_zero():
    agent = quick(gamma=0.0, hidden_units=4, learning_starts=9999)
    agent.fit(Counter(reward=lambda step: -1.0), 1100, verbose=0)
    assert agent.return_scale == pytest.approx(1 / 50)
    assert agent.network.get_layer("to_returns")(np.zeros(1)) == 0


@pytest.mark.parametrize("at", [20, 3000])
def test_one_glitch_does_not_flatten_an_entry(at):
    class Glitch(Counter):
        def observe(self):
            return np.float32([1e15 if self.total == at else self.count])

    agent = quick(hidden_units=4, learning_starts=9999)
    agent.fit(Glitch(10), 5000, verbose=0)
    low, high = agent.network.get_layer("standardize")(np.float32([[0], [9]]))[:, 0]
    assert 1.5 < high - low < 3.2


class Bandit(Plant):
    """Pays 5,000 for the sign of an entry that lies 1,000 deviations from 0, and else 3,000."""

    def step(self, action):
        return self.observe(), 3000.0 + 2000 * (action == (self.level > 0)), True, False, {}


@pytest.mark.parametrize("own", [False, True])
def test_what_a_user_reads_is_in_the_environments_units(own, tmp_path):
    settings = {"network": own_network(3), **BOTH} if own else {"hidden_units": 16, "noisy": False}
    agent = quick(optimizer=keras.optimizers.Adam(0.01), burst=32, batch_size=32, **settings)
    agent.fit(Bandit(shift=1000.0), 2500, verbose=0)
    seen = np.float32([[998.5, 1000, 1000], [1001.5, 1000, 1000]])
    batch = {"seen": seen, "gear": np.zeros(2, int)}
    q = agent.predict(batch)
    assert_allclose(q, [[5000, 3000, 3000], [3000, 5000, 3000]], atol=500)
    assert set(agent.replay.sample(99).reward) == {3000, 5000}
    assert_array_equal(agent.policy_model()(batch), [0, 1])
    agent.save(tmp_path / "agent.keras")
    assert_array_equal(keras.saving.load_model(tmp_path / "agent.keras").predict(batch), q)
    if own:
        return
    agent.network.save(tmp_path / "network.keras")
    alone = keras.saving.load_model(tmp_path / "network.keras")
    encoded = {"seen": seen, "gear": np.float32([[1, 0, 0]] * 2)}
    assert_allclose(alone([encoded[key] for key in Bandit().observation_space]), q, rtol=1e-5)
    # As a user's network it is the function that it was.
    other = quick(DQN, alone, learning_starts=999)
    other.fit(Bandit(shift=1000.0), 50, verbose=0)
    assert_allclose(other.predict(batch), q, rtol=1e-5)


def test_nafs_network_gives_q_in_the_environments_units():
    agent = quick(
        NAF, hidden_units=4, learning_starts=999, huber_delta=None, target_noise=0, tau=1.0
    )
    agent.fit(Plant(True, pay=1000), 60, verbose=0)
    batch = agent.replay.sample(8)
    now = agent.predict(batch.observation)
    following = agent.predict(batch.next_observation)
    q = now["value"] - 0.5 * (now["cholesky"][:, 0] * (batch.action - now["mu"]))[:, 0] ** 2
    errors = (batch.reward + batch.discount * following["value"] - q) / agent.return_scale
    agent.compile(run_eagerly=True)
    assert agent.train_on_batch(batch)["loss"] == pytest.approx(np.mean(errors**2) / 2, rel=1e-3)


def test_statistics_are_frozen_outside_training_and_follow_set_weights_and_a_loop_of_ones_own():
    agent, other = (quick(hidden_units=4, learning_starts=9999) for _ in range(2))
    agent.fit(Plant(), 800, verbose=0)
    before = agent.get_weights()
    agent.evaluate(Plant(shift=7.0), 2, explore=True, verbose=0)
    assert_same(agent.get_weights(), before)
    other.build_for(Plant())
    other.network.set_weights(agent.network.get_weights())
    other.replay.add(agent.replay.sample(4))
    assert other.return_scale == pytest.approx(agent.return_scale, rel=0.02)
    assert_same(other.network.get_weights(), agent.network.get_weights())


@pytest.mark.parametrize("kind", [DQN, PPO])
@pytest.mark.parametrize("split", [False, True])
def test_batches_of_ones_own_are_learned_in_any_units(kind, split):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(32, 1))
    action = rng.integers(2, size=32)
    reward = rng.normal(size=32)
    never = np.zeros(32, bool)
    learned = []
    for gain in (1, 1024):
        settings = {"update_epochs": 2} if kind is PPO else {}
        agent = kind(hidden_units=4, seed=0, **settings)
        agent.compile(run_eagerly=True)
        agent.build_for(Counter())
        batch = kn.Transition(gain * x, action, gain * reward, np.full(32, 0.9), gain * x)
        if kind is PPO:
            batch = kn.Rollout(gain * x, action, gain * reward, never, never, gain * x)
        if split:
            agent.apply_gradients(agent.compute_gradients(batch))
        else:
            agent.train_on_batch(batch)
        assert agent.network.get_layer("standardize").get_weights()[0][4] == 32
        learned.append([weight.numpy() for weight in agent.trainable_weights])
    assert_same(*learned)


@pytest.mark.parametrize("settings", [{}, {"normalize_rewards": True}])
def test_another_agents_default_network_keeps_up_its_statistics(settings):
    first, other = (quick(hidden_units=4, learning_starts=20) for _ in range(2))
    first.build_for(Plant())
    second = quick(DQN, first.network, learning_starts=20, **settings)
    for agent in (second, other):
        agent.compile(run_eagerly=True)
        agent.fit(Plant(shift=500.0, pay=1000.0, unpaid=0), 28, verbose=0)
    assert_same(second.get_weights(), other.get_weights())


def test_a_frozen_or_wrapped_default_network_keeps_its_statistics():
    first = quick(hidden_units=4)
    first.fit(Counter(), 6, verbose=0)
    before = first.network.get_weights()
    wrapped = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0), first.network])
    quick(DQN, wrapped, learning_starts=99).fit(Counter(), 20, verbose=0)
    for name in ("standardize", "to_returns"):
        first.network.get_layer(name).trainable = False
    quick(DQN, first.network, learning_starts=99).fit(Counter(), 20, verbose=0)
    assert_same(first.network.get_weights(), before)


def test_a_users_q_network_beside_a_default_one_predicts_in_the_environments_units():
    class WithValues(DQN):
        def build_networks(self, spaces, builder):
            super().build_networks(spaces, builder)
            inputs, x = builder.observe()
            self.add_network("value", keras.Model(inputs, builder.to_returns(builder.dense(1)(x))))

    agent = quick(WithValues, network(1, 2), learning_starts=99)
    x = np.float32([[1], [2]])
    agent.fit(Counter(reward=lambda step: 1000.0 * step), 20, verbose=0)
    assert agent.return_scale > 100
    assert_allclose(agent.predict(x), agent.network(x), rtol=1e-5)


def test_nafs_automatic_delta_is_one_where_nothing_is_scaled():
    for on in (False, True):
        agent = NAF(normalize_rewards=on, hidden_units=4)
        agent.fit(Plant(box=True, unpaid=0), 20, verbose=0)
        assert agent.huber_delta == (agent.return_scale if on else 1)


def test_imitation_standardises_its_default_network():
    agent = kn.agents.Imitation(
        hidden_units=8, batches_per_epoch=100, rollouts_per_epoch=50, seed=0
    )
    agent.compile(keras.optimizers.Adam(0.02), jit_compile=False)
    env = Bandit(shift=1000.0)
    agent.fit(kn.Problem(env, lambda x, _: int(x["seen"][0] > 1000)), epochs=1, verbose=0)
    assert agent.evaluate(env, 50, verbose=0)["episode_return"] > 4800


def test_the_logs_show_the_rate_in_effect_whatever_a_callback_logs():
    agent = DQN(linear([0, 0]), learning_starts=0, updates_per_step=1)
    agent.compile(jit_compile=False)
    agent.optimizer.decay_updates = 20
    keep = keras.callbacks.LearningRateScheduler(lambda _, rate: rate)
    logs = agent.fit(Counter(), 30, steps_per_epoch=10, callbacks=[keep], verbose=0).history
    assert_allclose(logs["learning_rate"], [1.15e-3, 3e-4, 3e-4], rtol=1e-5)


@pytest.mark.parametrize("name", BOTH)
def test_a_bad_argument_is_named(name):
    with pytest.raises(ValueError, match=name):
        DQN(network(), **{name: "yes"})


def test_a_stop_at_an_epochs_end_leaves_the_weights_that_callbacks_saw():
    agent = quick(hidden_units=4)
    seen = []

    def stop(epoch, logs):
        seen.extend(agent.get_weights())
        counted = agent.network.get_layer("standardize").get_weights()[0][4, 0]
        assert counted < agent.env_steps  # The statistics have yet to count the last steps.
        agent.stop_training = True

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=stop)]
    agent.fit("CartPole-v1", 400, steps_per_epoch=200, callbacks=callbacks, verbose=0)
    assert_same(agent.get_weights(), seen)
