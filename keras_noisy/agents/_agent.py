"""The methods that users call on every agent."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.agents import _export, _loop, _reports, _saving, _strategies
from keras_noisy.agents._algorithm import Algorithm
from keras_noisy.agents._collector import Source, Workers
from keras_noisy.agents._course import StepCourse
from keras_noisy.agents._persistent import PathLike
from keras_noisy.envs._opening import open_stepper
from keras_noisy.exploration import Strategy
from keras_noisy.runtime._interrupts import uninterrupted

_STEPS_PER_EPOCH = 2000


class Agent(Algorithm):
    """What all agents share: `fit`, `evaluate`, `act`, saving and export.

    Args:
        network: A Keras model, which is trained in place. `None` makes one for the spaces.
        exploration: A strategy or a list of them; `[]` is none. `None` picks for the network.
        mask_key: The entry of `info` or of the observation that holds the legal actions.
            `"auto"` uses `"action_mask"` if there is one, and `None` uses no mask.
        normalize_observations: Whether to standardise `Box` observations by running statistics.
        seed: Fixes default networks, environments, noise and sampling. `None` follows
            `keras.utils.set_random_seed`.
    """

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        exploration: Strategy | Sequence[Strategy] | None = None,
        mask_key: str | None = "auto",
        normalize_observations: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        seed = checks.optional_integer("seed", seed, 0)
        super().__init__(seed, **kwargs)
        if not isinstance(network, keras.Model | None):
            raise TypeError(
                "`network` must be a Keras model or None; the environment goes to `fit`. "
                f"Received: {network!r}"
            )
        if not isinstance(mask_key, str | None):
            raise TypeError(f"`mask_key` must be a string or None. Received: {mask_key!r}")
        self._declare(
            network=network,
            exploration=_strategies.as_list(exploration),
            mask_key=mask_key,
            normalize_observations=checks.flag("normalize_observations", normalize_observations),
            seed=seed,
        )

    @property
    def network(self) -> keras.Model:
        """The network that is trained. A default one exists once the agent is built."""
        return self._models.get("network", self._settings["network"])

    @property
    def exploration(self) -> list[Strategy] | None:
        """The strategies in use. Default ones exist once the agent is built."""
        strategies = self._resolved.get("exploration", self._settings["exploration"])
        return None if strategies is None else list(strategies)

    @property
    def env_steps(self) -> int:
        """The transitions taken so far. A loop of your own sets it, to move the schedules."""
        return self._progress.env_steps

    @env_steps.setter
    def env_steps(self, value: int) -> None:
        self._progress.env_steps = checks.integer("env_steps", value, 0)

    @property
    def updates(self) -> int:
        """The gradient steps taken so far."""
        return self._progress.updates

    def build_for(self, env: Any) -> None:
        """Makes the networks for `env` and checks them. It resets `env`, to look for a mask."""
        with contextlib.closing(open_stepper(env)) as stepper:
            self._start(stepper)

    def fit(
        self,
        env: Any,
        steps: int,
        *,
        num_envs: int | None = None,
        steps_per_epoch: int | None = None,
        validation_env: Any = None,
        validation_episodes: int = 10,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        workers: Workers | None = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains for `steps` more transitions, from fresh episodes.

        Args:
            env: A Gymnasium id, an `Env`, a `VectorEnv`, or a function that makes an `Env`.
            steps: Counted over all environments.
            num_envs: How many copies to make of an id or a function.
            steps_per_epoch: The steps between logs, 2,000 by default.
            validation_env: Evaluated after each epoch, for `val_episode_return`.
            validation_episodes: The episodes of each such evaluation.
            callbacks: Keras callbacks. They may also define `on_episode_end(episode, logs)`.
            workers: A `kn.distributed.Ray`, to collect in other processes.
            verbose: 0 is silent, 1 shows a progress bar, and 2 a line for each epoch.

        Raises:
            FloatingPointError: If a reward, an observation or the loss is not finite. The
                weights and the replay stay clean.
        """
        steps = checks.integer("steps", steps)
        per_epoch = checks.optional_integer("steps_per_epoch", steps_per_epoch) or _STEPS_PER_EPOCH
        validation_episodes = checks.integer("validation_episodes", validation_episodes)
        if workers is not None and not hasattr(workers, "_open"):
            raise TypeError(f"`workers` must be a `kn.distributed.Ray`. Received: {workers!r}")
        if validation_env is env and not (isinstance(env, str) or callable(env)):
            raise ValueError("`validation_env` must be another instance: it is reset mid-episode.")
        with contextlib.ExitStack() as opened:
            stepper = opened.enter_context(contextlib.closing(open_stepper(env, num_envs)))
            self._start(stepper)
            thresholds = {"episode_return": stepper.reward_threshold}
            validate = None
            if validation_env is not None:
                other = opened.enter_context(contextlib.closing(open_stepper(validation_env)))
                self._start(other)
                thresholds["val_episode_return"] = other.reward_threshold

                def validate() -> dict[str, float]:
                    results = self._play(other, validation_episodes)
                    return {f"val_{k}": results[k] for k in ("episode_return", "episode_length")}

            def open_source() -> Source:
                if workers is not None:
                    return workers._open(self, env, num_envs)
                return self._collector(stepper, self._streams.explore)

            if not self._strategies:
                warnings.warn("This agent has no exploration: it acts greedily.", stacklevel=2)
            self._ready_learner()
            course = StepCourse(self, open_source, steps, per_epoch, validate)
            course.params["reward_thresholds"] = thresholds
            return _loop.run(self, course, callbacks, verbose)

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        *,
        seed: int | None = None,
        explore: bool = False,
        max_episode_steps: int = 30_000,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Plays episodes, and changes nothing about training.

        Args:
            env: As in `fit`.
            episodes: How many to play.
            seed: Episode `i` is reset with `seed + i`. `None` derives it from the agent's seed.
            explore: Whether to act as in training, with noise.
            max_episode_steps: Cuts an episode that the environment does not end.
            verbose: As in `fit`.

        Returns:
            `episode_return`, `episode_return_std`, `episode_length`, and the list of `returns`.
        """
        episodes = checks.integer("episodes", episodes)
        limit = checks.integer("max_episode_steps", max_episode_steps)
        seed = checks.optional_integer("seed", seed, 0)
        with contextlib.closing(open_stepper(env)) as stepper:
            return self._play(stepper, episodes, seed, explore, limit, verbose)

    def act(self, observation: Any, *, explore: bool = False, action_mask: Any = None) -> Any:
        """Returns an action that the environment accepts, for one observation.

        Args:
            observation: As the environment gave it.
            explore: Whether to act as in training. Call `reset_state` at each new episode.
            action_mask: 1 for each legal action, as in `info["action_mask"]`.
        """
        self._require_built()
        policy, started = self._policy_seeing(observation, action_mask, axes=0), []
        view = policy.spaces.checked_one(observation, action_mask)
        if self._user_actor is None or self._user_actor._policy is not policy:
            self._user_actor = self._actor(1, self._strategies, self._streams.act, policy)
            started = [0]
        self._weights_changed()
        actions = self._user_actor.act(view, started, self.env_steps, explore)
        return policy.spaces.actions.to_list(actions)[0]

    def reset_state(self) -> None:
        """Starts a new episode for `act`: a zero recurrent state, and new held noise."""
        self._user_actor = None

    def predict(self, observations: Any, batch_size: int = 1024, verbose: Any = None) -> Any:
        """Returns the network's clean outputs for a batch of raw observations.

        For DQN they are Q-values `(B, A)`, expected ones if it is distributional. A recurrent
        agent takes `(B, time, ...)`, and starts each sequence from a zero state.
        """
        self._require_built()
        return _reports.predict(self, observations, checks.integer("batch_size", batch_size))

    def predict_on_batch(self, observations: Any) -> Any:
        """As `predict`."""
        return self.predict(observations)

    def summary(self, *args: Any, print_fn: Any = None, **kwargs: Any) -> None:
        """Prints the network, the exploration, and how the agent acts and learns."""
        self._require_built()
        self.network.summary(*args, print_fn=print_fn, **kwargs)
        for label, text in self._describe().items():
            (print_fn or print)(f" {label}: {text}")

    def train_on_batch(self, batch: Any) -> dict[str, float]:
        """Makes one update from a `kn.Transition`, or a policy-gradient agent's `kn.Rollout`."""
        results = self._train_on_batch(batch)
        return {key: float(results[key].mean()) for key in self._update_logs}

    def compute_gradients(self, batch: Any) -> list[tf.Tensor]:
        """Returns the loss's gradient for each of `trainable_variables`, and applies nothing."""
        return self._ready_learner().compute_gradients(*self._batch_inputs(batch))[0]

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Makes one update from what `compute_gradients` returned."""
        learner = self._ready_learner()
        with uninterrupted():
            learner.apply_gradients(gradients)

    def policy_model(self) -> keras.Model:
        """Returns a copy of the greedy policy with no noise: raw observations in, actions out.

        A mask from `info` is a second input. A recurrent state is the last input and output.
        """
        self._require_built()
        return _export.policy_model(self._policy)

    @_saving.takes_path
    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: Any = False,
        **kwargs: Any,
    ) -> None:
        """Writes `policy_model()` as `"tf_saved_model"`, `"litert"` or `"onnx"`."""
        _export.export(self.policy_model(), filepath, format, verbose, **kwargs)

    def _describe(self) -> dict[str, str]:
        return _reports.describe(self)
