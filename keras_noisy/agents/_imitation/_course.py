"""Training for a number of epochs, each of which collects and then learns."""

import contextlib
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from keras_noisy.agents._imitation._batches import Batches
from keras_noisy.agents._imitation._dataset import Dataset, Examples
from keras_noisy.agents._imitation._learning_rates import take_step
from keras_noisy.agents._imitation._rollouts import Report, Reports
from keras_noisy.agents._loop import Logs
from keras_noisy.runtime._burst import NonFiniteUpdateError
from keras_noisy.runtime._interrupts import uninterrupted

if TYPE_CHECKING:
    from keras_noisy.agents._imitation._agent import Imitation


class EpochCourse:
    """Plays every problem, adds the labels to the agent's data set, and makes the updates.

    Args:
        agent: A built agent.
        blanks: An empty data set for each problem that is played.
        open_reports: Called at the first epoch, when any backup has been restored.
        epochs: How many to add.
        given: The data to train on in place of the agent's own.
    """

    unit = "epoch"

    def __init__(
        self,
        agent: "Imitation",
        blanks: Dataset,
        open_reports: Callable[[], contextlib.AbstractContextManager[Reports]],
        epochs: int,
        given: Dataset | None,
    ) -> None:
        self._agent, self._blanks, self._given = agent, blanks, given
        self._open_reports, self._opened = open_reports, contextlib.ExitStack()
        self._reports: Reports | None = None
        self._progress, self._names = agent._progress, list(blanks | (given or {}))
        self._warned: set[str] = set()
        self._finished, self._left, self.length = 0, 0, epochs
        self.params: dict[str, Any] = {"epochs": self._progress.epochs + epochs, "steps": None}
        self.episodes: list[tuple[int, Logs]] = []

    @property
    def position(self) -> int:
        return max(self._progress.epochs, self._finished)

    @property
    def epoch_over(self) -> bool:
        return not self._left

    def begin_epoch(self) -> None:
        agent = self._agent
        if self._reports is None:
            self._reports = self._opened.enter_context(self._open_reports())
            with uninterrupted():
                for name, examples in (self._given or {}).items():
                    agent._data.setdefault(name, Examples(examples.spaces)).include(examples)
        if agent.learning_rate_steps:
            take_step(agent.learning_rate_steps, self._progress.epochs, self._optimizer())
        self._values: dict[str, list[float]] = defaultdict(list)
        self._batches: Batches | None = None
        self._left = agent.batches_per_epoch
        self._seconds = {"collect_seconds": 0.0, "train_seconds": 0.0}

    def advance(self) -> Logs:
        agent, started = self._agent, time.perf_counter()
        if self._batches is None:
            self._collect()
            self._batches = Batches(agent, self._with_data())
            self._seconds["collect_seconds"] = time.perf_counter() - started
            started = time.perf_counter()
        batches, learner = self._batches, agent._learner
        assert learner is not None
        count = min(batches.length, self._left)
        try:
            with uninterrupted():
                inputs = batches.draw(agent._streams.learn, count)
                results = learner.run(inputs, batches.shared, batches.length)
        except NonFiniteUpdateError as error:
            raise FloatingPointError(
                f"Training stopped at update {agent.updates + 1}: {error}. That burst of updates "
                "was undone. Try a lower learning rate, or `global_clipnorm` on the optimizer."
            ) from None
        self._left -= count
        if not self._left:
            self._finished = self._progress.epochs + 1
        for key, values in results.items():
            self._values[key] += values.tolist()
        self._seconds["train_seconds"] += time.perf_counter() - started
        return {"step": agent.updates} | {key: float(x.mean()) for key, x in results.items()}

    def end_epoch(self) -> Logs:
        agent, progress, values = self._agent, self._progress, self._values
        logs: Logs = {"step": agent.updates, "env_steps": agent.env_steps}
        logs["episodes"] = progress.episodes
        for key in ("episode_return", "episode_length", *agent._update_logs):
            logs[key] = progress.mean_or_last(key, values[key])
        logs["action_disagreement"] = progress.mean_or_last(
            "action_disagreement", values["disagreement"], values["steps"]
        )
        keys = [f"success_rate/{name}" for name in self._blanks]
        rates = {key: progress.mean_or_last(key, values[key]) for key in keys}
        logs["success_rate"] = sum(rates.values()) / len(rates) if rates else math.nan
        sizes = {f"dataset_size/{name}": len(self._data().get(name, ())) for name in self._names}
        logs |= rates | {"dataset_size": sum(sizes.values())} | sizes | self._seconds
        logs["steps_per_second"] = sum(values["steps"]) / sum(self._seconds.values())
        return logs | {"learning_rate": float(self._optimizer().learning_rate)}

    def close(self) -> None:
        self._opened.close()

    def _collect(self) -> None:
        assert self._reports is not None
        rng = self._agent._streams.explore
        for report in self._reports({name: int(rng.integers(2**30)) for name in self._blanks}):
            with uninterrupted():
                self._absorb(report)

    def _absorb(self, report: Report) -> None:
        agent, progress, values = self._agent, self._progress, self._values
        if self._given is None:
            blank = Examples(self._blanks[report.name].spaces)
            agent._data.setdefault(report.name, blank).add(report.rows)
        steps = sum(length for _, length in report.episodes)
        for total, length in report.episodes:
            logs = {"episode_return": total, "episode_length": length}
            for key, value in logs.items():
                values[key].append(value)
            self.episodes.append((progress.episodes, logs | {"step": agent.updates}))
            progress.episodes += 1
        progress.env_steps += steps
        values[f"success_rate/{report.name}"].append(report.successes / len(report.episodes))
        values["disagreement"].append(report.disagreements / steps)
        values["steps"].append(steps)

    def _optimizer(self) -> Any:
        return getattr(self._agent.optimizer, "inner_optimizer", self._agent.optimizer)

    def _data(self) -> Dataset:
        return self._agent._data if self._given is None else self._given

    def _with_data(self) -> list[Examples]:
        data = self._data()
        empty = [name for name in self._names if not data.get(name)]
        reason = "The data set has no example under such a name."
        if self._given is None:
            reason = (
                "A state gives none if its teacher has no answer, if only one action is legal, "
                "or if every action costs `dead_end_cost` or more."
            )
        if len(empty) == len(self._names):
            raise ValueError(f"There is no data to train on for any of {empty}. {reason}")
        for name in empty:
            if name not in self._warned:
                self._warned.add(name)
                message = f"The problem {name!r} has no data, so training leaves it out. {reason}"
                warnings.warn(message, stacklevel=5)
        return [data[name] for name in self._names if name not in empty]
