"""The base of algorithms that learn from teachers' labels."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import gymnasium as gym
import keras

from keras_noisy import imitation
from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.acting import Policies, Source
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._build import Family
from keras_noisy.agents._runs import Task, make_run
from keras_noisy.distributed import Ray, require_ray
from keras_noisy.exploration import Strategy
from keras_noisy.feeds import GivenSteps
from keras_noisy.imitation import (
    LabelFeed,
    Labels,
    Players,
    PlaySettings,
    Problem,
    TeacherSource,
    noting,
)
from keras_noisy.learning import inner_optimizer
from keras_noisy.networks import Networks
from keras_noisy.replay import Dataset
from keras_noisy.runtime import uninterrupted
from keras_noisy.training import EpochBudget, EpochMetrics

# An epoch's episodes, about the ASNets papers' 70.
_ROLLOUTS, _MOST_ROLLOUTS_EACH = 75, 25


class SupervisedAgent(Agent):
    """Plays problems, has their teachers label the states, and learns from all labels so far.

    A loss gets a list with an entry for each size of problem, and returns a scalar. An entry has
    `inputs`, which are ready for `step.call`, and `costs`, `action_mask` and `dead_end_cost`, or
    for a `Box` the `action`. The arguments are those of `Imitation`.
    """

    _family = Family(learns_from_rewards=False, policies=imitation.Policies)

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        batch_size: int = 64,
        rollouts_per_epoch: int | None = None,
        batches_per_epoch: int = 300,
        learning_rate_steps: Sequence[tuple[int, float]] | None = None,
        hidden_units: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, normalize_rewards=False, **kwargs)
        self.add_settings(
            batch_size=checks.integer("batch_size", batch_size),
            rollouts_per_epoch=checks.optional_integer("rollouts_per_epoch", rollouts_per_epoch),
            batches_per_epoch=checks.integer("batches_per_epoch", batches_per_epoch),
            learning_rate_steps=imitation.checked_steps(learning_rate_steps),
            **checks.shaping(network, hidden_units=hidden_units),
        )

    def build_for(
        self, env: Any = None, *, observation_space: Any = None, action_space: Any = None
    ) -> None:
        """Makes the network for a `kn.Problem`, an environment or spaces, and checks it."""
        spaces = {"observation_space": observation_space, "action_space": action_space}
        super().build_for(env.env if isinstance(env, Problem) else env, **spaces)

    def interact(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises an error, since only agents that learn from rewards have it."""
        raise ValueError(
            "Imitation learns from a teacher or a log, not from rewards. Pass your steps to "
            "`fit(dataset=kn.Dataset(...))`, or use `interact` of DQN, SAC or PPO."
        )

    def fit(  # type: ignore[override]
        self,
        problems: Problem | Sequence[Problem] | None = None,
        *,
        epochs: int,
        dataset: Dataset | PathLike | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        workers: Ray | None = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains for `epochs` more epochs.

        Args:
            problems: What to play. Each goes on with its data from earlier calls, as does a
                new problem that was given the same name.
            epochs: Each plays every problem, and then makes `batches_per_epoch` updates.
            dataset: A `kn.Dataset` whose actions to copy, or a file from `save_dataset`. No teacher
                is then asked, and `problems`, which may be left out, only measure success.
            callbacks: As in `Agent.fit`.
            workers: A `kn.distributed.Ray`, to play and label the problems in parallel.
            verbose: As in `Agent.fit`.

        Raises:
            ValueError: If a teacher labels none of its problem's states, or an answer has the
                wrong form.
        """
        epochs, named = checks.integer("epochs", epochs), imitation.by_name(problems)
        require_ray(workers)
        given = None if dataset is None else self._read_dataset(dataset, named)
        if not (named or given):
            raise ValueError("There is no data to train on. Pass `problems`, or a `dataset`.")
        players = Players(named, self._play_settings(len(named), asks_teachers=given is None))
        with self._runs.open("fit") as lock, contextlib.closing(players):
            blanks = {name: players[name].blank for name in named}
            every = blanks | (given or {})
            for name, examples in every.items():
                imitation.require_same(name, examples, blanks.get(name, examples), "The file")
            with noting(next(iter(every))):
                self._policy_for(next(iter(every.values())).spaces)
            for name, examples in every.items():
                with noting(name):
                    self._built_parts().policies.of(examples.spaces)
            with_given_names = [name for name in named if imitation.is_named(named[name])]
            # This comes before a backup is written, so that it holds no other problem's data under
            # these names.
            with uninterrupted():
                self._label_feed().begin_fit(blanks, with_given_names, given)

            def open_source() -> Source:
                # A callback may have loaded other data. A backup's is that of these very problems.
                by_name = list(named) if self._progress.resumed else with_given_names
                with uninterrupted():
                    self._label_feed().begin_fit(blanks, by_name, given)
                rng = self._streams.explore
                parts = self._built_parts()
                assert isinstance(parts.policies, imitation.Policies)
                if workers is None or not named:
                    return TeacherSource(players, parts.policies, parts.strategies, rng)
                replica = parts.replica(self.weights, self._progress)
                return imitation.teachers_on_workers(
                    workers, replica, players, parts.policies, rng, self._is_last_epoch
                )

            known = {players[name].reward_threshold for name in named}
            shared = known.pop() if len(known) == 1 else None
            thresholds = {"episode_return": shared, "success_rate": 1.0}
            budget = EpochBudget(self._progress, epochs, self.batches_per_epoch, self._begin_epoch)
            task = Task(
                name=", ".join(named or given or ()),
                reward_thresholds=thresholds,
                describe=lambda: {
                    "problems": [players[name].describe() for name in named],
                    "data_checksum": {name: x.checksum() for name, x in (given or {}).items()},
                },
                logs=functools.partial(self._epoch_logs, list(named)),
            )
            run = make_run(self, lock, task, budget, callbacks=callbacks, verbose=verbose)
            return run.complete(open_source)

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        *,
        seed: int | None = None,
        explore: bool = False,
        max_episode_steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """As `Agent.evaluate`, on a `kn.Problem` or an environment of any size that fits.

        `explore=True` samples the policy. The results add `success_rate`, except for a
        `VectorEnv`. It is NaN if the environment gives no sign of success. A problem's own
        `max_episode_steps` is part of its task, and truncates an episode. No teacher is asked.
        """
        limit = None
        if isinstance(env, Problem):
            limit = env.max_episode_steps
            env = env.env
        play = functools.partial(
            super().evaluate,
            episodes=episodes,
            seed=seed,
            explore=explore,
            max_episode_steps=max_episode_steps,
            callbacks=callbacks,
            verbose=verbose,
        )
        if isinstance(env, gym.vector.VectorEnv) and limit is None:
            return play(env)
        with imitation.monitored(env, limit) as (_, monitor):
            results = play(monitor)
        return results | {"success_rate": monitor.success_rate()}

    def save_dataset(self, path: PathLike) -> None:
        """Writes every problem's labelled states and their counts to one HDF5 file.

        The file replaces an earlier one in a single step. A callback may call this.
        """
        if not (self.built and any(self._label_feed().data.values())):
            raise ValueError("This agent has no data to save. Call `fit` first.")
        imitation.write_dataset(self._label_feed().data, path)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["normalize_rewards"]
        # `Imitation` takes neither, so they are saved only where a subclass has set them.
        for name, default in {"exploration": None, "normalize_observations": "auto"}.items():
            if config[name] == default:
                del config[name]
        return config

    def _make_feed(
        self, networks: Networks, policies: Policies, strategies: list[Strategy]
    ) -> LabelFeed:
        assert isinstance(policies, imitation.Policies)
        watch = GivenSteps(networks.statistics).scale if networks.statistics.inputs else None
        rng = self._streams.learn
        return LabelFeed(policies, rng, self.batch_size, self.batches_per_epoch, watch)

    def _label_feed(self) -> LabelFeed:
        feed = self._built_parts().feed
        assert isinstance(feed, LabelFeed)
        return feed

    def _read_dataset(self, dataset: Dataset | PathLike, named: dict[str, Problem]) -> Labels:
        """A log counts as data of the first problem, if there is one."""
        if not named:
            return imitation.read_dataset(dataset, mask_key=self.mask_key)
        name = next(iter(named))
        owner = imitation.owner_of(name, named[name])
        return imitation.read_dataset(dataset, name, owner, self.mask_key)

    def _play_settings(self, problem_count: int, asks_teachers: bool) -> PlaySettings:
        share = math.ceil(_ROLLOUTS / max(1, problem_count))
        return PlaySettings(
            mask_key=self.mask_key,
            first_seed=self._streams.seed_for("envs"),
            episodes=self.rollouts_per_epoch or min(share, _MOST_ROLLOUTS_EACH),
            asks_teachers=asks_teachers,
        )

    def _begin_epoch(self) -> None:
        if steps := self.learning_rate_steps:
            imitation.take_step(steps, self._progress.epochs, inner_optimizer(self.optimizer))
        self._label_feed().begin_epoch()

    def _is_last_epoch(self) -> bool:
        return self._progress.epochs + 1 == self._progress.fit_end

    def _epoch_logs(self, played: list[str], metrics: EpochMetrics) -> dict[str, float]:
        rates = metrics.means(f"success_rate/{name}" for name in played)
        sizes = {f"dataset_size/{name}": size for name, size in self._label_feed().sizes().items()}
        return {
            "env_steps": self.env_steps,
            # A mean without the problems that are late or unfinished would be too high.
            "success_rate": sum(rates.values()) / len(rates) if rates else math.nan,
            **rates,
            "dataset_size": sum(sizes.values()),
            **sizes,
            "collect_seconds": metrics.collect_seconds,
            "train_seconds": metrics.seconds - metrics.collect_seconds,
        }
