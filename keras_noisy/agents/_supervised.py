"""The base of algorithms that learn from teachers' labels."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import gymnasium as gym
import keras

from keras_noisy import imitation
from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike
from keras_noisy.acting import Policies
from keras_noisy.agents import _imitating
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._build import Family
from keras_noisy.distributed import Ray
from keras_noisy.envs import open_stepper
from keras_noisy.exploration import Strategy
from keras_noisy.imitation import LabelFeed, PoliciesBySize, Problem
from keras_noisy.networks import Networks
from keras_noisy.replay import Dataset
from keras_noisy.scaling import Scaling


class SupervisedAgent(Agent):
    """Plays problems, has their teachers label the states, and learns from all labels so far.

    A loss gets a list with an entry for each size of problem, and returns a scalar. An entry has
    `inputs`, which are ready for `step.call`, and `costs`, `action_mask` and `dead_end_cost`, or
    for a `Box` the `action`. The arguments are those of `Imitation`.
    """

    _family = Family(learns_from_rewards=False, policies=PoliciesBySize)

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
        self,
        env: Any = None,
        *,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> None:
        """Makes the network for a `kn.Problem`, an environment or spaces, and checks it."""
        if isinstance(env, Problem):
            env = env.env
        super().build_for(env, observation_space=observation_space, action_space=action_space)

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
        return _imitating.fit(
            self,
            problems,
            epochs=epochs,
            dataset=dataset,
            callbacks=callbacks,
            workers=workers,
            verbose=verbose,
        )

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
        info_keys: Sequence[str] | None = None,
        opponent: Any = None,
    ) -> dict[str, Any]:
        """As `Agent.evaluate`, on a `kn.Problem` or an environment of any size that fits.

        `explore=True` samples the policy. The results add `success_rate`, for a single
        `Env`. It is NaN if the environment gives no sign of success. A problem's own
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
            info_keys=info_keys,
            opponent=opponent,
        )
        with contextlib.closing(open_stepper(env)) as stepper:
            [opened] = stepper.envs
            if limit is None and not isinstance(opened, gym.Env):
                return play(opened)
            monitor = imitation.Monitor(opened, limit)
            results = play(monitor)
        return results | {"success_rate": monitor.success_rate()}

    def save_dataset(self, path: PathLike) -> None:
        """Writes every problem's labelled states and their counts to one HDF5 file.

        The file replaces an earlier one in a single step. A callback may call this.
        """
        if not (self.built and any(_imitating.label_feed(self).data.values())):
            raise ValueError("This agent has no data to save. Call `fit` first.")
        imitation.write_dataset(_imitating.label_feed(self).data, path)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["normalize_rewards"]
        # `Imitation` takes neither, so they are saved only where a subclass has set them.
        for name, default in {"exploration": None, "normalize_observations": "auto"}.items():
            if config[name] == default:
                del config[name]
        return config

    def _make_feed(
        self, networks: Networks, scaling: Scaling, policies: Policies, strategies: list[Strategy]
    ) -> LabelFeed:
        assert isinstance(policies, PoliciesBySize)
        return LabelFeed(
            policies=policies,
            scaling=scaling,
            rng=self._streams.learn,
            batch_size=self.batch_size,
            per_epoch=self.batches_per_epoch,
        )
