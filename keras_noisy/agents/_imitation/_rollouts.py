"""The student's rollouts on one problem, labelled by its teacher."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from keras_noisy.agents._imitation._dataset import Examples
from keras_noisy.agents._imitation._labels import Labeller
from keras_noisy.agents._imitation._problem import Problem, noting
from keras_noisy.agents._imitation._watched import Watched, watching
from keras_noisy.envs._stepper import Stepper

if TYPE_CHECKING:
    from keras_noisy.agents._imitation._agent import Imitation

# An untrained student may never end an episode.
_DEFAULT_LIMIT = 1000


class Report(NamedTuple):
    """One problem's rollouts of one epoch.

    Attributes:
        episodes: The return and the length of each.
        disagreements: In how many steps the sampled action was not the likeliest.
        rows: The distinct examples.
    """

    name: str
    episodes: list[tuple[float, int]]
    successes: int
    disagreements: int
    rows: list[bytes]


class Reports(Protocol):
    """Takes a seed for each problem's name, and yields what has been collected."""

    def __call__(self, seeds: dict[str, int]) -> Iterator[Report]: ...


class Player:
    """Holds a problem's open environment, and the student's policy for its sizes.

    Attributes:
        blank: An empty data set of the problem's spaces.
    """

    def __init__(
        self, agent: "Imitation", name: str, problem: Problem, stepper: Stepper, env: Watched
    ) -> None:
        self._agent, self._name, self._problem = agent, name, problem
        self._stepper, self._env = stepper, env
        registered = getattr(env.env.spec, "max_episode_steps", None)
        env.limit = problem.max_episode_steps or registered or _DEFAULT_LIMIT
        stepper.reset(agent._streams.seed_for("envs"))
        self.blank = Examples(stepper.detect_spaces(agent.mask_key))
        self._policy = agent._policy_of(self.blank.spaces)
        self.reward_threshold = stepper.reward_threshold

    def play(self, seed: int, label: bool) -> Report:
        """Given the weights and the teacher, the result depends on `seed` alone."""
        agent, stepper, env = self._agent, self._stepper, self._env
        rng, spaces = np.random.default_rng([seed, 1]), self.blank.spaces
        actor = agent._actor(1, agent._strategies, rng, self._policy)
        labeller = Labeller(self._name, self._problem, self.blank, rng)
        label = label and self._problem.teacher is not None
        episodes: list[tuple[float, int]] = []
        env.successes, disagreements, is_fresh = 0, 0, False
        with noting(self._name):
            while len(episodes) < agent.rollouts_per_epoch:
                if not is_fresh:  # Otherwise the stepper has started the next episode.
                    stepper.reset(seed + len(episodes))
                    stepper.use(spaces)
                if label:
                    labeller.begin_episode()
                total, length, is_fresh = 0.0, 0, False
                # Where nothing is legal, the episode has failed, whatever the environment says.
                while not is_fresh and (not length or self._can_act()):
                    if label and self._can_act():
                        labeller.visit(stepper.view, *env.latest)
                    action = actor.act(stepper.view, stepper.started, agent.env_steps)
                    disagreements += int(action[0] != actor.context.outputs["action"][0])
                    total += np.asarray(stepper.step(action)[1][0]).item()
                    length, is_fresh = length + 1, bool(stepper.ended)
                if not math.isfinite(total):
                    raise FloatingPointError(
                        f"A return of the problem {self._name!r} is {total}. Nothing of these "
                        "rollouts was stored. Check the environment."
                    )
                episodes.append((total, length))
        return Report(self._name, episodes, env.successes, disagreements, labeller.rows)

    def _can_act(self) -> bool:
        return self.blank.spaces.mask_key is None or bool(self._stepper.view[-1].any())


@contextlib.contextmanager
def open_player(agent: "Imitation", name: str, problem: Problem) -> Iterator[Player]:
    with contextlib.ExitStack() as opened:
        with noting(name):
            player = Player(agent, name, problem, *opened.enter_context(watching(problem.env)))
        yield player
