"""The base of every agent: the methods that users call, and the hooks of an algorithm."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from keras_noisy import acting, saving
from keras_noisy._common import checks, configs
from keras_noisy._common.paths import PathLike
from keras_noisy._common.seeds import fresh_seed
from keras_noisy.acting import Policies, Policy, Source
from keras_noisy.agents import _bare_weights, _loading, _offline, _runs, _saving
from keras_noisy.agents._additions import Additions, attributes_restored_on_error, swap_variables
from keras_noisy.agents._build import (
    BuildConfig,
    Family,
    Parts,
    build,
    empty_networks,
    only_adds_goals,
    only_adds_mask,
    unique,
)
from keras_noisy.agents._compilation import OPTION_NAMES, Compilation, checked_options
from keras_noisy.agents._descriptions import described
from keras_noisy.agents._placement import choose_device
from keras_noisy.agents._settings import ConstructorCall, Settings, arguments_from_config, serialize
from keras_noisy.agents._state import Counters, OptimizerState, TrainingState, without_replay
from keras_noisy.agents._summary import Summary
from keras_noisy.distributed import Job, Ray
from keras_noisy.envs import Spaces, open_stepper
from keras_noisy.exploration import Strategy, as_strategies, require_moving
from keras_noisy.feeds import Feed
from keras_noisy.learning import (
    AddOn,
    Learner,
    Objective,
    checked_add_ons,
    inner_optimizer,
    require_one_rate,
    unbuilt_copy,
)
from keras_noisy.networks import (
    Builder,
    EncoderChoice,
    Networks,
    Target,
    checked_encoder,
    require_no_keras_mask,
)
from keras_noisy.replay import Dataset
from keras_noisy.runtime import (
    CompileOptions,
    beside,
    claim_process,
    compiling,
    require_own_process,
    uninterrupted,
)
from keras_noisy.scaling import Scaling
from keras_noisy.training import Interaction, Progress, RunLock, Streams

Tensor = Any

# Arguments of a Keras model's methods that an agent's lack, and what to do without them.
_NOT_FOR_COMPILE = {
    "loss": "An agent's algorithm defines its loss.",
    "metrics": "An agent logs its returns and its losses by itself.",
}
_NOT_FOR_FIT = {
    "epochs": "An agent trains for a number of `steps`, and logs every `steps_per_epoch` of them.",
    "batch_size": "Pass it when you make the agent.",
    "validation_data": "Pass an environment as `validation_env`.",
}

_NOT_BUILT = (
    "The agent does not know its environment yet. Call `fit`, `build_for(env)` or "
    "`load_weights` first."
)


def _compile_option(name: str) -> Any:
    """Returns a property that shows one of an agent's `CompileOptions`."""
    return property(
        lambda agent: getattr(agent._compilation.options, name),
        lambda agent, value: setattr(agent._compilation.options, name, value),
    )


class Agent(keras.Model):
    """What all agents share: `fit`, `evaluate`, `act`, saving and export.

    To write an algorithm, subclass `OffPolicyAgent` or `OnPolicyAgent`, and override
    `build_networks`, `decide` and `objectives`.

    Args:
        network: A Keras model, which is trained in place. `None` makes one for the spaces.
        encoder: What reads each image in a default network: `"patches"`, `"nature"`, `"impala"`,
            or a function from an image's space, with its channels last, to a Keras layer. `None`
            is `"patches"` for a screen, and one convolution for a small grid.
        exploration: A strategy or a list of them; `[]` is none. `None` picks for the network.
        add_ons: Instances of `kn.agents.AddOn`, such as a bonus on rewards or an augmentation.
        augment: Whether to shift the screens of each batch at random, with a `RandomShift`.
            `"auto"` does not.
        mask_key: The entry of `info` or of the observation that holds the legal actions.
            `"auto"` uses `"action_mask"`, or else the environment's `action_masks()`, if there is
            one. `None` uses no mask.
        normalize_observations: `"auto"` lets every network learn in any units of the observation,
            and yours goes on taking it raw. With `True`, the agent standardises each `Box` before a
            network gets it. `False` scales nothing.
        normalize_rewards: `"auto"` does the same for the rewards. With `True`, your network gives
            returns divided by `return_scale`. What you pass to the agent and read from it keeps the
            environment's units.
        seed: Fixes default networks, environments, noise and sampling. `None` follows
            `keras.utils.set_random_seed`.
    """

    # These replace Keras's properties of the same names, which cannot hold "auto".
    steps_per_execution = _compile_option("steps_per_execution")
    jit_compile = _compile_option("jit_compile")
    run_eagerly = _compile_option("run_eagerly")
    overlap = _compile_option("overlap")
    #: Set for an agent whose network is recurrent.
    sequence_length: int | None = None
    #: The scale of the returns does not fall below it.
    min_return_scale: float | str = 0.0

    _family = Family()
    _constructor_call: ConstructorCall
    _compilation: Compilation

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in OPTION_NAMES:
            if name in vars(cls):
                raise TypeError(
                    f"`{name}` would have no effect as an attribute of the class {cls.__name__}. "
                    f"Pass it to `compile`, or assign `self.{name}` in the constructor."
                )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls, *args, **kwargs)
        # `load_weights` fills in the arguments that were left out of this call.
        vars(agent)["_constructor_call"] = ConstructorCall(cls, args, kwargs)
        # Keras's constructor already assigns some options.
        vars(agent)["_compilation"] = Compilation(CompileOptions())
        return agent

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        encoder: EncoderChoice = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        add_ons: Sequence[AddOn] | None = None,
        augment: bool | str = "auto",
        mask_key: str | None = "auto",
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Agents need the TensorFlow backend, not {keras.backend.backend()}: set "
                "KERAS_BACKEND=tensorflow. The layers of `kn.layers` work on every backend."
            )
        require_own_process()
        checks.keywords(type(self), kwargs)
        super().__init__(**kwargs)
        if not isinstance(network, keras.Model | None):
            raise TypeError(
                "`network` must be a Keras model or None; the environment goes to `fit`. "
                f"Received: {network!r}"
            )
        if not isinstance(mask_key, str | None):
            raise TypeError(f"`mask_key` must be a string or None. Received: {mask_key!r}")
        seed = checks.optional_integer("seed", seed, 0)

        self.steps_per_execution = "auto"
        self.optimizer: keras.Optimizer = None
        self.built = False
        self._progress = Progress()
        self._streams = Streams(fresh_seed() if seed is None else seed)
        self._run_lock = RunLock()
        self._additions: Additions | None = None
        self._parts: Parts | None = None
        self._settings = Settings(self._constructor_call)
        self.add_settings(
            network=network,
            encoder=checked_encoder(encoder, network),
            exploration=as_strategies(exploration),
            add_ons=checked_add_ons(add_ons),
            augment=checks.flag_or_auto("augment", augment),
            mask_key=mask_key,
            normalize_observations=checks.flag_or_auto(
                "normalize_observations", normalize_observations
            ),
            normalize_rewards=checks.flag_or_auto("normalize_rewards", normalize_rewards),
            seed=seed,
        )

    # Training.

    @checks.explaining(_NOT_FOR_FIT)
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
        workers: Ray | None = None,
        verbose: int | str = "auto",
        info_keys: Sequence[str] | None = None,
    ) -> keras.callbacks.History:
        """Trains for `steps` more transitions, from fresh episodes.

        Args:
            env: A Gymnasium id, an `Env`, a `VectorEnv`, a PettingZoo environment, or a function
                that makes one. In a game of several seats, a step is one seat's action.
            steps: Counted over all environments.
            num_envs: How many copies to make of an id or a function.
            steps_per_epoch: The steps between logs, 2,000 by default.
            validation_env: Evaluated after each epoch, for `val_episode_return`.
            validation_episodes: The episodes of each such evaluation, which are always the same.
            callbacks: Keras callbacks. They may also define `on_episode_end(episode, logs)`.
            workers: A `kn.distributed.Ray`, to collect in other processes.
            verbose: 0 is silent, 1 shows a progress bar, and 2 a line for each epoch.
            info_keys: Keys of the environment's `info` to log. Each log is the mean of the key's
                last value in each episode. `info["is_success"]` gives `success_rate` unasked.

        Raises:
            FloatingPointError: If a reward, an observation or the loss is not finite. The
                weights and the replay stay clean.
            ValueError: If the environment returns anything else that does not fit its spaces.
        """
        return _runs.fit(
            self,
            env=env,
            steps=steps,
            num_envs=num_envs,
            steps_per_epoch=steps_per_epoch,
            validation_env=validation_env,
            validation_episodes=validation_episodes,
            callbacks=callbacks,
            workers=workers,
            verbose=verbose,
            info_keys=info_keys,
        )

    def interact(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        num_envs: int | None = None,
        steps_per_epoch: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: int | str = "auto",
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        info_keys: Sequence[str] | None = None,
    ) -> Interaction:
        """Trains within a loop of your own, as `fit` would on the same steps.

        Args:
            observation_space, action_space: The Gymnasium spaces of one environment.
            num_envs: If given, every argument of `act` and `observe` is a batch of so many rows.
            steps_per_epoch, callbacks, verbose: As in `fit`.
            autoreset_mode: Required with `num_envs`. With `"NextStep"`, a `VectorEnv`'s default,
                the step after an episode's end only resets its row. With `"SameStep"` or
                `"Disabled"`, the next `act` gets the new episode's first observation.
            info_keys: As in `fit`. Pass each step's `info` to `observe`.

        Returns:
            What to call `act` and `observe` on. Use it in a `with` block, or `close` it.
        """
        return _runs.interact(
            self,
            observation_space=observation_space,
            action_space=action_space,
            num_envs=num_envs,
            steps_per_epoch=steps_per_epoch,
            callbacks=callbacks,
            verbose=verbose,
            info_keys=info_keys,
            autoreset_mode=autoreset_mode,
        )

    def fit_offline(self, data: Any, updates: int, **options: Any) -> keras.callbacks.History:
        """Only the DQN family and TD3 have it. See `OffPolicyAgent.fit_offline`."""
        raise ValueError(
            f"{type(self).__name__} cannot learn from logged data. DQN, Rainbow and PosteriorDQN "
            "can for discrete actions, and TD3 for a Box. `Imitation.fit(dataset=...)` copies "
            "a log of any actions, mixed ones too."
        )

    @checks.explaining(_NOT_FOR_COMPILE)
    def compile(
        self,
        optimizer: keras.Optimizer | str | None = None,
        *,
        steps_per_execution: int | str | None = None,
        jit_compile: bool | str | None = None,
        run_eagerly: bool | None = None,
        overlap: bool | str | None = None,
    ) -> None:
        """Sets how the agent learns. An agent that was not compiled compiles itself.

        What you leave out stays as it is. At first that is the agent's default optimizer,
        `run_eagerly=False`, and `"auto"` for the others.

        Args:
            optimizer: A Keras optimizer or its name.
            steps_per_execution: The number of updates in a burst; 1 is the textbook schedule.
                It changes neither the ratio of updates to steps nor when the target moves.
                An on-policy agent ignores it: its burst is a rollout's updates.
            jit_compile: Whether to use XLA. `"auto"` does where Keras allows it, and the network's
                ops suit it.
            run_eagerly: Runs without graphs, for debugging.
            overlap: Whether an agent with a replay learns on a second thread while it collects. Its
                policy then lags by one burst, and a seed still gives the same bits. `"auto"` does
                for bursts of 8 updates or more, if the policy runs in NumPy or the weights lie on
                a GPU. Bursts of 1 never do.
        """
        options = checked_options(steps_per_execution, jit_compile, run_eagerly, overlap)
        optimizer = keras.optimizers.get(optimizer)
        require_one_rate(optimizer)
        self._compilation.complete_burst()
        if optimizer is not None and optimizer is not self.optimizer:
            self.optimizer = optimizer
            self._compilation.chosen_optimizer = described(inner_optimizer(optimizer))
        elif self.optimizer is None:
            with beside(self.weights):
                self.optimizer = self.default_optimizer()
        for name, value in options.items():
            setattr(self, name, value)
        self._compilation.chosen_options |= frozenset(options)
        self.compiled = True
        self._build_optimizers()

    def build_for(
        self,
        env: Any = None,
        *,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> None:
        """Makes the networks for `env`, or for two Gymnasium spaces, and checks them.

        It resets `env`, to look for a mask. With spaces, there is one if `mask_key` names it or the
        observation holds it.
        """
        lacks_spaces = observation_space is None and action_space is None
        if env is None and observation_space is not None and action_space is not None:
            _runs.build_for_spaces(self, observation_space, action_space, has_masks=None)
        elif env is not None and lacks_spaces and not isinstance(env, gym.Space):
            with contextlib.closing(open_stepper(env)) as stepper:
                _runs.start_to_learn(self, stepper)
        else:
            raise ValueError("Pass `env`, or else both `observation_space=` and `action_space=`.")

    def train_on_batch(self, batch: Any) -> dict[str, float]:
        """Makes one update from a `kn.Transition`, or an on-policy agent's from a `kn.Rollout`."""
        self._run_lock.require_own_thread("train_on_batch")
        learner = self._ready_learner()
        burst = self._feed_for_user_batch().from_batch(batch)
        with uninterrupted():
            results = learner.update(burst)
            learner.probe()
        return {key: float(results[key].mean()) for key in learner.log_keys if len(results[key])}

    def compute_gradients(self, batch: Any) -> list[tf.Tensor]:
        """Returns the loss's gradient for each of `trainable_variables`, and applies nothing.

        A variable that several objectives train has a further entry at the end for each later one.
        """
        learner = self._ready_learner()
        burst = self._feed_for_user_batch().from_whole_batch(batch)
        return learner.compute_gradients(burst).values

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Makes one update from what `compute_gradients` returned."""
        self._run_lock.require_own_thread("apply_gradients")
        learner = self._ready_learner()
        with uninterrupted():
            learner.apply_gradients(gradients)
            learner.probe()

    # Using an agent.

    def act(self, observation: Any, *, explore: bool = False, action_mask: Any = None) -> Any:
        """Returns an action that the environment accepts, for one observation.

        Args:
            observation: As the environment gave it.
            explore: Whether to act as in training. Call `reset_state` at each new episode.
            action_mask: 1 for each legal action, as in `info["action_mask"]`.
        """
        actors = self._built_parts().user_actors
        return actors.act(observation, action_mask, explore, step=self._progress.schedule_step)

    def act_batch(
        self, observations: Any, *, explore: bool = False, action_mask: Any = None
    ) -> np.ndarray:
        """As `act`, for a batch of observations and of masks, as a `VectorEnv` gives them.

        Each row is an episode of its own, with its own noise and recurrent state. Several threads
        may make greedy calls at once, unless the agent is recurrent.
        """
        actors = self._built_parts().user_actors
        return actors.act_batch(
            observations, action_mask, explore, step=self._progress.schedule_step
        )

    def action_probabilities(self, observations: Any, *, action_mask: Any = None) -> np.ndarray:
        """Returns a stochastic policy's probability of each discrete action, for a batch.

        The result is `(B, A)`. For a `MultiDiscrete`, its entries' probabilities follow each other.
        For a `MultiBinary`, it has each entry's probability of 1.
        """
        return self._built_parts().user_actors.probabilities(observations, action_mask)

    def reset_state(self, rows: Any = None) -> None:
        """Starts new episodes for `act` and `act_batch`: a zero recurrent state, new held noise.

        Args:
            rows: Only these rows of `act_batch`, as indices or as a boolean for each row.
        """
        if self._parts is not None:
            self._parts.user_actors.reset(rows)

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
        """Plays episodes, and changes nothing about training.

        Args:
            env: As in `fit`.
            episodes: How many to play.
            seed: Episode `i` is reset with `seed + i`. `None` derives it from the agent's seed.
            explore: Whether to act as in training, with noise.
            max_episode_steps: An episode that has not ended by then is an error. `None` is a
                million steps, or the environment's registered limit if that is higher.
            callbacks: Keras callbacks, whose test hooks are called.
            verbose, info_keys: As in `fit`.
            opponent: Who has the other seats of a PettingZoo environment, while the agent takes
                each seat in turn: `"random"`, an agent, or a function from an observation to an
                action. With `None` the agent has them all.

        Returns:
            `episode_return`, `episode_return_std`, `episode_length`, and the list of `returns`.
            Also each of `info_keys`, and `success_rate` if the environment reports success. A game
            of several seats adds `seat_returns`, the agent's mean return in each seat.
        """
        return _runs.evaluate(
            self,
            env=env,
            episodes=episodes,
            seed=seed,
            explore=explore,
            max_episode_steps=max_episode_steps,
            opponent=opponent,
            callbacks=callbacks,
            verbose=verbose,
            info_keys=info_keys,
        )

    def evaluate_offline(self, data: Dataset, *, horizon: int | None = None) -> dict[str, Any]:
        """Estimates the greedy policy's return from a log, and changes nothing in the agent.

        Args:
            data: A `kn.Dataset` in time order. It should hold no rows that the agent has learned.
            horizon: The most steps that a return sums. `None` is the log's longest episode.

        Returns:
            `episode_return`, which is not discounted; `low` and `high`, its 95% interval;
            `logged_return`, what the log's own episodes earned; `method`; `horizon`; and
            `coverage`, the share of the log's states near which it has tried the policy's action.

        Raises:
            ValueError: If the log is too short, or does not show its episodes.
        """
        return _offline.evaluate_offline(self, data, horizon)

    def predict(self, observations: Any, batch_size: int = 1024, verbose: Any = None) -> Any:
        """Returns the network's clean outputs for a batch of raw observations.

        For DQN they are Q-values `(B, A)`, expected ones if it is distributional. A recurrent
        agent takes `(B, time, ...)`, and starts each sequence from a zero state.
        """
        policy = self._built_parts().policies.seeing(observations, mask=None, axes=1)
        batch_size = checks.integer("batch_size", batch_size)
        return policy.predict(observations, batch_size, self.to_predictions)

    def predict_on_batch(self, observations: Any) -> Any:
        """As `predict`."""
        return self.predict(observations)

    def policy_model(self) -> keras.Model:
        """Returns a copy of the greedy policy with no noise: raw observations in, actions out.

        A mask from `info` is a second input. A recurrent state is the last input and output.
        """
        return acting.policy_model(self._built_parts().policy)

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: Any = False,
        **kwargs: Any,
    ) -> None:
        """Writes `policy_model()` as `"tf_saved_model"`, `"litert"` or `"onnx"`.

        Before the file takes its path, it is run in its own runtime and compared with `act`.
        Further arguments go to Keras's `export`.
        """
        parts = self._built_parts()
        acting.export(
            policy=parts.policy,
            seen=parts.feed.seen_states(),
            path=filepath,
            format=format,
            verbose=verbose,
            options=kwargs,
        )

    def summary(self, *args: Any, print_fn: Any = None, **kwargs: Any) -> None:
        """Prints the network, the exploration, and how the agent acts and learns."""
        lines = Summary(self).describe()
        self.network.summary(*args, print_fn=print_fn, **kwargs)
        for label, text in lines.items():
            (print_fn or print)(f" {label}: {text}")

    @property
    def network(self) -> keras.Model:
        """The network that acts. A default one exists once the agent is built."""
        if self._additions is not None and "network" in self._additions.networks.online:
            return self._additions.networks.get("network").model
        return self._settings.values["network"]

    def get_network(self, name: str, target: bool = False) -> keras.Model:
        """Returns a network of a built agent, or its target."""
        if self.built or self._additions is None:  # Otherwise `build_networks` is asking.
            return self._built_parts().networks.get(name, target).model
        return self._additions.networks.get(name, target).model

    @property
    def exploration(self) -> list[Strategy] | None:
        """The strategies in use. Default ones exist once the agent is built."""
        strategies = self._settings.current("exploration")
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

    @property
    def stop_training(self) -> bool:
        """A callback sets it to end `fit`."""
        return self._progress.stopping

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self._progress.stopping = value

    @property
    def scales_rewards(self) -> bool:
        """Whether the agent is built, and `normalize_rewards` came out as on."""
        return self._parts is not None and self._parts.scaling.scales_rewards

    @property
    def known_spaces(self) -> Spaces | None:
        """The spaces that `build_networks` got, or `None` before that. Defaults may follow them."""
        return None if self._additions is None else self._additions.networks.spaces

    @property
    def return_scale(self) -> Any:
        """What a loss's rewards are divided by: a tensor within a trace, else a float."""
        if self._parts is None:
            return 1.0
        scale = self._parts.scaling.returns.scale
        return float(scale) if tf.executing_eagerly() else scale

    # Saving.

    def save(
        self, filepath: PathLike, overwrite: bool = True, *, include_replay: bool = True
    ) -> None:
        """Writes the whole agent to one `.keras` file, for `keras.saving.load_model`.

        The file replaces an earlier one in a single step, so a crash leaves that one whole.

        Args:
            filepath: A path that ends in `.keras`.
            overwrite: Whether an existing file may be replaced.
            include_replay: Without its replay the file is small, and the agent warms up again.
        """
        _saving.save(self, filepath, overwrite, include_replay)

    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, include_replay: bool = True
    ) -> None:
        """As `save`, but to a `.weights.h5` file, for the `load_weights` of a like agent."""
        _saving.save_weights(self, filepath, overwrite, include_replay)

    def load_weights(self, filepath: PathLike, *, include_replay: bool = True) -> None:
        """Takes the whole state from a `.weights.h5` or `.keras` file, and builds if need be.

        What you passed to the constructor or to `compile` stays. What you left out takes the file's
        value.

        Args:
            filepath: The file.
            include_replay: Without it the agent starts with an empty replay, and warms up again.

        Raises:
            ValueError: If the file is damaged, foreign, newer or of another shape, or if its
                replay or its optimizer would be lost. The agent is then as it was.
        """
        include_replay = checks.truth("include_replay", include_replay)
        contents = saving.read_agent(filepath)
        if not include_replay:
            contents["state"] = without_replay(contents["state"])
        _loading.load(self, contents, label=str(filepath), compile_config=contents["compile"])

    def get_weights(self) -> list[np.ndarray]:
        """Returns the weights of the networks and of the normalisation, and no other state."""
        self._built_parts()
        return super().get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        """Takes what `get_weights` returned."""
        parts = self._built_parts()
        super().set_weights(weights)
        if self._compilation.optimizers is not None:
            self._compilation.optimizers.follow_weights()
        parts.follow_new_weights(self._compilation.learner)

    def get_state(self) -> dict[str, Any]:
        """Returns all that training changes, as nested dicts and lists of JSON values and arrays.

        A subclass with more to save adds its own keys, here and in `set_state`.
        """
        return self._state().get(copy=True)

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self._run_lock.require_between_episodes("set_state")
        self._state().set(state)
        self._built_parts().follow_new_weights(self._compilation.learner)

    # What an algorithm defines.

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        """Override it to call `add_network` for each network. The one named "network" acts.

        Args:
            spaces: Has the Gymnasium spaces `observation_space` and `actions.space`, and
                `actions.size`, `actions.discrete` and `actions.continuous`.
            builder: Makes the layers of default networks.
        """
        raise NotImplementedError("`Agent` has no algorithm. Use or subclass one, such as `DQN`.")

    def decide(self, outputs: Any, mask: Tensor | None) -> dict[str, Tensor]:
        """Override it to return the greedy `"action"`, and whatever strategies need.

        Discrete actions count from 0, and [-1, 1] spans each finite range of continuous ones.
        It also becomes part of an export, so use `keras.ops` and `kn.losses` alone.

        Args:
            outputs: The acting network's, for a batch.
            mask: The legal actions `(B, A)`, or `None`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `decide(outputs, mask)`.")

    def objectives(self) -> list[Objective]:
        """Override it to list what an update minimises."""
        raise NotImplementedError(f"{type(self).__name__} must define `objectives()`.")

    def default_settings(self) -> dict[str, Any]:
        """Returns what `"auto"` means, for the settings that follow from the spaces."""
        return {}

    def default_exploration(self) -> list[Strategy]:
        """Returns what `exploration=None` means. `LayerNoise` counts only with noisy layers."""
        return []

    def default_optimizer(self) -> keras.Optimizer:
        """Returns the optimizer of an agent that was given none."""
        return keras.optimizers.Adam(1e-3)

    def make_sampler(self) -> Strategy | None:
        """Override it for a stochastic policy: the strategy runs before those of `exploration`."""
        return None

    def to_predictions(self, outputs: Any) -> Any:
        """Returns what `predict` shows of the acting network's outputs."""
        return outputs

    def scale_outputs(self, outputs: Any, scale: Tensor) -> Any:
        """Returns the acting network's outputs, with any that estimate returns times `scale`."""
        return outputs

    def after_updates(self, results: dict[str, np.ndarray]) -> None:
        """Called outside the graph after each burst, with a row of each result for each update."""

    # What an algorithm calls.

    def add_settings(self, **settings: Any) -> None:
        """Records constructor arguments, to be saved, logged, and read as read-only attributes."""
        self._settings.values.update(settings)
        self._settings.show_on(self)

    def resolve_setting(self, name: str, make_default: Callable[[], Any]) -> Any:
        """Returns the setting `name`, or for `None` a default, which its attribute then shows.

        The default is saved with the agent, so a file keeps it whatever later code would make.
        """
        saved = self._additions.saved if self._additions is not None else None
        value = self._settings.resolve(name, make_default, saved)
        self._settings.show_on(self)
        return value

    def add_network(
        self,
        name: str,
        model: keras.layers.Layer,
        *,
        target: Target | None = None,
        inputs: Sequence[Sequence[int]] | None = (),
        index_samples: int | None = None,
        estimates_returns: bool = False,
    ) -> Any:
        """Adds a network, within `build_networks`. It is built, saved, and sent to workers.

        Args:
            name: What `Step` and `Objective` know it by.
            model: A Keras model of the observation, or of `[observation, *inputs]`.
            target: Gives it a target network.
            inputs: The shape of one row of each further input, such as `[(action_size,)]`. `None`
                is for a built layer or model that takes no observation, which `Step.call` runs.
            index_samples: For a `PosteriorHead`, the indices that each pass of an update evaluates.
            estimates_returns: Whether its one output is a return, as a critic's is. A user's model
                then gives it in the environment's units. The acting network has `scale_outputs`.

        Returns:
            Its outputs for two made-up observations, for you to check.
        """
        if self.built or self._additions is None:
            raise ValueError("Call `add_network` within `build_networks`.")
        if name == "network" and inputs not in ((), []):
            raise ValueError(f"The acting network takes the observation alone. Received: {inputs=}")
        has_rnn = isinstance(model, keras.Model) and any(
            isinstance(layer, keras.layers.RNN) for layer in model.layers
        )
        recurrent = self.sequence_length is not None and (name == "network" or has_rnn)
        if recurrent and self._additions.saved is None:
            require_no_keras_mask(model)
        added = self._additions.networks.add(name, model, target, inputs, recurrent, index_samples)
        if estimates_returns:
            self._additions.networks.value_names.append(name)
        return added.example_outputs

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """As Keras's. A weight that `build_networks` adds belongs to that build alone."""
        variable = super().add_weight(*args, **kwargs)
        if not self.built and self._additions is not None:
            self._additions.variables.append(variable)
        return variable

    # What Keras calls.

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("_settings")
        if settings is None:  # The constructor is still running.
            super().__setattr__(name, value)
            return
        if name in settings.values:
            raise AttributeError(f"`{name}` is read-only. Pass it when you make the agent.")
        is_layer = isinstance(value, keras.layers.Layer)
        if is_layer and not self.built and self._additions is not None:
            self._additions.layers.append(value)
            object.__setattr__(self, name, value)
        elif name.startswith("_") and not (is_layer or isinstance(value, keras.Variable)):
            object.__setattr__(self, name, value)  # Keras would wrap each list and dict.
        else:
            super().__setattr__(name, value)

    @property
    def layers(self) -> list[keras.layers.Layer]:
        if self._additions is None:
            return super().layers
        return unique(self._additions.networks.models, super().layers, self._additions.layers)

    @property
    def trainable(self) -> bool:
        return super().trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Model.trainable.fset(self, value)
        if self._additions is not None:
            for layer in self._additions.layers:
                layer.trainable = value

    @property
    def weights(self) -> list[keras.Variable]:
        if self._additions is None:
            return super().weights
        models = self._additions.networks.models
        return unique(
            *(model.weights for model in models), super().weights, self._additions.layer_weights()
        )

    @property
    def variables(self) -> list[keras.Variable]:
        if self._additions is None:
            return super().variables
        in_networks = [model.variables for model in self._additions.networks.models]
        in_attributes = [layer.variables for layer in self._additions.layers]
        return unique(*in_networks, super().variables, *in_attributes)

    def build(self, input_shape: Any) -> None:
        raise TypeError("An agent is built for an environment: call `build_for(env)`.")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("An agent is not called. Use `act`, `predict` or `agent.network`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call()

    def get_config(self) -> dict[str, Any]:
        return self._settings.config() | {
            "format_version": saving.FORMAT_VERSION,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        require_own_process()
        config = dict(saving.migrate_config(config))
        del config["format_version"]
        return cls(**arguments_from_config(config))

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return serialize({name: getattr(self, name) for name in ("optimizer", *OPTION_NAMES)})

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**configs.deserialize(saving.migrate_compile_config(config)))
        self._compilation.chosen_optimizer = None
        self._compilation.chosen_options = frozenset()

    def get_build_config(self) -> dict[str, Any]:
        if self._parts is None:
            return {}
        optimizers = self._compilation.optimizers_of(self.optimizer)
        coverage = {} if optimizers is None else optimizers.coverage(self.variables)
        return self._parts.config(self._settings) | {"optimized": coverage}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not config:
            return
        config = saving.migrate_build_config(config)
        spaces = Spaces.from_config(config["spaces"])
        self._compilation.saved_coverage = config["optimized"]
        if self.built:
            self._built_parts().policies.of(spaces)  # It refuses other spaces.
        else:
            self._build(spaces, saved=config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        _saving.save_as_variable(self, store)

    def load_own_variables(self, store: Any) -> None:
        contents = saving.embedded(store)
        if contents is None:
            _bare_weights.rebuild_for_agent_file(self, store)
            super().load_own_variables(store)
        else:
            _loading.load(self, contents, label="the file", compile_config=None)

    def save_assets(self, dir_path: str) -> None:
        _saving.save_as_asset(self, dir_path)

    def load_assets(self, dir_path: str) -> None:
        if self.built:  # Keras has compiled it by now, unless it was told not to.
            path = Path(dir_path or "", saving.ASSET)
            _loading.load(self, saving.read_agent(path), label=str(path), compile_config=None)

    # The wiring. A base class of algorithms defines the first method, and for `fit` the second.

    def _make_feed(
        self, networks: Networks, scaling: Scaling, policies: Policies, strategies: list[Strategy]
    ) -> Feed:
        raise NotImplementedError("Subclass `OffPolicyAgent` or `OnPolicyAgent`, not `Agent`.")

    def _remote_source(self, job: Job) -> Source:
        raise NotImplementedError

    def _built_parts(self) -> Parts:
        """Returns the parts, once no burst is running and the snapshot is sure to be fresh."""
        require_own_process()
        if self._parts is None:
            raise ValueError(_NOT_BUILT)
        self._compilation.wait()
        self._parts.networks.version.advance()  # The user may have assigned a weight meanwhile.
        if saving.has_new_layers(self._parts.policy.network.model):
            self._parts.forget_traces(self._compilation.learner)
        return self._parts

    def _policy_for(self, spaces: Spaces) -> Policy:
        """Returns the policy for an environment's spaces, and builds the agent if need be."""
        if self._parts is None:
            self._build(spaces, saved=None)
        elif only_adds_mask(self._parts.spaces, spaces) or only_adds_goals(
            self._parts.spaces, spaces
        ):
            has_data = self.env_steps or self.updates or len(getattr(self, "replay", ()))
            if not has_data and self._progress.fit_end is None:
                self._rebuild(spaces)
        return self._built_parts().policies.of(spaces)

    def _build(self, spaces: Spaces, saved: BuildConfig | None) -> None:
        """Builds an unbuilt agent: a new one, or one that a file has `saved`."""
        claim_process()
        with compiling(), self._undone_on_error():
            has_default_optimizer = saved is None and self._compilation.has_default_optimizer(self)
            self._settings = self._settings.copy()
            self._additions = Additions(empty_networks(spaces, self._settings), saved)
            self._settings.fill_in(self.default_settings())
            self._settings.show_on(self)
            with tf.device(choose_device(spaces, self._settings)):
                self._parts = build(
                    self,
                    family=self._family,
                    make_feed=self._make_feed,
                    additions=self._additions,
                    settings=self._settings,
                    streams=self._streams,
                    options=self._compilation.options,
                )
            self.built = True
            # `compile` may have chosen it before the spaces were known.
            if has_default_optimizer and not self._compilation.has_default_optimizer(self):
                self.optimizer = self.default_optimizer()
            _bare_weights.watch_networks(self)
            self._compilation.options.check_xla([self, *self._parts.networks.models])
            self._build_optimizers()

    def _unbuild(self) -> None:
        assert self._additions is not None
        swap_variables(self, old=self._additions.variables, new=[])
        self._additions = None
        self._parts = None
        self._compilation.learner = None
        self.built = False

    def _rebuild(self, spaces: Spaces) -> None:
        """Builds an untrained agent again, and keeps its weights."""
        weights = self.get_weights()
        variables = self.variables
        was_compiled = self.compiled
        with self._undone_on_error():
            self.compiled = False
            self._unbuild()
            self._settings = self._settings.copy()
            self._settings.resolved.pop("replay", None)  # It is empty, and follows from the spaces.
            self._build(spaces, saved=None)
            # Default networks are kept, but `build_networks` may have made others anew.
            if was_compiled and set(map(id, variables)) != set(map(id, self.variables)):
                self.optimizer = unbuilt_copy(self.optimizer)
            self.compiled = was_compiled
            self._build_optimizers()
            self.set_weights(weights)

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Leaves the agent as it was if a build or a load fails."""
        before = self._additions
        with attributes_restored_on_error(self, self._compilation, self._compilation.options):
            try:
                yield
            except BaseException:
                if self._additions is not before:
                    swap_variables(
                        self,
                        old=self._additions.variables if self._additions else [],
                        new=before.variables if before else [],
                    )
                raise

    def _build_optimizers(self) -> None:
        if self._parts is not None and self.compiled:
            objectives = self._run_lock.objectives or self.objectives
            self._compilation.build_optimizers(self, self._parts, objectives)

    def _ready_learner(self) -> Learner:
        """Compiles the agent if need be."""
        parts = self._built_parts()
        if not self.compiled:
            self.compile()
        return self._compilation.ready_learner(
            self,
            parts=parts,
            objectives=self._run_lock.objectives or self.objectives,
            progress=self._progress,
            rng=self._streams.learn,
        )

    def _feed_for_user_batch(self) -> Feed:
        """Refuses a loop of the user's own in which the exploration would never change."""
        parts = self._built_parts()
        if parts.user_actors.have_explored:
            require_moving(parts.strategies, self.env_steps, parts.feed.keeps_states())
        return parts.feed

    def _state(self) -> TrainingState:
        parts = self._built_parts()
        self._compilation.complete_burst()
        optimizer = None
        if self.compiled:
            owner = self._compilation.optimizers_of(self.optimizer) or self.optimizer
            optimizer = OptimizerState(type(self.optimizer).__name__, owner.variables)
        return TrainingState(
            counters=Counters(self._progress, self._streams),
            variables=self.variables,
            strategies=parts.strategies,
            optimizer=optimizer,
            feed=parts.feed,
            scaling=parts.scaling,
            average=parts.average,
            league=parts.league,
        )
