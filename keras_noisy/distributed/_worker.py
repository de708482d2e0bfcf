"""What runs in an agent's worker."""

import pickle
from typing import Any

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.agents._collector import Collector, Experience
from keras_noisy.distributed._shipping import News, Sync
from keras_noisy.envs._opening import open_stepper


class Worker:
    """Steps its own environments with its own copy of the agent.

    Args:
        agent: What `pack` returned.
        env: As in `fit`.
        num_envs: As in `fit`.
        seed: Each stream of steps derives its own from this.
        index: Its place in the pool.
    """

    def __init__(self, agent: bytes, env: Any, num_envs: int | None, seed: int, index: int) -> None:
        self._agent, self._seed = pickle.loads(agent), seed
        self._sync = Sync(self._agent)
        self._stepper = open_stepper(env, num_envs)
        self._collector: Collector | None = None

    def collect(self, news: News, stream: int, steps: int, first_step: int) -> bytes:
        """Returns a pickled list of experiences. Ray's own format would make them read-only."""
        return pickle.dumps(self._collect(news, stream, steps, first_step))

    def push(self, news: News, stream: int, steps: int, first_step: int) -> bytes:
        """As `collect`, but the rollout's gradients take the place of its steps."""
        experiences = self._collect(news, stream, steps, first_step)
        results = [experience._replace(columns={}) for experience in experiences]
        if not results[-1].fault:
            for experience in experiences:
                self._agent._observe(experience)
            results[-1] = results[-1]._replace(columns=self._agent._push())
        return pickle.dumps(results)

    def close(self) -> None:
        self._stepper.close()

    def _collect(self, news: News, stream: int, steps: int, first_step: int) -> list[Experience]:
        self._sync.write(news)
        collector = self._collector = self._collector or self._begin(stream)
        experiences, done = [], 0
        while done < steps:
            collector.collect(steps - done, first_step + done)
            [experience] = collector.take()
            experiences.append(experience._replace(stream=stream))
            done += experience.steps
            if experience.fault:
                break
        return experiences

    def _begin(self, stream: int) -> Collector:
        agent, stepper = self._agent, self._stepper
        stepper.reset(derive_seed(self._seed, stream, 0))
        stepper.use(agent._spaces)
        return agent._collector(stepper, np.random.default_rng(derive_seed(self._seed, stream, 1)))
