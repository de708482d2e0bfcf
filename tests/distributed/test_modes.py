"""The three modes, with workers that live in this process. Everything still goes by pickle."""

import threading

import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from examples.ddpg import DDPG
from examples.pqn import PQN
from tests.agents.corridor import Corridor, data_of, student, to_goal
from tests.distributed.in_process import InProcess
from tests.helpers import assert_same, linear


class Match(gym.Env):
    """Pays 1 for naming the bit that it shows, offset by 100. An episode has five steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.bit = self.np_random.integers(2)
        return np.array([100 + self.bit], np.float32)

    def step(self, action):
        reward, self.time = self.reward * (action == self.bit), self.time + 1
        return self.show(), reward, self.time == 5, False, {}


SMALL = {"hidden_units": 16, "gamma": 0.1, "normalize_observations": True, "seed": 0}


@pytest.mark.slow
def test_actor_critic_learns_from_pushed_gradients():
    agent, workers = kn.agents.ActorCritic(rollout_steps=20, **SMALL), InProcess(3, lose={9})
    agent.compile(keras.optimizers.Adam(0.02), jit_compile=False)
    logs = agent.fit(Match, 1507, workers=workers, steps_per_epoch=500, verbose=0).history
    assert logs["step"] == [500, 1000, 1500, 1507]
    assert agent.updates == len(workers.requests) - 1
    assert logs["episode_return"][2] > 4.5  # So the workers had the weights and the statistics.
    history = agent._parts.scaling.history
    history.flush()
    assert history.seen == 1507
    assert {request.stream for request in workers.requests} == {0, 1, 2, 3}


@pytest.mark.slow
def test_ppo_workers_share_each_rollout():
    agent = kn.agents.PPO(rollout_steps=100, batch_size=50, target_kl=None, noisy=True, **SMALL)
    agent.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    workers = InProcess(3, lose={5})
    logs = agent.fit(Match, 1000, num_envs=2, workers=workers, steps_per_epoch=500, verbose=0)
    assert [request.steps for request in workers.requests[:3]] == [34, 34, 32]
    assert (agent.env_steps, agent.updates) == (1000, 10 * 2 * 10)
    assert logs.history["episode_return"][-1] > 4.5
    [noise] = workers.workers[0].replica.strategies[1:]
    assert noise.resample == 34  # Its share of a rollout.


def test_a_users_on_policy_algorithm_learns_on_workers():
    explore = kn.exploration.EpsilonGreedy([(0, 1.0), (500, 0.0)])
    agent = PQN(rollout_steps=100, batch_size=25, exploration=explore, **SMALL)
    agent.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    logs = agent.fit(Match, 1000, workers=InProcess(2), steps_per_epoch=500, verbose=0).history
    assert logs["episode_return"][0] < 4.5 < logs["episode_return"][1]


def test_replay_workers_keep_the_update_ratio_and_follow_the_strategies():
    epsilon, noise = (
        kn.exploration.EpsilonGreedy(1.0),
        kn.exploration.ParameterNoise(random_steps=0),
    )
    agent = kn.agents.DQN(
        exploration=[noise, epsilon], learning_starts=100, updates_per_step=0.25, n_step=2, **SMALL
    )
    agent.compile(jit_compile=False)
    calm = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(epsilon, "epsilon", 0.0))
    workers = InProcess(2, lose={4})
    logs = agent.fit(Match, 2401, workers=workers, steps_per_epoch=800, callbacks=calm, verbose=0)
    assert (agent.env_steps, agent.updates, len(agent.replay)) == (2401, 575, 2401)
    assert logs.history["episode_return"][0] < 3 < 4 < logs.history["episode_return"][2]
    for worker in workers.workers.values():
        assert worker.replica.strategies[0].stddev > 1.2 * noise.initial_stddev
    first, second = (w.task.collector.actor.context.perturbation for w in workers.workers.values())
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.5


@pytest.mark.parametrize("kind", [kn.agents.ActorCritic, kn.agents.PPO, kn.agents.DQN])
def test_a_reward_that_is_not_finite_stops_the_run(kind):
    agent = kind(hidden_units=2)
    with pytest.raises(FloatingPointError, match="the reward is nan"):
        agent.fit(lambda: Match(np.nan), 100, workers=InProcess(1), verbose=0)
    assert agent.updates == 0


def test_subclasses_and_lambdas_need_no_config():
    def cube(x):
        return x**3

    class Network(keras.Model):
        def __init__(self, body, scale):
            super().__init__()
            self.parts = {"body": [body, keras.layers.Lambda(lambda x: x * scale)]}
            self.head = kn.layers.DuelingHead(2, noisy=True)

        def call(self, x):
            for layer in self.parts["body"]:
                x = layer(x)
            return self.head(x)

    class Contrary(kn.agents.DQN):
        """Its `decide` reads a setting, an attribute and a network."""

        def __init__(self, network, sign, **kwargs):
            super().__init__(network, exploration=kn.exploration.EpsilonGreedy(0.0), **kwargs)
            self.add_settings(sign=sign)
            self.factors = {"outputs": 2.0}

        def decide(self, outputs, mask):
            assert self.get_network("network") is self.network
            return super().decide(self.sign * self.factors["outputs"] * outputs, mask)

    def prefer(action):
        for layer in agent.network.head.weights:
            is_bias = layer.name == "bias" and layer.shape == (2,)
            layer.assign(np.eye(2)[action] if is_bias else np.zeros(layer.shape))

    body = keras.Sequential([keras.layers.Dense(4, cube), keras.layers.Dropout(0.5)])
    agent = Contrary(Network(body, 0.01), sign=-1.0, normalize_observations=False)
    agent.compile(jit_compile=False)
    agent.build_for(Match)
    agent.network.predict(np.ones((1, 1)), verbose=0)  # Its trace must not travel.
    prefer(0)
    switch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: prefer(1))
    agent.fit(Match, 40, steps_per_epoch=10, workers=InProcess(1), callbacks=switch, verbose=0)
    actions = agent.replay.get_state()["columns"]["action"]
    assert actions[:10].tolist() == [1] * 10 and actions[-10:].tolist() == [0] * 10


def test_a_worker_gets_nothing_to_train_with():
    replay = kn.replay.Uniform(100)
    explore = kn.exploration.EpsilonGreedy(1.0)
    agent = kn.agents.DQN(
        linear([0, 0]), exploration=explore, replay=replay, normalize_observations=False
    )
    agent.compile(jit_compile=False)
    workers = InProcess(1)
    agent.fit(Match, 10, workers=workers, verbose=0)
    for name in (b"keras_noisy.replay", b"Learner", b"ReplayFeed", b"Adam"):
        assert name not in workers.recipe
    assert agent.replay is replay and agent.compiled


def test_imitation_gives_the_same_data_on_workers(monkeypatch):
    """Only the caller has registered one problem, and the teachers hold an agent and a model."""
    trained = kn.agents.DQN(linear([0, 1, 0], inputs=2))
    trained.build_for(Corridor())
    model = linear([1, 0, 2], inputs=2)
    spec = gym.envs.registration.EnvSpec("Mine-v0", Corridor, disable_env_checker=True)
    problems = [
        kn.Problem("Mine-v0", to_goal),
        kn.Problem(Corridor(3), trained, name="agent"),
        kn.Problem(Corridor(2), lambda x, _: model(x[None]).numpy()[0], name="model"),
    ]

    class Unaware(InProcess):
        def submit(self, *arguments):
            gym.registry.pop("Mine-v0", None)
            super().submit(*arguments)

    monkeypatch.setattr(gym.envs.registration, "registry", gym.registry | {"Mine-v0": spec})
    monkeypatch.setattr(gym, "registry", gym.envs.registration.registry)
    here, there = student(), student()
    here.fit(problems, epochs=2, verbose=0)
    there.fit(problems, epochs=2, workers=Unaware(2), verbose=0)
    assert_same(data_of(there), data_of(here))
    assert_same(there.get_weights(), here.get_weights())


@pytest.mark.parametrize(
    ("make", "env"),
    [
        (lambda **k: kn.agents.DQN(sequence_length=4, **k), "CartPole-v1"),
        (kn.agents.Rainbow, "CartPole-v1"),
        (kn.agents.PosteriorDQN, "CartPole-v1"),
        (kn.agents.NAF, "Pendulum-v1"),
        (kn.agents.SAC, "Pendulum-v1"),
        (kn.agents.TD3, "Pendulum-v1"),
        (DDPG, "Pendulum-v1"),
    ],
)
def test_every_replay_agent_is_fed(make, env):
    agent = make(hidden_units=2, learning_starts=1000, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(gym.make_vec(env, 2, "sync"), 70, workers=InProcess(1), verbose=0)
    assert 70 <= agent.env_steps <= 71
    assert len(agent.replay) == agent.env_steps


def test_workers_send_a_recurrent_policys_states():
    agent = kn.agents.PPO(sequence_length=4, rollout_steps=8, update_epochs=1, **SMALL)
    agent.compile(run_eagerly=True)
    with agent.interact(Match.observation_space, Match.action_space) as run:  # It must not travel.
        pass
    logs = agent.fit(Match, 16, workers=InProcess(1), verbose=0).history
    assert run.closed and agent.updates == 2 and logs["kl"] == pytest.approx([0], abs=1e-6)


def test_a_worker_that_computes_gradients_gets_every_weight():
    class WithTarget(kn.agents.ActorCritic):
        def add_network(self, name, model, **options):
            return super().add_network(name, model, **options | {"target": kn.agents.Target(0.5)})

    agent = WithTarget(rollout_steps=5, hidden_units=2, seed=0)
    agent.compile(run_eagerly=True)
    workers = InProcess(1)
    seen = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: seen.append(agent.get_weights())
    )
    agent.fit("Pendulum-v1", 15, workers=workers, callbacks=note, verbose=0)
    copy = workers.workers[0].replica.policy.decide.__self__
    assert agent.updates == 3 and 0 != copy.log_stddev.numpy() != agent.log_stddev.numpy()
    assert_same(copy.get_weights(), seen[1])


def test_what_cannot_be_pickled_is_named():
    agent = kn.agents.PPO(hidden_units=4)
    agent.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
        agent.fit(Match, 10, workers=InProcess(1), verbose=0)


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (2, 6379), (2, "local")])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"num_workers|address"):
        kn.distributed.Ray(*arguments)
