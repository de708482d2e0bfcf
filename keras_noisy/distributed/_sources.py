"""Three ways for a pool of workers to be an agent's source of experience."""

import contextlib
import functools
import itertools
import pickle
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from keras_noisy.agents import ActorCritic, Agent
from keras_noisy.agents._collector import Experience
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.distributed._shipping import Sync, pack
from keras_noisy.distributed._worker import Worker

if TYPE_CHECKING:
    from keras_noisy.distributed._ray import Ray

# The steps of one message to a replay: enough to repay it, and few enough for fresh weights.
_FEWEST_STEPS, _MOST_STEPS = 64, 256


def open_source(workers: "Ray", agent: Agent, env: Any, num_envs: int | None) -> "PoolSource":
    """Starts the workers, in the way that suits `agent`."""
    kinds = ((OffPolicyAgent, Feeding), (ActorCritic, Pushing), (Agent, Together))
    kind = next(kind for base, kind in kinds if isinstance(agent, base))
    return kind(workers, agent, env, num_envs)


class PoolSource:
    """Asks workers for steps. Each has one request at most, so nothing queues up.

    A worker's steps are one stream. Its replacement begins another, with other seeds.
    """

    _method = "collect"

    def __init__(self, workers: "Ray", agent: Any, env: Any, num_envs: int | None) -> None:
        self._agent, self._sync = agent, Sync(agent)
        self._width = env.num_envs if isinstance(env, gym.vector.VectorEnv) else num_envs or 1
        self._sharing = workers.num_workers if self._method == "collect" else 1
        self._stream_numbers = itertools.count()
        self._streams = [next(self._stream_numbers) for _ in range(workers.num_workers)]
        self._asked: dict[int, int] = {}
        self._received: list[Experience] = []
        if isinstance(env, str) and env in gym.registry:  # A worker's registry may not have it.
            env = functools.partial(gym.make, gym.spec(env))
        seed = agent._streams.seed_for("envs", agent.env_steps)
        make_worker = functools.partial(Worker, pack(agent), env, num_envs, seed)
        self._opened = contextlib.ExitStack()
        self._pool = self._opened.enter_context(workers._pool(make_worker))

    def collect(self, steps: int, first_step: int) -> None:
        raise NotImplementedError

    def take(self) -> list[Experience]:
        received, self._received = self._received, []
        return received

    def close(self) -> None:
        self._opened.close()

    def _ask(self, steps: int, most: int, first_step: int) -> None:
        """Splits up to `steps` among the idle workers, in whole steps of their environments."""
        idle, news = self._pool.idle, None
        for place, worker in enumerate(idle):
            even = min(most, -(-steps // (len(idle) - place)))
            share = min(steps, -(-even // self._width) * self._width)
            if share <= 0:
                return
            if news is None:
                news = self._sync.read(self._sharing)
                news = self._pool.share(news) if len(idle) > 1 else news
            self._pool.submit(worker, self._method, news, self._streams[worker], share, first_step)
            self._asked[worker] = share
            steps -= share

    def _receive(self) -> None:
        """Waits for one worker. What a dead one owed is asked for again, as it is still missing."""
        reply = self._pool.wait()
        del self._asked[reply.worker]
        if reply.lost:
            self._streams[reply.worker] = next(self._stream_numbers)
        else:
            self._received += pickle.loads(reply.value)

    def _ask_ahead(self, most: int, first_step: int) -> None:
        """Keeps every worker busy, short of the end of `fit`."""
        first_step += sum(experience.steps for experience in self._received)
        left = self._agent._progress.fit_end - first_step - sum(self._asked.values())
        self._ask(left, most, first_step)


class Together(PoolSource):
    """All workers collect a share of each rollout, with the same weights."""

    def collect(self, steps: int, first_step: int) -> None:
        self._ask(steps, steps, first_step)
        while self._asked:
            self._receive()
        self._received.sort(key=lambda experience: experience.stream)


class Feeding(PoolSource):
    """Workers go on exploring while the caller learns, and wait if it falls behind."""

    _largest_request = 0

    def collect(self, steps: int, first_step: int) -> None:
        agent = self._agent
        burst = int(agent._burst_length() / agent.updates_per_step)
        # The agent never asks for more than an epoch, so no message skips one.
        self._largest_request = max(self._largest_request, steps)
        most = min(max(burst, _FEWEST_STEPS), _MOST_STEPS, self._largest_request)
        self._ask_ahead(most, first_step)
        self._receive()
        self._ask_ahead(most, first_step)


class Pushing(PoolSource):
    """Each worker takes the weights, rolls out, and returns gradients, waiting for no other."""

    _method = "push"

    def collect(self, steps: int, first_step: int) -> None:
        # A worker is asked again only here, once its last gradients have been applied.
        self._ask_ahead(self._agent.rollout_steps, first_step)
        self._receive()
