import functools
import threading

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from keras_noisy.imitation import _player
from keras_noisy.imitation._penalties import PENALTIES
from keras_noisy.imitation._player import Player, PlaySettings
from tests import helpers
from tests.agents.corridor import Corridor, PickLargest, corridors, data_of, student, to_goal
from tests.envs.stand_ins import RandomActor


@functools.cache
def _built_student():
    agent = student()
    agent.build_for(Corridor())
    return agent, agent.get_state()


def shared_student(rate=0.1):
    """Returns an untrained student of the corridor. It keeps its traces from test to test."""
    agent, state = _built_student()
    agent.set_state(state)
    agent.optimizer.learning_rate = rate
    return agent


@pytest.mark.parametrize("objective", ["any_good_action", "single_action", "max_advantage"])
def test_each_objective_learns_two_problems(objective):
    is_default = objective == "any_good_action"
    agent = shared_student() if is_default else student(objective=objective)
    problems = corridors()
    logs = agent.fit(problems, epochs=3, verbose=0).history
    # The untrained policy is sampled. A greedy one would always go left.
    assert 0 < logs["success_rate/right"][0] < 1
    assert logs["success_rate"][-1] >= 0.9
    assert (logs["dataset_size/right"][-1], logs["dataset_size/left"][-1]) == (3, 5)
    for problem, steps in zip(problems, (2, 3), strict=True):
        results = agent.evaluate(problem, verbose=0)
        assert (results["success_rate"], results["episode_return"]) == (1, -steps)
    assert not problems[0].env.closed


def test_ppo_starts_with_the_students_policy():
    agent = shared_student()
    agent.fit(corridors(), epochs=1, verbose=0)
    ppo = kn.agents.PPO(agent.network)
    ppo.build_for(Corridor())
    assert [ppo.act(np.float32([0, goal]), action_mask=[1, 1, 0]) for goal in (2, -3)] == [1, 0]


def test_each_teacher_labels_its_own_states_once_an_epoch(monkeypatch):
    env, asked = Corridor(2), []

    def peeking(observation, info):
        asked.append(env.place)
        return [env.place + 5, np.inf, -7]

    agent = shared_student(rate=0.0)
    problems = [kn.Problem(env, peeking, dead_end_cost=9), kn.Problem(Corridor(-2), lambda *_: 1)]
    agent.fit(problems, epochs=2, verbose=0)
    assert sorted(asked) == [-1, -1, 0, 0, 1, 1]
    first, second = (data_of(agent)[name] for name in ("problem", "problem_2"))
    places = first["columns"]["observation_0"][:, 0]
    assert first["columns"]["costs"].tolist() == [[place + 5, 9, 9] for place in places]
    assert second["columns"]["costs"].tolist() == [[1, 0, 500]] * 3
    assert first["counts"].tolist() == [2, 2, 2]

    # Shares are equal whatever the sizes, and draws follow the counts.
    feed = agent._parts.feed
    examples = feed.data["problem"]
    examples.add([next(iter(examples.counts))] * 14)
    monkeypatch.setattr(feed, "burst_length", 1000)
    burst = feed.draw(list(feed.data.values()), np.random.default_rng(0), 1000)
    drawn = burst.inputs["0.0/observation_0"]
    assert ((drawn[..., 1] > 0).sum(1) == 4).all()
    assert (drawn[:, :4, 0] == places[0]).mean() == pytest.approx(16 / 20, abs=0.03)


def test_a_teacher_that_labels_nothing_is_refused_before_any_update(tmp_path, recwarn):
    def slow(observation, info):
        raise TimeoutError

    empty = [
        kn.Problem(Corridor(), lambda *_: None, name="silent"),
        kn.Problem(Corridor(), slow, name="slow"),
        kn.Problem(Corridor(), lambda *_: [500, 600, 0], name="hopeless", dead_end_cost=500),
    ]
    agent = shared_student()
    with pytest.raises(ValueError, match=r"no data.*\['silent', 'slow', 'hopeless'\]"):
        agent.fit(empty + corridors(), epochs=1, verbose=0)
    assert agent.updates == 0
    measured = kn.Problem(Corridor(3), None, name="measured")
    logs = agent.fit([measured, *corridors()], epochs=2, verbose=0).history
    assert logs["dataset_size/measured"] == [0, 0] and np.isfinite(list(logs.values())).all()
    agent.save_dataset(tmp_path / "data.h5")
    assert agent.fit(epochs=1, dataset=tmp_path / "data.h5", verbose=0).history["loss"][0] < 1
    assert not [x for x in recwarn if x.category is UserWarning]


def test_close_and_high_costs_are_learned_and_a_new_problem_inherits_none(tmp_path):
    def problem(right, left, **options):
        return kn.Problem(Corridor(2), lambda *_: [left, right, 0], **options)

    def go_on(agent, *arguments, **options):
        agent.fit(problem(*arguments, **options), epochs=2, verbose=0)
        probabilities = agent.action_probabilities([[0, 2]], action_mask=[[1, 1, 0]])
        return probabilities[0, 1].round(1), data_of(agent)["problem"]["counts"].max()

    agent = shared_student()
    assert go_on(agent, 0, 0.005) == (1, 2)
    assert go_on(agent, 900.005, 900) == (0, 2)
    assert go_on(agent, 1e9, 1e9 + 1) == (1, 2)
    # The data of the earlier problems is kept, and an equal problem finds its own again.
    agent.save_weights(tmp_path / "agent.weights.h5")
    agent.load_weights(tmp_path / "agent.weights.h5")
    assert go_on(agent, 900.005, 900) == (0, 4)
    assert len(data_of(agent)) == 3
    assert go_on(agent, 900.005, 900, name="problem") == (0, 6)


def test_a_backup_goes_on_with_its_own_problem_and_no_earlier_one(tmp_path):
    def script(*more):
        # A lock hides what the problem holds, so that only the backup can tell that it is the same.
        env = Corridor()
        env.lock = threading.Lock()
        backup = keras.callbacks.BackupAndRestore(tmp_path)
        agent.fit(kn.Problem(env, to_goal), epochs=3, callbacks=[backup, *more], verbose=0)

    def interrupt_at(last):
        def interrupt(epoch, logs):
            if epoch == last:
                raise KeyboardInterrupt

        return keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)

    agent = shared_student(rate=0.0)
    agent.fit(kn.Problem(Corridor(), lambda *_: 0), epochs=1, verbose=0)
    for epoch in (1, 3):
        with pytest.raises(KeyboardInterrupt):
            script(interrupt_at(epoch))
    script()
    data = data_of(agent)
    assert data["problem"]["counts"].tolist() == [3, 3, 3]
    assert data["problem_2"]["counts"].tolist() == [1, 1, 1]


def test_an_untrained_agent_takes_the_mask_of_its_first_problem():
    agent = student(batches_per_epoch=1)
    agent.build_for(
        observation_space=Corridor.observation_space, action_space=Corridor.action_space
    )
    agent.fit(corridors(), epochs=1, verbose=0)
    with pytest.raises(ValueError, match="action_mask"):
        agent.act(np.float32([0, 2]))


def test_a_bad_answer_names_the_teacher_and_the_problem():
    agent = shared_student()
    answers = [([1, 2], r"shape \(2,\)"), ([[1, 2, 3]], r"shape \(1, 3\)"), (3, "no action")]
    answers += [(0.5, "no action"), (2, "forbids"), ([np.nan, 1, 1], "NaN"), ("left", "'left'")]
    for answer, message in answers:

        def oracle(observation, info, answer=answer):
            return answer

        with pytest.raises(ValueError, match=rf"`oracle`.*'maze'.*\(3,\).*{message}"):
            agent.fit(kn.Problem(Corridor(), oracle, name="maze"), epochs=1, verbose=0)
    assert not data_of(agent)


def test_a_trained_agent_teaches_actions_that_start_anywhere():
    def make():
        return helpers.Random(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(3, start=-1))

    teacher = kn.agents.DQN(helpers.linear([0.0, 0.001, 0.002], inputs=2))
    teacher.build_for(make)
    agent = student()
    agent.fit(kn.Problem(make, teacher), epochs=1, verbose=0)
    assert agent.act(np.float32([0.5, 0.5])) == 1


def test_a_network_of_any_size_serves_problems_that_it_never_saw():
    scores = [keras.layers.Dense(1, kernel_initializer="zeros"), keras.layers.Reshape((-1,))]
    agent = student(keras.Sequential([keras.Input((None, 1)), *scores]))
    problems = [kn.Problem(PickLargest(n), lambda x, _: -x[:, 0]) for n in (2, 3)]
    agent.fit(problems, epochs=1, verbose=0)
    assert agent.evaluate(PickLargest(20), verbose=0)["success_rate"] == 1
    [seen] = agent._parts.feed.seen_states()
    np.testing.assert_array_equal(seen, data_of(agent)["problem"]["columns"]["observation_0"])
    numbers = np.float32([[0.1], [0.2], [0.3], [0.9], [0.4]])
    assert agent.act(numbers) == 3
    assert agent.act(numbers, action_mask=[1, 1, 1, 0, 1]) == 4
    assert agent.predict(numbers[None]).shape == (1, 5)
    with pytest.raises(ValueError, match=r"one observation.*shape \(5, 2\)"):
        agent.act(np.zeros((5, 2)))
    with pytest.raises(ValueError, match="name of its own"):
        agent.fit(kn.Problem(PickLargest(4), None, name="problem"), epochs=1, verbose=0)


def test_penalties_by_hand_and_counted_once():
    regularizer = keras.regularizers.L2(1.0)
    network = keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Dense(2),
            keras.layers.LayerNormalization(),
            keras.layers.Dense(3, kernel_regularizer=regularizer),
        ]
    )
    network.layers[0].set_weights([np.float32([[1, 0], [-2, 0]]), np.float32([2, 0])])
    network.layers[2].set_weights([np.ones((2, 3)), np.float32([0, -4, 0])])
    expected = {"l1": 9 + 0.05 * 6, "l2": (11 + 0.05 * 20) / 2, "group_lasso": 3}
    assert {name: float(f(network)) for name, f in PENALTIES.items()} == pytest.approx(expected)

    agent = student(network, rate=0.0, l1=0.1, l2=0.2, group_lasso=0.3)
    unmasked = helpers.Random(Corridor.observation_space)
    logs = agent.fit(
        [*corridors(), kn.Problem(unmasked, lambda *_: 0)], epochs=1, verbose=0
    ).history
    penalties = [logs[f"{name}_penalty"][0] for name in expected]
    assert penalties == pytest.approx([0.93, 1.2, 0.9], abs=1e-5)
    assert logs["loss"][0] == pytest.approx(logs["imitation_loss"][0] + sum(penalties) + 6)


def test_learning_rate_steps_count_over_fits_and_keep_the_optimizer():
    agent = student(learning_rate_steps=[(3, 0.0), (1, 0.5)])
    rates = [agent.fit(corridors(), epochs=n, verbose=0).history["learning_rate"] for n in (2, 1)]
    assert sum(rates, []) == pytest.approx([0.1, 0.5, 0.5])
    before = agent.get_weights()
    agent.fit(corridors(), epochs=1, verbose=0)
    helpers.assert_same(agent.get_weights(), before)
    assert int(agent.optimizer.iterations) == 80
    agent.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10)))
    with pytest.raises(ValueError, match="has a schedule"):
        agent.fit(corridors(), epochs=1, verbose=0)


def played(problem, action=None):
    """Returns the success rate and the mean length of two episodes, played with no agent."""
    settings = PlaySettings(mask_key="auto", first_seed=0, episodes=2, asks_teachers=True)
    make_actor = functools.partial(RandomActor, action=action)
    experience = Player("problem", problem, settings).play(make_actor, seed=0)
    [(_, rate)] = experience.measures
    return rate, experience.steps / 2


def test_rollouts_end_in_endless_environments_and_at_dead_ends():
    class Stuck(Corridor):
        def observe(self):
            observation, info = super().observe()
            return observation, info | {"action_mask": info["action_mask"] * (self.place == 0)}

    for env, length in ((Corridor(9), 4), (Stuck(9), 1)):
        assert played(kn.Problem(env, to_goal, max_episode_steps=4)) == (0, length)


class Walk(gym.Env):
    """Ends after `length` steps, or never, and pays more at each step."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length, last_info):
        self.length = length
        self.last_info = last_info

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == self.length
        return np.zeros(2, np.float32), self.steps, ends, False, self.last_info if ends else {}


def test_success_is_reported_by_the_environment_and_never_guessed(monkeypatch):
    agent = student(rollouts_per_epoch=2, batches_per_epoch=1)
    goal = {"is_success": True}
    cases = [
        (Walk(3, {}), None, np.nan, 3),  # It may have crashed.
        (Walk(None, {}), 4, np.nan, 4),  # Lasting may be the goal.
        (gym.wrappers.TimeLimit(Walk(1200, goal), 2000), None, 1, 1200),
        (Walk(1200, goal), None, 1, 1200),
    ]
    for env, limit, rate, length in cases:
        problem = kn.Problem(env, lambda *_: 0, max_episode_steps=limit)
        np.testing.assert_equal(played(problem), (rate, length))
        results = agent.evaluate(problem, 1, verbose=0)
        np.testing.assert_equal(
            (results["success_rate"], results["episode_length"]), (rate, length)
        )
    with pytest.raises(ValueError, match="not ended after 5 steps"):
        agent.evaluate(problem, max_episode_steps=5, verbose=0)

    # An abandoned rollout gives labels, but no return and no rate, and neither does their mean.
    monkeypatch.setattr(_player, "_LONGEST_ROLLOUT", 1300)
    endless = kn.Problem(Walk(None, {}), lambda *_: 0, name="endless")
    logs = agent.fit([problem, endless], epochs=1, verbose=0).history
    assert logs["dataset_size/endless"] == logs["success_rate/problem"] == [1]
    assert np.isnan([logs["success_rate"], logs["episode_return"]]).all()


def test_falling_into_a_hole_is_no_success():
    env = gym.make("FrozenLake-v1", desc=["SG", "HH"], is_slippery=False)
    down, right = 1, 2
    assert played(kn.Problem(env, None), action=down) == (0, 1)
    assert played(kn.Problem(env, None), action=right) == (1, 1)


def test_an_end_with_no_sign_of_success_has_no_rate():
    class Silent(Corridor):
        def observe(self):
            return super().observe()[0], {}

    np.testing.assert_equal(played(kn.Problem(Silent(), None), action=0), (np.nan, 2))


def test_set_weights_renews_the_statistics_for_every_size():
    def scorer(mean):
        inputs, layer = keras.Input((None, 1)), keras.layers.Normalization(axis=None)
        outputs = layer(inputs)
        layer.adapt(np.float32([mean - 1, mean + 1]).reshape(2, 1, 1))
        return kn.agents.Imitation(keras.Model(inputs, keras.ops.abs(outputs)[..., 0]))

    agent, other, numbers = scorer(0), scorer(9), np.float32([[0.1], [0.5], [0.9]])
    for each in (agent, other):
        each.build_for(PickLargest(2))
    assert (agent.act(numbers), agent.act(numbers[:2])) == (2, 1)
    agent.set_weights(other.get_weights())
    assert (agent.act(numbers), agent.act(numbers[:2])) == (0, 0)


def test_a_non_finite_observation_or_loss_leaves_the_agent_clean():
    agent = shared_student(rate=1e38)
    broken = gym.wrappers.TransformObservation(Corridor(), lambda x: x * np.nan, None)
    with pytest.raises(FloatingPointError, match="observation of the problem 'broken'"):
        agent.fit(kn.Problem(broken, to_goal, name="broken"), epochs=1, verbose=0)
    assert not data_of(agent)
    with pytest.raises(FloatingPointError, match="undone"):
        agent.fit(corridors(), epochs=1, verbose=0)
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: student(objective="best"), "any_good_action"),
        (lambda: student(learning_rate_steps=[0.1, 5]), r"\(epoch, rate\) pairs"),
        (lambda: student(learning_rate_steps=[(1, 0.1), (1, 0.2)]), "each epoch one rate"),
        (lambda: student().fit("Taxi-v4", epochs=1), r"kn.Problem\(env, teacher\)"),
        (lambda: student().fit([], epochs=1), "no data"),
        (lambda: student().fit(kn.Problem(gym.make_vec("Taxi-v4"), None), epochs=1), "one env"),
        (
            lambda: shared_student().fit([*corridors(), kn.Problem("Taxi-v4", None)], epochs=1),
            "any size",
        ),
        (lambda: kn.Problem("Taxi-v4", np.zeros((500, 6))), "function of"),
        (lambda: kn.Problem("Taxi-v4", None, name="a\nb"), "one line"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_subclass_saves_the_settings_that_imitation_does_not_take():
    class Unscaled(kn.agents.SupervisedAgent):
        def compute_loss(self, batch):
            raise NotImplementedError

    config = Unscaled(normalize_observations=False).get_config()
    assert Unscaled.from_config(config).normalize_observations is False
    assert "normalize_observations" not in kn.agents.Imitation().get_config()
