"""The three modes, with workers that live in this process. Everything still goes by pickle."""

import contextlib
import pickle
import threading

import cloudpickle
import gymnasium as gym
import keras
import numpy as np
import pytest

import keras_noisy as kn
from examples.ddpg import DDPG
from examples.pqn import PQN
from keras_noisy.distributed._pool import Reply
from keras_noisy.distributed._shipping import pack
from keras_noisy.distributed._worker import Sync

pytest.importorskip("ray")  # For its pickler. Nothing here starts it.


class InProcess(kn.distributed.Ray):
    """Answers calls in the order given. The calls numbered in `lose` kill their worker."""

    def __init__(self, num_workers, lose=()):
        super().__init__(num_workers)
        self.lose, self.workers, self.waiting, self.calls = lose, {}, [], []

    @contextlib.contextmanager
    def _pool(self, make_worker):
        self.recipe = cloudpickle.dumps(make_worker)
        yield self

    @property
    def idle(self):
        return [i for i in range(self.num_workers) if i not in [call[0] for call in self.waiting]]

    def share(self, value):
        return value

    def submit(self, worker, method, *arguments):
        assert worker in self.idle
        self.waiting.append((worker, method, pickle.dumps(arguments)))

    def wait(self):
        worker, method, arguments = self.waiting.pop(0)
        self.calls.append((worker, *pickle.loads(arguments)[1:]))
        if len(self.calls) in self.lose:
            del self.workers[worker]
            return Reply(worker, None, lost=True)
        if worker not in self.workers:
            self.workers[worker] = pickle.loads(self.recipe)(worker)
        return Reply(worker, getattr(self.workers[worker], method)(*pickle.loads(arguments)))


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


def test_actor_critic_learns_from_pushed_gradients():
    agent, workers = kn.agents.ActorCritic(rollout_steps=20, **SMALL), InProcess(3, lose={9})
    agent.compile(keras.optimizers.Adam(0.02), jit_compile=False)
    logs = agent.fit(Match, 1507, workers=workers, steps_per_epoch=500, verbose=0).history
    assert logs["step"] == [500, 1000, 1500, 1507]
    assert agent.updates == len(workers.calls) - 1
    assert logs["episode_return"][2] > 4.5  # So the workers had the weights and the statistics.
    assert agent._networks.normalizer.count.numpy() == 1507
    assert {stream for _, stream, *_ in workers.calls} == {0, 1, 2, 3}


def test_ppo_workers_share_each_rollout():
    agent = kn.agents.PPO(rollout_steps=100, batch_size=50, target_kl=None, noisy=True, **SMALL)
    agent.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    workers = InProcess(3, lose={5})
    logs = agent.fit(Match, 1000, num_envs=2, workers=workers, steps_per_epoch=500, verbose=0)
    assert [steps for _, _, steps, _ in workers.calls[:3]] == [34, 34, 32]
    assert (agent.env_steps, agent.updates) == (1000, 10 * 2 * 10)
    assert logs.history["episode_return"][-1] > 4.5
    [noise] = workers.workers[0]._replica.strategies[1:]
    assert noise.resample == 34  # Its share of a rollout.


def test_a_users_on_policy_algorithm_learns_on_workers():
    explore = kn.exploration.EpsilonGreedy([(0, 1.0), (500, 0.0)])
    agent = PQN(rollout_steps=100, batch_size=25, exploration=explore, **SMALL)
    agent.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    logs = agent.fit(Match, 1000, workers=InProcess(2), steps_per_epoch=500, verbose=0).history
    assert logs["episode_return"][0] < 4.5 < logs["episode_return"][1]


def test_feeding_keeps_the_update_ratio_and_follows_the_strategies():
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
    own = [worker._replica.collector.__self__ for worker in workers.workers.values()]
    assert all(copy.replay is None for copy in own)
    assert all(copy.exploration[0].stddev > 1.2 * noise.initial_stddev for copy in own)
    first, second = (w._collector.actor.context.perturbation for w in workers.workers.values())
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.5


@pytest.mark.parametrize("kind", [kn.agents.ActorCritic, kn.agents.PPO, kn.agents.DQN])
def test_a_reward_that_is_not_finite_stops_the_run(kind):
    agent = kind(**SMALL)
    with pytest.raises(FloatingPointError, match="the reward is nan"):
        agent.fit(lambda: Match(np.nan), 100, workers=InProcess(2), verbose=0)
    assert agent.updates == 0


def test_subclasses_and_lambdas_need_no_config():
    class Network(keras.Model):
        def __init__(self, body, scale):
            super().__init__()
            self.parts = {"body": [body, keras.layers.Lambda(lambda x: x * scale)]}
            self.head = kn.layers.DuelingHead(2, noisy=True)

        def call(self, x):
            for layer in self.parts["body"]:
                x = layer(x)
            return self.head(x)

    class Doubled(kn.agents.DQN):
        def __init__(self, network, factor):
            super().__init__(network, seed=0)
            self.factor = factor

        def to_predictions(self, outputs):
            return self.factor * outputs

    body = keras.Sequential([keras.layers.Dense(4, lambda x: x**3), keras.layers.Dropout(0.5)])
    agent, observations = Doubled(Network(body, 0.5), 2), np.array([[0.5], [-1.0]])
    agent.fit(Match, 10, verbose=0)
    agent.network.predict(observations, verbose=0)
    copy = pickle.loads(pack(agent))
    np.testing.assert_array_equal(copy.predict(observations), agent.predict(observations))

    agent.network.set_weights([weight + 0.5 for weight in agent.network.get_weights()])
    assert not np.allclose(copy.predict(observations), agent.predict(observations))
    Sync(copy.weights, []).write(Sync(agent.weights, []).read(1))
    np.testing.assert_array_equal(copy.predict(observations), agent.predict(observations))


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
    agent = make(hidden_units=8, learning_starts=1000, seed=0)
    agent.fit(gym.make_vec(env, 2, "sync"), 150, workers=InProcess(2), verbose=0)
    assert 150 <= agent.env_steps <= 152
    assert len(agent.replay) == agent.env_steps


def test_workers_send_a_recurrent_policys_states():
    agent = kn.agents.PPO(sequence_length=4, rollout_steps=30, update_epochs=1, **SMALL)
    agent.compile(jit_compile=False)
    with agent.interact(Match.observation_space, Match.action_space) as run:  # It must not travel.
        pass
    logs = agent.fit(Match, 60, workers=InProcess(2), verbose=0).history
    assert run.closed and agent.updates == 2 and logs["kl"] == pytest.approx([0], abs=1e-6)


def test_the_deviation_reaches_the_workers():
    agent, workers = kn.agents.ActorCritic(rollout_steps=20, hidden_units=4, seed=0), InProcess(1)
    agent.compile(jit_compile=False)
    seen = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: seen.append(agent.log_stddev.numpy().item())
    )
    agent.fit("Pendulum-v1", 60, workers=workers, callbacks=note, verbose=0)
    assert len(set(seen)) == 3
    assert workers.workers[0]._replica.collector.__self__.log_stddev.numpy().item() == seen[1]


def test_what_cannot_be_pickled_is_named():
    agent = kn.agents.PPO(hidden_units=4)
    agent.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
        agent.fit(Match, 10, workers=InProcess(1), verbose=0)


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (2, 6379), (2, "local")])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"num_workers|address"):
        kn.distributed.Ray(*arguments)
