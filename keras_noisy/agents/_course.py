"""Training for a number of environment steps."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from keras_noisy.agents._collector import Experience, Source
from keras_noisy.agents._loop import Logs
from keras_noisy.runtime._burst import NonFiniteUpdateError
from keras_noisy.runtime._interrupts import uninterrupted

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent


class StepCourse:
    """Alternates between collecting steps and the updates that they make due.

    Args:
        agent: A built agent.
        open_source: Called at the first step, when any backup has been restored.
        steps: How many steps to add.
        steps_per_epoch: The length of an epoch.
        validate: Returns further logs at the end of each epoch.
    """

    unit = "step"

    def __init__(
        self,
        agent: "Agent",
        open_source: Callable[[], Source],
        steps: int,
        steps_per_epoch: int,
        validate: Callable[[], Logs] | None,
    ) -> None:
        self._agent, self._open_source, self._validate = agent, open_source, validate
        self._source: Source | None = None
        self._progress, self._steps_per_epoch = agent._progress, steps_per_epoch
        self.length, self._epoch_end = steps, 0
        epochs = self._progress.epochs + math.ceil(steps / steps_per_epoch)
        self.params: dict[str, Any] = {"epochs": epochs, "steps": None}
        self.episodes: list[tuple[int, Logs]] = []

    @property
    def position(self) -> int:
        return self._progress.env_steps

    @property
    def epoch_over(self) -> bool:
        return self.position >= self._epoch_end

    def begin_epoch(self) -> None:
        self._source = self._source or self._open_source()
        assert self._progress.fit_end is not None
        # Measured from the planned end, so that a vector step's overshoot does not add up.
        start, length = self._epoch_end or self.position, self._steps_per_epoch
        end = start + length * ((self.position - start) // length + 1)
        self._epoch_end = min(end, self._progress.fit_end)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._started = time.perf_counter(), self.position

    def advance(self) -> Logs:
        assert self._source is not None
        wanted = min(self._agent._steps_until_update(), self._epoch_end - self.position)
        try:
            self._source.collect(wanted, self.position)
        except BaseException:
            with uninterrupted():
                self._absorb(self._source.take())
            raise
        with uninterrupted():
            self._absorb(self._source.take())
            return {"step": self.position, **self._learn(None)}

    def end_epoch(self) -> Logs:
        agent, progress = self._agent, self._progress
        last = agent.stop_training or self.position >= (progress.fit_end or 0)
        with uninterrupted():
            if last:
                agent._end_episodes()
            self._learn("fit" if last else "epoch")
        values, (started, first_step) = self._values, self._started
        logs: Logs = {"step": self.position, "episodes": progress.episodes}
        for key in ("episode_return", "episode_length", *agent._update_logs):
            logs[key] = progress.mean_or_last(key, values[key])
        logs["steps_per_second"] = (self.position - first_step) / (time.perf_counter() - started)
        for strategy in agent._strategies:
            logs |= strategy.logs(self.position)
        logs["action_disagreement"] = progress.mean_or_last(
            "action_disagreement", values["disagreement"], values["steps"]
        )
        return logs | (self._validate() if self._validate else {})

    def close(self) -> None:
        source, self._source = self._source, None
        with uninterrupted():
            self._agent._end_episodes()
        if source is not None:
            source.close()

    def _absorb(self, experiences: list[Experience]) -> None:
        progress, values = self._progress, self._values
        for experience in experiences:
            if len(experience.columns.get("valid", [True])):
                self._agent._observe(experience)
            for total, length, step in experience.episodes:
                logs = {"episode_return": total, "episode_length": length}
                for key, value in logs.items():
                    values[key].append(value)
                self.episodes.append((progress.episodes, logs | {"step": self.position + step}))
                progress.episodes += 1
            if experience.steps:
                values["disagreement"].append(experience.disagreement)
                values["steps"].append(experience.steps)
            progress.env_steps += experience.steps
            if experience.fault:
                raise FloatingPointError(
                    f"Training stopped at step {self.position + 1}: {experience.fault}. That "
                    "step was not stored or learned from. Check the environment."
                )

    def _learn(self, boundary: str | None) -> Logs:
        logs = {}
        try:
            for results in self._agent._learn(boundary):
                for key in self._agent._update_logs:
                    values = results[key].tolist()
                    self._values[key] += values
                    logs[key] = sum(values) / len(values)
        except NonFiniteUpdateError as error:
            raise FloatingPointError(
                f"Training stopped at step {self.position}: {error}. That burst of updates was "
                "undone. Try a lower learning rate, `global_clipnorm` on the optimizer, smaller "
                "rewards, or `normalize_observations=True`."
            ) from None
        return logs
