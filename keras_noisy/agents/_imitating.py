"""Sets up an imitating agent's `fit`: its problems, their data, and one `Run`."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from keras_noisy import imitation
from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.acting import Source
from keras_noisy.agents._runs import TrainingTask, UserCallbacks, make_run
from keras_noisy.distributed import Ray, require_ray
from keras_noisy.imitation import LabelFeed, Labels, Players, PlaySettings, Problem
from keras_noisy.learning import inner_optimizer
from keras_noisy.replay import Dataset
from keras_noisy.runtime import uninterrupted
from keras_noisy.training import EpochBudget, EpochMetrics, Logs

if TYPE_CHECKING:
    from keras_noisy.agents._supervised import SupervisedAgent

# The default number of episodes in an epoch. The ASNets papers have 70.
_ROLLOUTS = 75
_MOST_ROLLOUTS_EACH = 25


def fit(
    agent: "SupervisedAgent",
    problems: Problem | Sequence[Problem] | None,
    *,
    epochs: int,
    dataset: Dataset | PathLike | None,
    callbacks: UserCallbacks,
    workers: Ray | None,
    verbose: int | str,
) -> keras.callbacks.History:
    epochs = checks.integer("epochs", epochs)
    named = imitation.by_name(problems)
    require_ray(workers)
    given = None
    if dataset is not None:
        given = _read_dataset(dataset, named, agent.mask_key)
    if not (named or given):
        raise ValueError("There is no data to train on. Pass `problems`, or a `dataset`.")

    with agent._run_lock.open("fit") as lock:
        settings = _play_settings(agent, problem_count=len(named), asks_teachers=given is None)
        players = lock.closing(Players(named, settings))
        blanks = {name: players[name].blank for name in named}
        _build_for(agent, blanks, given or {})
        with_own_names = [name for name, problem in named.items() if imitation.is_named(problem)]

        def assign_data(by_name: list[str]) -> None:
            with uninterrupted():
                label_feed(agent).begin_fit(blanks, by_name, given)

        def open_source() -> Source:
            # A callback may have loaded other data. A backup's is that of these very problems.
            assign_data(by_name=list(named) if agent._progress.resumed else with_own_names)
            return _open_source(agent, players, workers)

        # A backup is written before the source opens, and must hold no other problem's data under
        # these names.
        assign_data(by_name=with_own_names)
        budget = EpochBudget(
            agent._progress,
            length=epochs,
            updates=agent.batches_per_epoch,
            begin=functools.partial(_begin_epoch, agent),
        )
        task = TrainingTask(
            name=", ".join(named or given or ()),
            reward_thresholds={"episode_return": players.shared_threshold(), "success_rate": 1.0},
            describe=functools.partial(_describe, players, given or {}),
            logs=functools.partial(_epoch_logs, agent, list(named)),
        )
        run = make_run(agent, lock, task, budget, callbacks=callbacks, verbose=verbose)
        return run.complete(open_source)


def label_feed(agent: "SupervisedAgent") -> LabelFeed:
    feed = agent._built_parts().feed
    assert isinstance(feed, LabelFeed)
    return feed


def _read_dataset(
    dataset: Dataset | PathLike, named: dict[str, Problem], mask_key: str | None
) -> Labels:
    """A log counts as data of the first problem, if there is one."""
    if not named:
        return imitation.read_dataset(dataset, name="dataset", owner="log", mask_key=mask_key)
    name = next(iter(named))
    owner = imitation.owner_of(name, named[name])
    return imitation.read_dataset(dataset, name=name, owner=owner, mask_key=mask_key)


def _play_settings(
    agent: "SupervisedAgent", problem_count: int, asks_teachers: bool
) -> PlaySettings:
    share = math.ceil(_ROLLOUTS / max(1, problem_count))
    return PlaySettings(
        mask_key=agent.mask_key,
        first_seed=agent._streams.seed_for("envs"),
        episodes=agent.rollouts_per_epoch or min(share, _MOST_ROLLOUTS_EACH),
        asks_teachers=asks_teachers,
    )


def _build_for(agent: "SupervisedAgent", blanks: Labels, given: Labels) -> None:
    """Builds the agent if need be, and refuses a problem or data that its network cannot take."""
    for name, examples in given.items():
        if name in blanks:
            imitation.require_same(name, examples, blanks[name], source="The file")
    (first_name, first), *others = (blanks | given).items()
    with imitation.noting(first_name):
        agent._policy_for(first.spaces)
    for name, examples in others:
        with imitation.noting(name):
            agent._built_parts().policies.of(examples.spaces)


def _open_source(agent: "SupervisedAgent", players: Players, workers: Ray | None) -> Source:
    parts = agent._built_parts()
    progress = agent._progress
    rng = agent._streams.explore
    if workers is None or not players.problems:
        return imitation.TeacherSource(players, parts.policies, parts.strategies, rng)
    return imitation.teachers_on_workers(
        workers=workers,
        replica=parts.replica(agent.weights, progress),
        players=players,
        policies=parts.policies,
        rng=rng,
        is_last_epoch=lambda: progress.epochs + 1 == progress.fit_end,
    )


def _begin_epoch(agent: "SupervisedAgent") -> None:
    if agent.learning_rate_steps:
        optimizer = inner_optimizer(agent.optimizer)
        imitation.take_step(agent.learning_rate_steps, agent._progress.epochs, optimizer)
    label_feed(agent).begin_epoch()


def _describe(players: Players, given: Labels) -> dict[str, object]:
    return {
        "problems": [players[name].describe() for name in players.problems],
        "data_checksum": {name: examples.checksum() for name, examples in given.items()},
    }


def _epoch_logs(agent: "SupervisedAgent", played: list[str], metrics: EpochMetrics) -> Logs:
    rates = metrics.means(f"success_rate/{name}" for name in played)
    sizes = {f"dataset_size/{name}": size for name, size in label_feed(agent).sizes().items()}
    return {
        "env_steps": agent.env_steps,
        # One NaN makes this NaN. A mean without the late or unfinished problems would be too high.
        "success_rate": sum(rates.values()) / len(rates) if rates else math.nan,
        **rates,
        "dataset_size": sum(sizes.values()),
        **sizes,
        "collect_seconds": metrics.collect_seconds,
        "train_seconds": metrics.seconds - metrics.collect_seconds,
    }
