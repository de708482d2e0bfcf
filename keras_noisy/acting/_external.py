"""Collects the steps that a user's own loop takes."""

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._recorder import Recorder, first_bad_action
from keras_noisy.acting._source import Experience, Source
from keras_noisy.envs import EpisodeInfos, Outcome, View


class ExternalCollector(Source):
    """The source for `interact`. The training loop is paused while the user takes its steps.

    Attributes:
        is_open: Whether the training loop still waits for steps.
        episode_infos: Keeps what the user's steps report in `info`.
    """

    actor: Actor

    def __init__(self, actor: Actor, on_policy: bool, episode_infos: EpisodeInfos) -> None:
        super().__init__()
        self.actor = actor
        self.episode_infos = episode_infos
        self.is_open = False
        self._recorder = Recorder(actor, on_policy, episode_infos)
        self._is_cut = False
        self._last_choice = np.zeros(0)
        self._choices: list[np.ndarray] = []
        self._step = 0
        self._end = 0

    @property
    def disturbed(self) -> bool:
        return self._is_cut

    def collect(self, steps: int, first_step: int) -> None:
        self._step = first_step
        self._end = first_step + min(steps, self._recorder.capacity)
        self.is_open = True
        self._is_cut = False

    def take(self) -> list[Experience]:
        choices = self._choices
        self._choices = []
        return super().take() + [_with_choices(each, choices) for each in self._recorder.take()]

    def act(self, view: View, started: list[int]) -> np.ndarray:
        actions = self.actor.act(view, started, self._step)
        bad_action = first_bad_action(actions)
        if bad_action is not None:
            _, fault = bad_action
            raise fault.within(f"There is no action for step {self._step + 1}")
        self._last_choice = actions.copy()
        return actions

    def record(self, view: View, actions: np.ndarray, outcome: Outcome, ended: list[int]) -> None:
        """Takes a step, and the environments whose episode it ended."""
        self._recorder.add(view, actions, outcome)
        self._choices.append(self._last_choice)
        for env in ended:
            self._recorder.end_episode(env)
        self._step += int(sum(outcome.valid))
        self.is_open = self._step < self._end

    def truncate(self, envs: list[int]) -> None:
        """Counts the last step of each of these environments as truncated, after the fact."""
        if not self._recorder.is_empty:
            self._recorder.truncate(envs)
            return
        # The loop has taken that step already, so it must cut what it holds before the next one.
        self.received.append(self._recorder.close_episodes(envs))
        self._is_cut = True
        self.is_open = False


def _with_choices(experience: Experience, choices: list[np.ndarray]) -> Experience:
    if experience.data is None:
        return experience
    return experience._replace(chosen=np.stack(choices[: len(experience.data["action"])]))
