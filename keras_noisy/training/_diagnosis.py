"""Says once, at its end, that a run cannot have learned, and why."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from keras_noisy._common.callers import warn_at_caller
from keras_noisy.acting import Experience
from keras_noisy.envs import Spaces
from keras_noisy.training._progress import Progress
from keras_noisy.training._watcher import Watcher


class ReplayFacts(NamedTuple):
    """What decides whether an agent with a replay makes updates."""

    name: str
    rows: int
    learning_starts: int
    updates_per_step: float
    makes_rewards: bool = False


class AgentFacts(NamedTuple):
    """What a diagnosis needs to know of an agent."""

    spaces: Spaces
    has_memory: bool
    replay: ReplayFacts | None


@dataclasses.dataclass
class Diagnosis(Watcher):
    """Warns only of what is certain, so that a healthy run says nothing.

    Rewards, observations and episodes are judged over the agent's whole life. So they are not
    judged for an agent that was loaded from a file, or has learned from other data.

    Attributes:
        progress: The agent's counters, with the evidence of its earlier runs.
        get_facts: Called at the start and at the end, since a backup may build the agent again.
        has_time_limit: Whether the environment is known to end its episodes.
    """

    progress: Progress
    get_facts: Callable[[], AgentFacts]
    has_time_limit: bool = False

    def begin(self) -> None:
        progress = self.progress
        evidence = progress.evidence
        facts = self.get_facts()
        self._spaces = facts.spaces
        self._steps_before = progress.env_steps
        self._updates_before = progress.updates
        was_filled = facts.replay is not None and facts.replay.rows > evidence.steps
        if was_filled or (evidence.steps, evidence.updates) != (
            progress.env_steps,
            progress.updates,
        ):
            evidence.is_whole = False

    def observe(self, experience: Experience) -> None:
        if self.progress.evidence.is_whole:
            self.progress.evidence.add(experience, self._spaces)

    def end(self) -> None:
        progress = self.progress
        progress.evidence.updates = progress.updates
        steps = progress.env_steps - self._steps_before
        if not steps:
            return
        facts = self.get_facts()
        causes = []
        if progress.updates == self._updates_before:
            causes = [self._no_update(steps, facts.replay)]
        elif progress.evidence.is_whole:
            causes = [self._same_rewards(facts), self._same_observations(facts), self._no_episode()]
        if any(causes):
            warn_at_caller(" ".join(filter(None, causes)))

    def _no_update(self, steps: int, replay: ReplayFacts | None) -> str | None:
        lead = f"This run made no update in its {steps:,} steps, so it has learned nothing."
        if replay is None:
            return None if self.progress.updates else f"{lead} Train for more steps."
        if not replay.rows:
            return (
                f"{lead} Its replay, {replay.name}, is empty: it has dropped every step. Check "
                "what that replay stores, or leave `replay` out."
            )
        if steps * replay.updates_per_step < 1:
            if self.progress.updates:  # Runs this short make updates in turns.
                return None
            if steps > replay.learning_starts:
                return f"{lead} Train for more steps, or raise `updates_per_step`."
        return (
            f"{lead} Updates begin once the replay has been given `learning_starts`, which is "
            f"{replay.learning_starts:,} steps. Train for many times as long, or lower it."
        )

    def _same_rewards(self, facts: AgentFacts) -> str | None:
        if facts.replay is not None and facts.replay.makes_rewards:
            return None
        evidence = self.progress.evidence
        # Where episodes terminate, the same reward at each step still pays for their length.
        if evidence.rewards_vary or (evidence.reward and evidence.has_terminated):
            return None
        ends = " and no episode terminated" if evidence.reward else ""
        return (
            f"Every reward in {evidence.steps:,} steps was {evidence.reward:g}{ends}, so the agent "
            "cannot have learned which actions are better. Check the reward that `step` returns. "
            "If it is only rare, train for longer, or reward progress towards it."
        )

    def _same_observations(self, facts: AgentFacts) -> str | None:
        evidence = self.progress.evidence
        # A bandit has one state by design, and an agent with memory can still count its steps.
        is_bandit = evidence.longest_episode == 1 or _has_one_value(facts.spaces.observation_space)
        if evidence.observations_vary or is_bandit or facts.has_memory:
            return None
        return (
            f"The observation was the same in all {evidence.steps:,} steps, so the agent cannot "
            "have learned to tell states apart. Check that `reset` and `step` return the state."
        )

    def _no_episode(self) -> str | None:
        evidence = self.progress.evidence
        if evidence.longest_episode or self.has_time_limit:
            return None
        return (
            f"No episode ended in {evidence.steps:,} steps, so no return shows whether the agent "
            "has learned, and it has seen no second start. Report `terminated` or `truncated`. For "
            "a task with no end, `gymnasium.wrappers.TimeLimit` does that."
        )


def _has_one_value(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Box):
        return bool(np.all(space.low == space.high))
    return isinstance(space, gym.spaces.Discrete) and bool(space.n == 1)
