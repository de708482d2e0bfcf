"""Plays a problem's episodes, and has its teacher label the states."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_noisy.acting import Actor, Episode, Experience
from keras_noisy.envs import Fault, ListStepper, Spaces, Stepper, open_stepper
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._labels import Labeller
from keras_noisy.imitation._monitor import Monitor
from keras_noisy.imitation._problem import Problem, noting, owner_of
from keras_noisy.imitation._teachers import teacher_name

# An untrained policy may never end an episode of an environment that shows no limit. A rollout is
# then abandoned after this many steps, and the later ones of that epoch sooner.
_LONGEST_ROLLOUT = 10_000
_LONGEST_LATER_ROLLOUT = 1_000

#: Returns an exploring actor of one row, given a problem's spaces and a random generator.
MakeActor = Callable[[Spaces, np.random.Generator], Actor]


class PlaySettings(NamedTuple):
    """How the problems of one `fit` are played.

    Attributes:
        mask_key: The agent's.
        first_seed: The seed of the first reset, from which the spaces are read.
        episodes: How many to play on each problem in an epoch.
        asks_teachers: Whether the states are labelled. With a given data set they are not.
    """

    mask_key: str | None
    first_seed: int
    episodes: int
    asks_teachers: bool


class NewLabels(NamedTuple):
    """What a problem's teacher gave in one epoch. `was_asked` is whether any state had a choice."""

    name: str
    rows: list[bytes]
    was_asked: bool


class Player:
    """Holds a problem's open environment, until `close`.

    Attributes:
        blank: An empty data set with the problem's spaces and owner.
    """

    def __init__(self, name: str, problem: Problem, settings: PlaySettings) -> None:
        self._name = name
        self._problem = problem
        self._settings = settings
        with noting(name), contextlib.ExitStack() as opened:
            [env] = opened.enter_context(contextlib.closing(open_stepper(problem.env))).envs
            self._monitor = Monitor(env, problem.max_episode_steps)
            self._stepper = ListStepper([self._monitor])
            self._stepper.allows_dead_ends = True
            self._stepper.reset(settings.first_seed)
            spaces = self._stepper.detect_spaces(settings.mask_key)
            self.blank = Examples(spaces, owner=owner_of(name, problem))
            self._opened = opened.pop_all()

    @property
    def reward_threshold(self) -> float | None:
        return self._stepper.reward_threshold

    def close(self) -> None:
        self._opened.close()

    def describe(self) -> dict[str, object]:
        """Returns what a rerun of the program would repeat, even after a fix to its code."""
        teacher = teacher_name(self._problem.teacher)
        return {"name": self._name, "env": self._stepper.describe(), "teacher": teacher}

    def play(self, make_actor: MakeActor, seed: int) -> Experience:
        """Plays an epoch's episodes. Given the weights and the teacher, `seed` fixes the result."""
        rng = np.random.default_rng([seed, 1])
        labeller = None
        if self._settings.asks_teachers and self._problem.teacher is not None:
            labeller = Labeller(self._name, self._problem, self.blank, rng)
        rollouts = _Rollouts(
            stepper=self._stepper,
            monitor=self._monitor,
            spaces=self.blank.spaces,
            actor=make_actor(self.blank.spaces, rng),
            labeller=labeller,
        )
        with noting(self._name):
            try:
                for number in range(self._settings.episodes):
                    rollouts.play_episode(seed + number)
            except Fault as fault:
                raise fault.within(
                    f"A reward, mask or observation of the problem {self._name!r} is bad, at step "
                    f"{rollouts.length} of episode {len(rollouts.episodes) + 1}",
                    "Nothing of these rollouts was stored.",
                ) from None
        labels = NewLabels(self._name, rows=[], was_asked=False)
        if labeller is not None:
            labels = NewLabels(self._name, labeller.rows, labeller.has_asked)
        steps = sum(episode.length for episode in rollouts.episodes)
        return Experience(
            data=labels,
            steps=steps,
            episodes=rollouts.episodes,
            disagreement=rollouts.disagreements / steps,
            measures=((f"success_rate/{self._name}", rollouts.success_rate()),),
        )


class _Rollouts:
    """The episodes of one problem in one epoch.

    Attributes:
        episodes: Those played so far.
        length: The steps of the latest one.
        disagreements: How many actions differed from the greedy one.
    """

    def __init__(
        self,
        stepper: Stepper,
        monitor: Monitor,
        spaces: Spaces,
        actor: Actor,
        labeller: Labeller | None,
    ) -> None:
        self._stepper = stepper
        self._monitor = monitor
        self._spaces = spaces
        self._actor = actor
        self._labeller = labeller
        self._longest = math.inf if monitor.has_limit else _LONGEST_ROLLOUT
        self._has_ended = False
        self._has_abandoned = False
        self.episodes: list[Episode] = []
        self.length = 0
        self.disagreements = 0
        monitor.forget_episodes()

    def play_episode(self, seed: int) -> None:
        """Uses `seed` only for the first episode, and after one that did not end."""
        self._begin(seed)
        total = self._step()
        # With no legal action, the episode fails even if the environment would go on.
        while not self._has_ended and self.length < self._longest and self._can_act():
            total += self._step()
        score = self._stepper.score(0)
        if score is not None:
            total = score
        if not self._has_ended and self._can_act():
            # The rollout is abandoned. Its labels hold, but its return and its success are unknown.
            self._has_abandoned = True
            self._longest = _LONGEST_LATER_ROLLOUT
            total = math.nan
        self.episodes.append(Episode(total, self.length, step=0))

    def success_rate(self) -> float:
        if self._has_abandoned:
            return math.nan
        return self._monitor.success_rate()

    def _begin(self, seed: int) -> None:
        self.length = 0
        if self._has_ended:
            self._stepper.restart()
        else:
            self._stepper.reset(seed)
            self._stepper.use(self._spaces)
        if self._labeller is not None:
            self._labeller.begin_episode()

    def _step(self) -> float:
        """Has the state labelled, takes the student's action, and returns the reward."""
        stepper = self._stepper
        if self._labeller is not None and self._can_act():
            observation, info = self._monitor.latest
            self._labeller.visit(stepper.view, observation, info)
        action = self._actor.act(stepper.view, stepper.started, 0)
        greedy = self._actor.context.outputs.get("action", action)
        self.disagreements += int(np.any(action != greedy))
        self.length += 1
        [reward] = stepper.step(action).rewards
        self._has_ended = bool(stepper.ended)
        return float(reward)

    def _can_act(self) -> bool:
        return self._spaces.mask_key is None or bool(self._stepper.view[-1].any())
