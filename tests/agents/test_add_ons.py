"""Add-ons, on networks small enough to follow by hand."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import keras_noisy as kn
from examples.pqn import PQN
from keras_noisy.agents import DQN, AddOn, Objective, Target
from keras_noisy.feeds import ValueLimits
from tests.agents.test_algorithms import BATCH, bias, descend, pair
from tests.distributed.in_process import InProcess
from tests.helpers import Counter, Random, assert_same, linear, quick, stored

SGD = keras.optimizers.SGD


def add_on(**hooks):
    """Returns an add-on whose hooks are these functions, which take no `self`."""
    methods = {name: staticmethod(hook) for name, hook in hooks.items()}
    return type("Mine", (AddOn,), methods)()


def slopes(*values):
    """A network whose outputs are the observation times `values`."""
    model = linear([0] * len(values))
    model.set_weights([np.array([values]), np.zeros(len(values))])
    return model


def eager(agent, env=None, optimizer=None):
    agent.compile(optimizer or SGD(0.0), run_eagerly=True)
    agent.build_for(env or Counter())
    return agent


@keras.saving.register_keras_serializable("tests")
class Everything(AddOn):
    """Uses every hook, with a user's network that learns to give 1."""

    def __init__(self, model, noise=0.1):
        self.model = model
        self.noise = noise

    def build_networks(self, spaces, builder, networks):
        networks.add("guess", self.model, target=Target(0.5))

    def objectives(self):
        return [Objective("guess", self.error)]

    def error(self, batch, step):
        return (step.online("guess", batch.observation)[:, 0] - 1) ** 2

    def reward_bonus(self, batch, step):
        return step.target("guess", batch.next_observation)[:, 0]

    def augment(self, observation, step):
        return observation + self.noise * step.normal(observation.shape)

    def logs(self, batch, step):
        return {"slow_guess": step.target("guess", batch.observation)[:, 0]}


def test_bonuses_add_up_and_the_loss_sees_augmented_observations():
    first = add_on(
        reward_bonus=lambda batch, step: 10 * batch.observation[:, 0],
        augment=lambda observation, step: observation + 1,
    )
    second = add_on(
        reward_bonus=lambda batch, step: batch.reward,
        augment=lambda observation, step: observation * 2,
        logs=lambda batch, step: {"paid": batch.reward, "seen": batch.next_observation[0, 0]},
    )
    agent = eager(DQN(slopes(1, 3), add_ons=[first, second]))
    logs = agent.train_on_batch(kn.Transition([[1.0]], [0], [5], [0.5], [[2.0]]))
    # The reward is 5 + 10 + 5, and the observations 1 and 2 become 4 and 6.
    assert logs == {"loss": (20 + 0.5 * 18 - 4) ** 2 / 2, "q_value": 4, "paid": 20, "seen": 6}


def test_a_bonus_is_in_scales_of_the_returns_and_is_neither_stored_nor_logged_as_return():
    seen = []

    class Recording(DQN):
        def compute_td_loss(self, batch, online, target):
            seen.append((float(batch.reward[0]), self.return_scale))
            return super().compute_td_loss(batch, online, target)

    pays = add_on(reward_bonus=lambda batch, step: batch.reward + 2)
    agent = eager(quick(Recording, linear([0, 0]), add_ons=[pays], normalize_rewards=True))
    logs = agent.fit(Counter(1, reward=lambda step: 1000.0), 10, verbose=0).history
    reward, scale = seen[-1]
    assert scale > 10
    assert reward == pytest.approx(2000 / scale + 2)
    assert logs["episode_return"] == [1000]
    assert set(stored(agent)["reward"]) == {1000}


def test_a_rollouts_bonus_reaches_its_returns_and_padding_does_not_count():
    pays = add_on(
        reward_bonus=lambda batch, step: batch.reward * ops.sum(batch.weight),
        augment=lambda observation, step: observation + 1,
        logs=lambda batch, step: {"discount": batch.discount},
    )
    settings = {"gamma": 0.5, "q_lambda": 1.0, "rollout_steps": 4, "update_epochs": 1}
    agent = eager(PQN(slopes(1, 2), add_ons=[pays], **settings))
    zeros = np.zeros((3, 1))
    logs = agent.train_on_batch(kn.Rollout(zeros, [0] * 3, [1, 2, 3], [0, 1, 0], [0] * 3, zeros))
    # Three rows are real, so the rewards become 4, 8 and 12. The Q-values are 1 and 2 everywhere.
    returns = np.array([4 + 0.5 * 8, 8, 12 + 0.5 * 2])
    assert logs == pytest.approx({"loss": np.mean((returns - 1) ** 2), "discount": 1 / 3})


def test_a_sequence_is_shown_as_single_steps():
    def steps_apart(batch, step):
        return batch.next_observation[:, 0] - batch.observation[:, 0]

    def build_networks(spaces, builder, networks):
        observation, x = builder.observe()
        assert networks.add("flat", keras.Model(observation, builder.dense(3)(x))).shape == (2, 3)

    mine = add_on(
        build_networks=build_networks,
        reward_bonus=steps_apart,
        augment=lambda observation, step: 10 * observation,
        logs=lambda batch, step: {"paid": batch.reward, "apart": steps_apart(batch, step)},
    )
    settings = {"sequence_length": 4, "n_step": 1, "hidden_units": 2, "normalize_rewards": False}
    agent = eager(quick(DQN, add_ons=[mine], noisy=False, dueling=False, **settings))
    logs = agent.fit(Counter(3), 10, verbose=0).history
    assert_allclose([logs["paid"], logs["apart"]], [[2], [10]], rtol=1e-6)


def with_network(*objectives):
    return add_on(
        build_networks=lambda spaces, builder, networks: networks.add("mine", linear([0])),
        objectives=lambda: list(objectives),
    )


def test_each_side_trains_its_own_weights_with_its_own_optimizer_state():
    def both(batch, step):
        return descend("network")(batch, step) + descend("mine")(batch, step)

    def both_upwards(batch, step):
        return -10 * both(batch, step)

    agent = pair(
        Objective("main", both),
        add_ons=[with_network(Objective("extra", both_upwards, learning_rate_scale=0.5))],
        optimizer=SGD(1.0, momentum=0.5),
    )
    agent.train_on_batch(BATCH)
    assert (bias(agent, "network"), bias(agent, "mine")) == (-1, 5)
    logs = agent.train_on_batch(BATCH)
    assert (bias(agent, "network"), bias(agent, "mine")) == (-2.5, 12.5)
    assert logs == {"loss": -1 + 5, "extra_loss": -10 * (-2.5 + 5)}
    assert int(agent.optimizer.iterations) == 2


def test_an_add_on_may_train_the_algorithms_network_and_split_updates_agree():
    def make():
        auxiliary = Objective("extra", descend("network", 2), trains=["network"], every=2)
        pays = add_on(reward_bonus=lambda batch, step: batch.reward)

        def loss(batch, step):
            return batch.reward * descend("network")(batch, step)

        add_ons = [with_network(auxiliary), pays]
        return eager(
            pair(Objective("main", loss), add_ons=add_ons, normalize_rewards=False),
            optimizer=SGD(1.0),
        )

    whole = make()
    split = make()
    for _ in range(2):
        whole.train_on_batch(BATCH)
        split.apply_gradients(split.compute_gradients(BATCH))
    assert bias(whole, "network") == -2 - 2 - 2
    assert_same(split.get_state(), whole.get_state())


def test_an_add_on_that_only_trains_itself_changes_no_bit_of_the_agent():
    def build_networks(spaces, builder, networks):
        observation, x = builder.observe()
        networks.add("mine", keras.Model(observation, builder.dense(1)(x)))

    mine = add_on(
        build_networks=build_networks, objectives=lambda: [Objective("mine", descend("mine"))]
    )
    agents = [
        quick(DQN, add_ons=add_ons, hidden_units=2, dueling=False) for add_ons in ([], [mine])
    ]
    plain, added = (eager(agent).fit(Counter(), 12, verbose=0).history for agent in agents)
    assert added.keys() - plain.keys() == {"mine_loss", "mine_learning_rate"}
    assert added["loss"] == plain["loss"]
    assert_same(agents[1].network.get_weights(), agents[0].network.get_weights())
    assert "add_ons" not in agents[0].get_config()
    # The add-on's default network follows the observations' statistics too.
    statistics = [agents[1].get_network(name).get_weights()[0] for name in ("network", "mine")]
    assert_same(*statistics)


def everything(**settings):
    return quick(DQN, linear([0, 0]), add_ons=[Everything(linear([0]), noise=0.2)], **settings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with an agent's two kinds of file, and that agent after a second `fit`."""
    folder = tmp_path_factory.mktemp("add_ons")
    agent = everything(optimizer=keras.optimizers.Adam(0.05))
    agent.fit(Counter(), 24, verbose=0)
    agent.save(folder / "agent.keras")
    agent.save_weights(folder / "agent.weights.h5")
    agent.fit(Counter(), 16, verbose=0)
    return folder, agent


def test_the_users_own_model_is_trained_and_the_policy_knows_nothing_of_it(saved):
    _, agent = saved
    [mine] = agent.add_ons
    assert mine.model is agent.get_network("guess")
    assert mine.model(np.ones((1, 1)))[0, 0] > 0.5
    assert agent.history.history["slow_guess"][0] > 0
    assert agent.predict(np.ones((1, 1))).shape == (1, 2)
    assert agent.policy_model().count_params() == agent.network.count_params()


@pytest.mark.parametrize("way", ["whole", "passed", "left out"])
def test_a_loaded_agent_resumes_exactly(saved, way):
    folder, expected = saved
    if way == "whole":
        agent = keras.saving.load_model(folder / "agent.keras")
    else:
        agent = everything() if way == "passed" else DQN(linear([0, 0]))
        agent.load_weights(folder / "agent.weights.h5")
    assert agent.add_ons[0].noise == 0.2
    agent.fit(Counter(), 16, verbose=0)
    assert_same(agent.get_state(), expected.get_state())


def test_a_file_without_the_add_ons_networks_is_refused(tmp_path):
    eager(DQN(linear([0, 0]))).save_weights(tmp_path / "plain.weights.h5")
    with pytest.raises(ValueError, match="It has 4 weights, and this agent 8"):
        everything().load_weights(tmp_path / "plain.weights.h5")


def test_a_backup_of_a_run_with_other_add_ons_is_refused(tmp_path):
    def crash(*_):
        raise KeyboardInterrupt

    def fit(noise):
        agent = quick(DQN, linear([0, 0]), add_ons=[Everything(linear([0]), noise)])
        backup = keras.callbacks.BackupAndRestore(tmp_path)
        crashing = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
        eager(agent).fit(Counter(), 4, callbacks=[backup, crashing], verbose=0)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit(noise=0.1)
    with pytest.raises(ValueError, match="of another run, which had add_ons="):
        fit(noise=0.3)


def test_an_attribute_that_changes_after_tracing_takes_effect():
    class Constant(AddOn):
        def logs(self, batch, step):
            return {"value": self.value}

    mine = Constant()
    agent = pair(Objective("main", descend("network")), add_ons=[mine])
    for mine.value in (1.0, 2.0):
        assert agent.train_on_batch(BATCH)["value"] == mine.value


def test_it_runs_within_interact_as_in_fit():
    env = Counter()
    fitted = eager(everything(), optimizer=SGD(0.01))
    fitted.fit(env, 12, verbose=0)
    agent = eager(everything(), optimizer=SGD(0.01))
    with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
        for _ in range(4):
            observation, _ = env.reset()
            for _ in range(3):
                observation, reward, terminated, truncated, _ = env.step(run.act(observation))
                run.observe(reward, observation, terminated, truncated)
    assert bias(agent, "guess") > 0
    assert_same(agent.get_weights(), fitted.get_weights())


def one_logged_step():
    env = Counter()
    zeros = np.zeros((1, 1))
    columns = {"observations": zeros, "actions": [0], "rewards": [1], "next_observations": zeros}
    return kn.Dataset(env.observation_space, env.action_space, terminations=[True], **columns)


def test_offline_it_trains_and_its_bonus_widens_the_limits_of_the_values(monkeypatch):
    allowed = []
    monkeypatch.setattr(ValueLimits, "allow_bonus", lambda _, size: allowed.append(size))
    agent = eager(everything(), optimizer=SGD(0.25))
    agent.fit_offline(one_logged_step(), 2, verbose=0)
    # Each update halves the error at the observation 0, but for the augmentation's noise.
    assert bias(agent, "guess") == pytest.approx(0.75, abs=0.02)
    assert allowed == [pytest.approx(0.25)]


@pytest.mark.parametrize(("bonus", "is_refused"), [(0, True), (100, False)])
def test_values_that_a_bonus_explains_are_not_running_away(bonus, is_refused):
    limits = ValueLimits(one_logged_step(), gamma=0.9, get_step_error=lambda: 1.0)
    limits.allow_bonus(bonus)
    try:
        for _ in range(4):
            limits.watch(np.array([101.0]), updates=250)
    except FloatingPointError:
        assert is_refused
    else:
        assert not is_refused


def test_workers_that_send_gradients_use_the_add_on_and_its_latest_target():
    mine = Everything(linear([0]), noise=0.0)
    agent = kn.agents.ActorCritic(rollout_steps=2, hidden_units=2, add_ons=[mine], seed=0)
    eager(agent, optimizer=SGD(0.125))
    logs = agent.fit(lambda: Counter(1), 4, steps_per_epoch=2, workers=InProcess(1), verbose=0)
    assert bias(agent, "guess") == 1 - 0.75**2
    assert logs.history["slow_guess"] == [0, 0.125]


@pytest.mark.parametrize("kind", ["PPO", "SAC"])
def test_an_algorithm_with_several_networks_keeps_its_logs(kind):
    env = Random(gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,)))
    mine = Everything(linear([0]))
    if kind == "PPO":
        agent = kn.agents.PPO(rollout_steps=9, update_epochs=1, hidden_units=2, add_ons=[mine])
    else:
        agent = quick(kn.agents.SAC, hidden_units=2, add_ons=[mine])
    logs = eager(agent, env).fit(env, 9, verbose=0).history
    assert logs["guess_loss"] == [pytest.approx(1)]
    if kind == "SAC":  # Only the critic's objective is due in the first update.
        assert logs["loss"] == logs["critic_loss"]
    else:
        assert logs["policy_loss"] != logs["loss"]


def test_imitation_takes_networks_and_augmentation_and_refuses_a_bonus():
    mine = add_on(
        build_networks=lambda spaces, builder, networks: networks.add("mine", slopes(1)),
        objectives=lambda: [Objective("mine", descend("mine"))],
        augment=lambda observation, step: observation + 2,
    )
    agent = eager(kn.agents.Imitation(slopes(1, 0), batches_per_epoch=1, add_ons=[mine]))
    agent.compile(SGD(1.0))
    logs = agent.fit(dataset=one_logged_step(), epochs=1, verbose=0).history
    assert_allclose([logs["loss"], logs["mine_loss"]], [[np.log1p(np.exp(-2))], [2]], rtol=1e-5)
    assert bias(agent, "mine") == pytest.approx(-1)
    paid = eager(kn.agents.Imitation(slopes(1, 0), add_ons=[Everything(linear([0]))]))
    with pytest.raises(ValueError, match="Everything defines `reward_bonus`.*no rewards"):
        paid.fit(dataset=one_logged_step(), epochs=1, verbose=0)


def test_the_parts_of_a_nested_observation_are_augmented_and_pixels_may_become_floats():
    space = gym.spaces.Dict(a=gym.spaces.Box(0, 0, (2, 2), np.uint8), b=gym.spaces.Discrete(1))
    mine = add_on(
        augment=lambda parts, step: parts | {"a": ops.cast(parts["a"], "float32") + 0.5},
        logs=lambda batch, step: {"a": ops.mean(batch.observation["a"])},
    )
    agent = quick(DQN, add_ons=[mine], hidden_units=2, noisy=False, dueling=False)
    assert eager(agent, Random(space)).fit(Random(space), 10, verbose=0).history["a"] == [0.5]


def test_a_layer_is_shared_through_the_agents_networks_and_not_through_the_constructor():
    def build_networks(spaces, builder, networks):
        head = keras.layers.Dense(1, kernel_initializer="ones")
        networks.add("mine", keras.Sequential([*networks.get("network").layers, head]))

    mine = add_on(
        build_networks=build_networks, objectives=lambda: [Objective("mine", descend("mine"))]
    )
    agent = eager(pair(Objective("main", descend("network")), add_ons=[mine]), optimizer=SGD(1.0))
    agent.train_on_batch(BATCH)
    assert (bias(agent, "network"), bias(agent, "mine")) == (-1, -1)  # The algorithm owns it.
    shared = linear([0, 0])
    with pytest.raises(ValueError, match="Everything was given layers that another network"):
        eager(DQN(shared, add_ons=[Everything(shared)]))


def constant(value):
    return lambda *_: value


@pytest.mark.parametrize(
    ("add_ons", "message"),
    [
        ([AddOn], "instances of `kn.agents.AddOn`"),
        ([kn.exploration.EpsilonGreedy(0.1)], "goes into `exploration`"),
        ([add_on(objectives=constant(None))], "`Mine.objectives` must return a list"),
        ([add_on(objectives=constant([Objective("a", descend("network"))]))], "train nothing"),
        ([with_network(Objective("td", descend("mine")))], "Mine has an objective named 'td'"),
        ([with_network(), with_network()], "name of its own. Received: 'mine'"),
        ([add_on(reward_bonus=constant(None))], r"`Mine.reward_bonus`.*\(8,\). Received: None"),
        ([add_on(reward_bonus=lambda b, s: b.observation)], r"Received: shape \(8, 1\)"),
        ([add_on(augment=lambda x, s: x[:1])], r"`Mine.augment`.*\[8, 1\]. Received: \[1, 1\]"),
        ([add_on(augment=constant(None))], "`Mine.augment`.*Received: None"),
        ([add_on(logs=constant(1.0))], "`Mine.logs` must return a dict"),
        ([add_on(logs=constant({"loss": 1.0}))], r"returns \['loss'\], which is taken"),
        ([add_on(logs=lambda b, s: {"x": b.observation})], "'x' of Mine's logs must have shape"),
    ],
)
def test_a_bad_add_on_is_refused_before_the_first_step(add_ons, message):
    env = Counter()
    with pytest.raises((TypeError, ValueError), match=message):
        eager(quick(DQN, linear([0, 0]), add_ons=add_ons)).fit(env, 20, verbose=0)
    assert env.total == 0


def test_the_config_follows_the_attributes_and_refuses_an_argument_that_has_none():
    mine = Everything(None, noise=0.1)
    mine.noise = 0.9
    assert mine.get_config() == {"model": None, "noise": 0.9}
    del mine.noise
    with pytest.raises(ValueError, match="Keep it as `self.noise`"):
        mine.get_config()
