"""Sets up `evaluate_offline`, and `fit_offline`: a run that learns from a data set alone."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras

from keras_noisy._common import checks
from keras_noisy.acting import NoSource
from keras_noisy.agents._runs import (
    TrainingTask,
    UserCallbacks,
    Validation,
    build_for_spaces,
    make_run,
    open_validation,
)
from keras_noisy.envs import Spaces
from keras_noisy.estimates import Judge
from keras_noisy.feeds import LoggedFeed, ReplayFeed, ValueLimits
from keras_noisy.learning import Learner, Objective
from keras_noisy.replay import Dataset
from keras_noisy.runtime import uninterrupted
from keras_noisy.training import EpochMetrics, Logs, UpdateBudget

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent
    from keras_noisy.agents._off_policy import OffPolicyAgent

_UPDATES_PER_EPOCH = 1000
# The default exploration schedules have ended their random phase by this step.
_LEAST_HEAD_START = 10_000


@dataclasses.dataclass(frozen=True)
class _OfflineObjectives:
    """Calls an algorithm's `offline_objectives`. Two equal ones share their traces."""

    hook: Callable[[float | str], list[Objective]]
    conservatism: float | str

    def __call__(self) -> list[Objective]:
        return self.hook(self.conservatism)


def fit_offline(
    agent: "OffPolicyAgent",
    data: Dataset,
    updates: int,
    *,
    conservatism: float | str,
    updates_per_epoch: int | None,
    validation_data: Dataset | None,
    validation_env: Any,
    validation_episodes: int,
    callbacks: UserCallbacks,
    verbose: int | str,
) -> keras.callbacks.History:
    _require_dataset("data", data)
    if validation_data is not None:
        _require_dataset("validation_data", validation_data)
        if validation_env is not None:
            raise ValueError(
                "`validation_data` and `validation_env` both give `val_episode_return`. Pass one."
            )
    per_epoch = checks.optional_integer("updates_per_epoch", updates_per_epoch)
    budget = UpdateBudget(
        agent._progress,
        length=checks.integer("updates", updates),
        per_epoch=per_epoch or _UPDATES_PER_EPOCH,
    )
    conservatism = checks.number_or_auto("conservatism", conservatism)

    with agent._run_lock.open("fit_offline") as lock:
        spaces = _build_for(agent, data)
        if conservatism == "auto":
            conservatism = agent.default_conservatism(data, spaces)
        weight = 1.0 if isinstance(conservatism, str) else max(1.0, conservatism)
        limits = ValueLimits(data, agent.gamma, get_step_error=lambda: weight * agent.return_scale)

        def get_learner() -> Learner:
            feed = LoggedFeed(_replay_feed(agent), budget.steps_left, limits)
            return agent._ready_learner().with_feed(feed)

        def logs(metrics: EpochMetrics) -> Logs:
            return {
                "q_value_limit": limits.high,
                "updates_per_second": metrics.updates / metrics.seconds,
            }

        validation = open_validation(agent, lock, validation_env, validation_episodes)
        if validation_data is not None:
            judge = Judge(validation_data, _build_for(agent, validation_data))
            validation = Validation(lambda: judge.score(agent._built_parts().policy), None)
        task = TrainingTask(
            name="logged data",
            describe=lambda: {"data_checksum": data.log.checksum, "conservatism": conservatism},
            logs=logs,
            validation=validation,
        )
        lock.objectives = _OfflineObjectives(agent.offline_objectives, conservatism)
        run = make_run(
            agent, lock, task, budget, callbacks=callbacks, verbose=verbose, get_learner=get_learner
        )
        _store(agent, data)
        return run.complete(NoSource)


def evaluate_offline(agent: "Agent", data: Dataset, horizon: int | None) -> dict[str, Any]:
    _require_dataset("data", data)
    horizon = checks.optional_integer("horizon", horizon)
    parts = agent._built_parts()
    has_masks = data.action_masks is not None
    if parts.spaces.mask_in_info and not has_masks:
        raise ValueError("This agent acts with masks. Give the data set `action_masks`.")
    forbids_some = data.action_masks is not None and not data.action_masks.all()
    if forbids_some and parts.spaces.mask_key is None:
        raise ValueError(
            "This agent has no masks, so it may choose actions that the log forbids, whose rewards "
            "are not known. Judge an agent that was trained with the masks."
        )
    wanted = Spaces(data.observation_space, data.action_space, parts.spaces.mask_key)
    policy = parts.policies.of(wanted)
    return Judge(data, policy.spaces, horizon).report(policy)


def _require_dataset(name: str, data: object) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(
            f"`{name}` must be a `kn.Dataset`, which `Dataset.load` and `Dataset.from_minari` "
            f"make too. Received: {data!r:.200}"
        )


def _build_for(agent: "OffPolicyAgent", data: Dataset) -> Spaces:
    has_masks = data.action_masks is not None
    spaces = build_for_spaces(agent, data.observation_space, data.action_space, has_masks)
    if spaces.mask_in_info and not has_masks:
        raise ValueError("This agent learns with masks. Give the data set `action_masks`.")
    data.log.require_targets(spaces)
    return spaces


def _store(agent: "OffPolicyAgent", data: Dataset) -> None:
    progress = agent._progress
    with uninterrupted():
        _replay_feed(agent).add_dataset(data)
        least = max(len(data), _LEAST_HEAD_START, agent.learning_starts + 1)
        progress.head_start = max(progress.head_start, least)


def _replay_feed(agent: "OffPolicyAgent") -> ReplayFeed:
    feed = agent._built_parts().feed
    assert isinstance(feed, ReplayFeed)
    return feed
