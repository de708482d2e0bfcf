"""Plays problems, and has their teachers label the states."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_noisy.acting import Actor, Episode, Experience, Source
from keras_noisy.envs import Fault, Spaces
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._labels import Labeller
from keras_noisy.imitation._monitor import monitored
from keras_noisy.imitation._problem import Problem, noting, owner_of

# An untrained policy may never end an episode of an environment that shows no limit. A rollout is
# then abandoned after this many steps, and the later ones of that epoch sooner.
_LONGEST_ROLLOUT = 10_000
_LONGEST_LATER_ROLLOUT = 1_000


class Lesson(NamedTuple):
    """What a problem's teacher gave in one epoch. `was_asked` is whether any state had a choice."""

    name: str
    rows: list[bytes]
    was_asked: bool


@dataclasses.dataclass
class Player:
    """Holds a problem's open environment, until `close`.

    Attributes:
        make_actor: Returns an exploring actor, given the spaces and a random generator.
        seed: The seed of the first reset, which is used to detect the spaces.
        episodes: How many to play at a time.
        blank: An empty data set of the problem's spaces.
    """

    name: str
    problem: Problem
    make_actor: Callable[[Spaces, np.random.Generator], Actor]
    mask_key: str | None
    seed: int
    episodes: int

    def __post_init__(self) -> None:
        with noting(self.name), contextlib.ExitStack() as on_error:
            opening = monitored(self.problem.env, self.problem.max_episode_steps)
            self._stepper, self._env = on_error.enter_context(opening)
            self._stepper.reset(self.seed)
            spaces = self._stepper.detect_spaces(self.mask_key)
            self.blank = Examples(spaces, owner_of(self.name, self.problem))
            self.reward_threshold = self._stepper.reward_threshold
            self.close = on_error.pop_all().close

    def describe(self) -> dict[str, object]:
        """Returns what a rerun of the program would repeat, even after a fix to its code."""
        teacher = self.problem.teacher
        teacher_name = getattr(teacher, "__name__", type(teacher).__name__)
        return {"name": self.name, "env": self._stepper.describe(), "teacher": teacher_name}

    def play(self, seed: int, label: bool) -> Experience:
        """Plays the episodes. For fixed weights and teacher, the result depends only on `seed`."""
        stepper, env = self._stepper, self._env
        rng, spaces = np.random.default_rng([seed, 1]), self.blank.spaces
        actor = self.make_actor(spaces, rng)
        labeller = Labeller(self.name, self.problem, self.blank, rng)
        label = label and self.problem.teacher is not None
        episodes: list[Episode] = []
        env.forget_episodes()
        longest = math.inf if env.has_limit else _LONGEST_ROLLOUT
        has_abandoned = False
        has_ended = False
        disagreements = 0
        length = 0
        with noting(self.name):
            try:
                while len(episodes) < self.episodes:
                    total, length = 0.0, 0
                    if has_ended:
                        stepper.restart()
                    else:
                        stepper.reset(seed + len(episodes))
                        stepper.use(spaces)
                    if label:
                        labeller.begin_episode()
                    has_ended = False
                    # With no legal action, the episode fails even if the environment continues.
                    while not has_ended and length < longest and (not length or self._can_act()):
                        if label and self._can_act():
                            labeller.visit(stepper.view, *env.latest)
                        action = actor.act(stepper.view, stepper.started, 0)
                        disagreements += int(
                            np.any(action != actor.context.outputs.get("action", action))
                        )
                        length += 1
                        total += float(stepper.step(action)[1][0])
                        has_ended = bool(stepper.ended)
                    score = stepper.score(0)
                    if not has_ended and self._can_act():
                        # Its labels hold, but its return and its success are unknown.
                        has_abandoned = True
                        longest = _LONGEST_LATER_ROLLOUT
                        score = math.nan
                    episodes.append(Episode(total if score is None else score, length, 0))
            except Fault as fault:
                raise fault.within(
                    f"A reward, mask or observation of the problem {self.name!r} is bad, at step "
                    f"{length} of episode {len(episodes) + 1}",
                    "Nothing of these rollouts was stored.",
                ) from None
        steps = sum(episode.length for episode in episodes)
        lesson = Lesson(self.name, labeller.rows, labeller.has_asked)
        success = (
            (f"success_rate/{self.name}", math.nan if has_abandoned else env.success_rate()),
        )
        return Experience(lesson, steps, episodes, disagreements / steps, measures=success)

    def _can_act(self) -> bool:
        return self.blank.spaces.mask_key is None or bool(self._stepper.view[-1].any())


class TeacherSource(Source):
    """Plays every problem at each `collect`. With `label`, the teachers label the states."""

    def __init__(self, players: dict[str, Player], rng: np.random.Generator, label: bool) -> None:
        super().__init__()
        self._players, self._rng, self._label = players, rng, label

    def collect(self, steps: int, first_step: int) -> None:
        for experience in self._play({x: int(self._rng.integers(2**30)) for x in self._players}):
            self.received.append(experience)

    def _play(self, seeds: dict[str, int]) -> Iterator[Experience]:
        return (self._players[name].play(seed, self._label) for name, seed in seeds.items())
