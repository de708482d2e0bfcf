"""A loop that the user owns."""

import functools

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from examples.pqn import PQN
from keras_noisy.agents import DQN, PPO, SAC
from tests.helpers import Counter, assert_same, linear, quick, stored

SMALL = {"hidden_units": 4, "burst": 8}


@functools.cache
def _built(masked, **settings):
    agent = quick(DQN, linear([0, 0]), burst=8, **settings)
    agent.build_for(Counter(masked=masked))
    return agent, agent.get_state()


def untrained(masked=False, **settings):
    """Returns an agent for `Counter` in its first state. Tests share it, and so its traces."""
    agent, state = _built(masked, **settings)
    agent.set_state(state)
    return agent


def storing(n_step, masked=False):
    """Returns an agent that only stores its steps, with undiscounted sums."""
    return untrained(masked, n_step=n_step, gamma=1.0, learning_starts=99)


def on_policy(**settings):
    agent = PPO(rollout_steps=24, update_epochs=1, hidden_units=4, seed=0, **settings)
    agent.compile(jit_compile=False)
    return agent


def drive(agent, env, steps, **options):
    """Returns the interaction, after `steps` steps from the reset that `fit` would make."""
    is_vector = isinstance(env, gym.vector.VectorEnv)
    taken = 0
    names = [f"{'single_' * is_vector}{name}_space" for name in ("observation", "action")]
    observation, info = env.reset(seed=agent._streams.seed_for("envs", agent.env_steps))
    resetting = False
    if is_vector:
        options |= {"num_envs": env.num_envs, "autoreset_mode": env.metadata["autoreset_mode"]}
    with agent.interact(*(getattr(env, name) for name in names), verbose=0, **options) as run:
        while taken < steps and not run.stopped:
            action = run.act(observation, info.get("action_mask"))
            observation, reward, terminated, truncated, info = env.step(action)
            run.observe(reward, observation, terminated, truncated, info.get("action_mask"))
            taken += np.size(reward) - np.sum(resetting)
            resetting = (terminated | truncated) if is_vector else False
            if not is_vector and (terminated or truncated):
                observation, info = env.reset()
    return run


CASES = {
    "masked": (lambda: quick(kn.agents.Rainbow, **SMALL), lambda: gym.make("Taxi-v4"), 90),
    "vector": (
        lambda: quick(DQN, sequence_length=2, **SMALL),
        lambda: gym.make_vec("CartPole-v1", 3, "sync"),
        130,
    ),
    "sac": (lambda: quick(SAC, **SMALL), lambda: gym.make("Pendulum-v1", max_episode_steps=9), 80),
    "ppo": (lambda: on_policy(sequence_length=3, noisy=True), lambda: gym.make("CartPole-v1"), 80),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_bits_of_fit(name):
    make_agent, make_env, steps = CASES[name]
    agent = make_agent()
    history = drive(agent, make_env(), steps, steps_per_epoch=40).history.history
    driven = agent.get_state()
    assert agent.updates > 0
    # The same agent starts again from the state that `fit` would build, and so keeps its traces.
    new = make_agent()
    new.build_for(make_env())
    agent.set_state(new.get_state())
    expected = agent.fit(make_env(), steps, steps_per_epoch=40, verbose=0).history
    assert_same(driven, agent.get_state())
    assert history.keys() == expected.keys() and history["step"] == expected["step"]


def test_a_refused_call_loses_nothing():
    agent = storing(n_step=1)
    env = Counter()
    run = agent.interact(env.observation_space, env.action_space, verbose=0)
    with pytest.raises(ValueError, match="Call `act` first"):
        run.observe(1, [1], False, False)
    chosen = run.act([0])
    refusals = [
        (lambda: run.act([0]), "`act` was called twice"),
        (lambda: run.observe(np.nan, [1], False, False), "the reward is nan"),
        (lambda: run.observe(1, [1, 2], False, False), r"of shape \(1,\)"),
        (lambda: run.observe(1, [1], False, False, action=2), r"lie in Discrete\(2\)"),
        (lambda: run.observe(1, [1], False, False, [1, 1]), "learns without masks"),
        (lambda: run.observe(1, [1], 0.3, False), "`terminated` must be true or false"),
        (lambda: agent.fit(env, 5), r"Call `close\(\)`"),
    ]
    for call, message in refusals:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            call()
    run.observe(5, [1], False, False, action=1 - chosen)
    run.close()
    with pytest.raises(ValueError, match="is closed"):
        run.act([0])
    assert (stored(agent)["action"].tolist(), stored(agent)["reward"].tolist()) == (
        [1 - chosen],
        [5],
    )


def test_an_on_policy_agent_takes_no_other_action():
    env = Counter()
    with on_policy().interact(env.observation_space, env.action_space, verbose=0) as run:
        action = run.act([0])
        with pytest.raises(ValueError, match="only from its own actions"):
            run.observe(1, [1], False, False, action=action)


def test_a_run_takes_each_form_of_observation_that_act_takes():
    agent = storing(n_step=1)
    with agent.interact(Counter.observation_space, Counter.action_space, verbose=0) as run:
        run.act(3)
        run.observe(1, 4, False, False)
    assert stored(agent)["next_observation_0"].tolist() == [[4]]


def test_an_executed_action_must_be_legal():
    env = Counter()
    agent = storing(n_step=1, masked=True)
    with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
        assert run.act([0], action_mask=[1, 0]) == 0
        with pytest.raises(ValueError, match="legal by the mask"):
            run.observe(1, [1], False, False, [1, 1], action=1)


def test_a_callback_asks_to_stop_and_an_error_keeps_the_steps(tmp_path):
    agent = untrained()
    stop = kn.callbacks.StopOnReturn(3, monitor="episode_return")
    run = drive(agent, Counter(), 100, steps_per_epoch=10, callbacks=[stop])
    assert run.stopped and agent.env_steps == 10

    env = Counter(reward=lambda step: 1 / (30 - step))
    backup = keras.callbacks.BackupAndRestore(str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        drive(agent, env, 100, steps_per_epoch=20, callbacks=[backup])
    assert agent.env_steps == len(agent.replay) == 39
    resumed = untrained()
    drive(resumed, Counter(), 5, callbacks=[backup])
    assert resumed.env_steps == 35


def test_saving_and_acting_beside_a_running_burst_change_nothing(tmp_path):
    class Nosy(Counter):
        def step(self, action):
            if self.total % 5 == 0:
                agent.act([1])
                agent.save_weights(tmp_path / "a.weights.h5")
            return super().step(action)

    quiet = untrained()
    drive(quiet, Counter(), 50)
    expected = quiet.get_state()
    agent = untrained()
    drive(agent, Nosy(), 50)
    assert_same(agent.get_state(), expected)


def test_rows_that_restart_at_once_lose_no_step():
    agent = storing(n_step=1)
    given = Counter.observation_space, Counter.action_space
    with pytest.raises(ValueError, match="pass `autoreset_mode`"):
        agent.interact(*given, num_envs=2)
    with agent.interact(*given, num_envs=2, verbose=0, autoreset_mode="SameStep") as run:
        for _ in range(3):
            run.act([[0], [0]])
            run.observe([0, 0], [[0], [0]], [True, True], [False, False])
    assert len(agent.replay) == 6


@pytest.mark.parametrize("steps_per_epoch", [100, 4, 2])
def test_an_unreported_reset_is_a_truncation(steps_per_epoch):
    """With short epochs, the loop has already taken the step before a reset."""
    agent = storing(n_step=3)
    seen = []
    listener = keras.callbacks.LambdaCallback(on_episode_end=lambda _, logs: seen.append(logs))
    given = Counter.observation_space, Counter.action_space, None, steps_per_epoch, [listener]
    with agent.interact(*given, verbose=0) as run:
        for reward in (1, 10, 100):
            for count in range(4):
                run.act([count])
                run.observe(reward, [count + 1], False, False)
    sums = [reward * steps for reward in (1, 10, 100) for steps in (3, 3, 2, 1)]
    assert stored(agent)["reward"].tolist() == sums
    assert [(x["episode_return"], x["episode_length"]) for x in seen] == [(4, 4), (40, 4)]


def test_steps_that_contradict_the_loops_form_are_refused():
    agent = storing(n_step=3)
    given = Counter.observation_space, Counter.action_space
    with agent.interact(*given, verbose=0) as run:
        for reading in range(3):
            run.act([reading + 0.01])
            run.observe(1, [reading + 1], False, False)
        with pytest.raises(ValueError, match="the same reading"):
            run.act([3.01])
        run.act([3])
    with agent.interact(*given, num_envs=1, verbose=0, autoreset_mode="NextStep") as run:
        run.act([[0]])
        run.observe([1], [[0]], [True], [False])
        run.act([[0]])
        with pytest.raises(ValueError, match="pass 'SameStep'"):
            run.observe([1], [[0]], [False], [False])


def test_an_unreported_reset_cuts_its_own_row_alone():
    agent = storing(n_step=3)
    given = Counter.observation_space, Counter.action_space
    with agent.interact(*given, num_envs=2, verbose=0, autoreset_mode="NextStep") as run:
        run.act([[0], [0]])
        run.observe([1, 10], [[1], [1]], [False, False], [False, False])
        run.act([[0], [1]])
        run.observe([2, 20], [[1], [2]], [False, False], [False, False])
    assert stored(agent)["reward"].tolist() == [1, 30, 2, 20]


def test_a_loop_of_single_updates_normalizes_and_must_count_its_steps():
    agent = quick(DQN, linear([0, 0]), normalize_observations=True)
    agent.build_for(Counter())
    agent.replay.add(kn.Transition([[5]] * 8, [0] * 8, [1] * 8, [agent.gamma] * 8, [[1]] * 8))
    assert agent._parts.networks.standardizers[0].read().centre == 5
    agent.act([0], explore=True)
    with pytest.raises(ValueError, match="`agent.env_steps` is still 0.*EpsilonZGreedy"):
        agent.train_on_batch(agent.replay.sample(8))
    assert agent.updates == 0
    agent.env_steps += 1
    agent.train_on_batch(agent.replay.sample(8))
    assert agent.updates == 1


def test_a_strategy_that_adapts_needs_states_in_the_replay():
    strategies = [kn.exploration.ParameterNoise()]
    kn.exploration.require_moving(strategies, env_steps=1, has_states=True)
    with pytest.raises(ValueError, match="`ParameterNoise` adapts .*`agent.replay.add_step`"):
        kn.exploration.require_moving(strategies, env_steps=1, has_states=False)


def test_weights_that_were_set_outlast_the_first_mask():
    env = Counter(masked=True)
    agent = quick(hidden_units=4, normalize_observations=True)
    agent.build_for(observation_space=env.observation_space, action_space=env.action_space)
    weights = [weight + 1 for weight in agent.get_weights()]
    agent.set_weights(weights)
    with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
        assert run.act([0], action_mask=[1, 0]) == 0
        assert_same(agent.get_weights(), weights)


def test_a_truncation_needs_its_mask_and_a_termination_does_not():
    env = Counter()
    agent = storing(n_step=1, masked=True)
    with agent.interact(env.observation_space, env.action_space, verbose=0) as run:
        run.act([0], action_mask=[1, 0])
        run.observe(1, [1], True, False)
        run.act([0], action_mask=[1, 0])
        for mask in (None, [0, 0]):
            with pytest.raises(ValueError, match="truncated"):
                run.observe(1, [1], False, True, mask)
        run.observe(1, [1], False, True, [0, 1])
    assert stored(agent)["next_action_mask"][1].tolist() == [False, True]


def test_a_compiled_agent_that_makes_its_network_anew_takes_a_first_mask():
    agent = PQN(rollout_steps=8, batch_size=8, hidden_units=4, seed=0)
    agent.compile(keras.optimizers.SGD(0.25), jit_compile=False)
    drive(agent, Counter(masked=True), 8)
    assert agent.updates > 0 and agent.optimizer.learning_rate == 0.25


def test_evaluating_beside_a_running_burst_keeps_the_fast_policy():
    class Nosy(Counter):
        def step(self, action):
            if self.total == 45:
                assert agent._parts.policy.snapshot.is_held
                agent.evaluate(Counter(), 1, verbose=0)
            return super().step(action)

    agent = quick(optimizer=keras.optimizers.Adam(0.1), **SMALL)
    agent.build_for(Counter())
    start = agent.get_state()
    drive(agent, Counter(), 50)
    expected = agent.get_state()
    functions_before = len(agent._parts.policy._functions)
    agent.set_state(start)
    drive(agent, Nosy(), 50)
    assert_same(agent.get_state(), expected)
    functions = agent._parts.policy._functions.values()
    assert len(functions) > functions_before
    assert {function.description for function in functions} == {"NumPy"}
