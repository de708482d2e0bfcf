"""Collects the steps that a user's own loop takes."""

import numpy as np

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._recorder import Recorder, first_bad_action
from keras_noisy.acting._seat import Seat
from keras_noisy.acting._source import Experience, Source
from keras_noisy.envs import EpisodeInfos, Outcome, View
from keras_noisy.replay import PROBABILITY


class ExternalCollector(Source):
    """The source for `interact`. The training loop is paused while the user takes its steps.

    Attributes:
        step: The number of the next step.
        is_open: Whether the training loop still waits for steps.
        episode_infos: Keeps what the user's steps report in `info`.
    """

    actor: Actor

    def __init__(self, actor: Actor, on_policy: bool, episode_infos: EpisodeInfos) -> None:
        super().__init__()
        self.actor = actor
        self.episode_infos = episode_infos
        self.is_open = False
        self.is_on_policy = on_policy
        self._recorder = Recorder(actor, on_policy, episode_infos)
        self._seats: list[Seat] = []
        self._is_cut = False
        self._last_choice = np.zeros(0)
        self._choices: list[np.ndarray] = []
        self.step = 0
        self._end = 0

    @property
    def disturbed(self) -> bool:
        return self._is_cut

    def collect(self, steps: int, first_step: int) -> None:
        self.step = first_step
        self._end = first_step + min(steps, self._recorder.capacity)
        self.is_open = True
        self._is_cut = False

    def take(self) -> list[Experience]:
        choices = self._choices
        self._choices = []
        taken = super().take() + [_with_choices(each, choices) for each in self._recorder.take()]
        of_seats = [each for seat in self._seats for each in seat.take(slack=1)]
        for experience in of_seats:  # A seat does not keep which actions the user has replaced.
            (experience.data or {}).pop(PROBABILITY, None)
        return taken + of_seats

    def seat_rows(self, running: list[int]) -> list[Seat]:
        """Gives each row a seat from now on. The rows in `running` go on with their episodes."""
        self.received = self.take()
        batch_actor = self.actor
        self.actor = batch_actor.for_one_row()
        self._seats = [
            Seat(self.actor.for_one_row(), row + 1, self.is_on_policy, self.episode_infos.asked)
            for row in range(batch_actor.context.num_envs)
        ]
        episodes = self._recorder.close_episodes(running).episodes
        for row, so_far in zip(running, episodes, strict=True):
            self._seats[row].go_on_with(batch_actor.state[row : row + 1], so_far)
        return self._seats

    def count(self, steps: int) -> None:
        """Takes the number of steps that were just completed."""
        self.step += steps
        self.is_open = self.step < self._end

    def act(self, view: View, started: list[int]) -> np.ndarray:
        actions = self.actor.act(view, started, self.step)
        bad_action = first_bad_action(actions)
        if bad_action is not None:
            _, fault = bad_action
            raise fault.within(f"There is no action for step {self.step + 1}")
        self._last_choice = actions.copy()
        return actions

    def record(self, view: View, actions: np.ndarray, outcome: Outcome, ended: list[int]) -> None:
        """Takes a step, and the environments whose episode it ended."""
        self._recorder.add(view, actions, outcome)
        self._choices.append(self._last_choice)
        for env in ended:
            self._recorder.end_episode(env)
        self.count(int(sum(outcome.valid)))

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
    chosen = np.stack(choices[: len(experience.data["action"])])
    if PROBABILITY in experience.data:  # That of an action which the user chose is not known.
        experience.data[PROBABILITY] *= chosen == experience.data["action"]
    return experience._replace(chosen=chosen)
