"""What an agent's steps have offered it to learn from."""

import numpy as np

from keras_noisy.acting import Experience
from keras_noisy.envs import Spaces


class Evidence:
    """Looks for a second reward, a second observation and an episode's end, until it finds them.

    It lasts from one run to the next, and no file keeps it.

    Attributes:
        steps, updates: How many of the agent's it has covered.
        is_whole: Whether it has seen everything that the agent has learned from.
        reward: The first reward.
        rewards_vary, observations_vary: Whether any has differed from the first.
        has_terminated: Whether any episode has terminated, and not only been truncated.
        longest_episode: The length of the longest that has ended, or 0.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.updates = 0
        self.is_whole = True
        self.reward: float | None = None
        self.rewards_vary = False
        self.observations_vary = False
        self.has_terminated = False
        self.longest_episode = 0
        self._first_view: dict[str, np.ndarray] = {}

    def add(self, experience: Experience, spaces: Spaces) -> None:
        self.steps += experience.steps
        for episode in experience.episodes:
            self.longest_episode = max(self.longest_episode, episode.length)
        if not experience.steps:
            return
        columns = experience.data
        if not isinstance(columns, dict):  # Workers have sent gradients in place of their steps.
            self.is_whole = False
            return
        valid = columns["valid"]
        if not self.rewards_vary:
            rewards = columns["reward"][valid]
            if self.reward is None:
                self.reward = float(rewards[0])
            self.rewards_vary = bool((rewards != self.reward).any())
        if not self.has_terminated:
            self.has_terminated = bool(columns["terminated"][valid].any())
        for field in spaces.fields:
            if not self.observations_vary:
                rows = columns[field][valid]
                first = self._first_view.setdefault(field, rows[0].copy())
                self.observations_vary = bool((rows != first).any())
