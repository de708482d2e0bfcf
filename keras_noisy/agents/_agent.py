"""The base of every agent: its settings, the wiring of its parts, and the methods users call."""

import contextlib
import functools
import threading
import uuid
import warnings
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
from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy._common.seeds import fresh_seed, seed_stream
from keras_noisy.acting import Actor, Collector, ExternalCollector, Policy, Servers, Source
from keras_noisy.agents import _saving
from keras_noisy.agents._arguments import Arguments, other_settings
from keras_noisy.agents._overview import Overview
from keras_noisy.agents._state import Counters, TrainingState, with_replay_if
from keras_noisy.distributed import Job, Ray, Replica, require_ray
from keras_noisy.envs import MASK, Spaces, Stepper, View, open_stepper
from keras_noisy.exploration import Strategy, as_strategies, require_moving
from keras_noisy.feeds import Feed, GivenSteps
from keras_noisy.layers import layers_by_path, refresh_statistics
from keras_noisy.learning import (
    Learner,
    Objective,
    Optimizers,
    inner_optimizer,
    rate_in_effect,
    require_one_rate,
    unbuilt_copy,
)
from keras_noisy.networks import (
    Builder,
    Networks,
    Normalizer,
    Target,
    require_no_keras_mask,
)
from keras_noisy.runtime import (
    CompileOptions,
    Snapshot,
    claim_process,
    compiling,
    keras_allows_xla,
    require_own_process,
    uninterrupted,
)
from keras_noisy.training import (
    Budget,
    Callbacks,
    Interaction,
    OpenBudget,
    Progress,
    RunLock,
    Started,
    Streams,
    resets_at_next_step,
    run_through,
    training,
)

Tensor = Any

_STEPS_PER_EPOCH = 2000
_OPTIMIZED = "optimized"
# What `compile` sets beside the optimizer, with the values of a new agent.
_COMPILE_OPTIONS = {
    "steps_per_execution": "auto",
    "jit_compile": "auto",
    "run_eagerly": False,
    "overlap": "auto",
}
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
_PLAIN = bool | int | float | str | None


def _compile_option(name: str) -> Any:
    """Returns a property that shows one field of an agent's `CompileOptions`."""
    return property(
        lambda agent: getattr(agent._options, name),
        lambda agent, value: setattr(agent._options, name, value),
    )


class Agent(keras.Model):
    """What all agents share: `fit`, `evaluate`, `act`, saving and export.

    To write an algorithm, subclass `OffPolicyAgent` or `OnPolicyAgent`, and override
    `build_networks`, `decide` and `objectives`.

    Args:
        network: A Keras model, which is trained in place. `None` makes one for the spaces.
        exploration: A strategy or a list of them; `[]` is none. `None` picks for the network.
        mask_key: The entry of `info` or of the observation that holds the legal actions.
            `"auto"` uses `"action_mask"`, or else the environment's `action_masks()`, if there is
            one. `None` uses no mask.
        normalize_observations: Whether to standardise `Box` observations by running statistics.
            With `"auto"` a default network does so itself, and yours gets them raw.
        normalize_rewards: Whether to learn from rewards divided by a running scale of the returns.
            `"auto"` does with a default network. What you pass and read keeps its units.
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

    _is_on_policy = False
    _allows_dead_ends = False
    _learns_from_rewards = True
    _arguments: Arguments
    _options: CompileOptions
    _networks: Networks
    _policy: Policy
    _feed: Feed
    _traced_with: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls, *args, **kwargs)
        # `load_weights` fills in the arguments that were left out.
        object.__setattr__(agent, "_arguments", Arguments(cls, args, kwargs))
        object.__setattr__(agent, "_options", CompileOptions())
        return agent

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        exploration: Strategy | Sequence[Strategy] | None = None,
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
        self._settings: dict[str, Any] = {}
        self._resolved: dict[str, Any] = {}
        self._saved_build: dict[str, Any] = {}
        self._models: list[keras.layers.Layer] = []
        self._strategies: list[Strategy] = []
        self._progress, self._streams = Progress(), Streams(fresh_seed() if seed is None else seed)
        # Logs tell runs apart by it. It is saved, and no seed decides it.
        self._run_id = uuid.uuid4().hex
        self._optimizers: Optimizers | None = None
        self._learner: Learner | None = None
        self._servers = Servers(self._user_actor)
        self._optimized: dict[str, list[int]] = {}
        self._runs = RunLock()
        # The config of the optimizer when the user passed it. `None` if the agent or a file did.
        self._chosen_optimizer: dict[str, Any] | None = None
        # Returns the position on the x-axis of the curves.
        self._log_step: Callable[[], int] = Budget(self._progress, 1, 1).log_step
        self._saves_assets, self._copies_state = True, True
        self.steps_per_execution = "auto"
        self.optimizer: Any = None
        self.built = False
        self.add_settings(
            network=network,
            exploration=as_strategies(exploration),
            mask_key=mask_key,
            normalize_observations=checks.flag_or_auto(
                "normalize_observations", normalize_observations
            ),
            normalize_rewards=checks.flag_or_auto("normalize_rewards", normalize_rewards),
            seed=seed,
        )
        self._base_attributes = set(vars(self))

    # What an algorithm defines.

    def build_networks(self, spaces: Any, builder: Builder) -> None:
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
        self._settings.update(settings)
        self._show(settings)

    def resolve_setting(self, name: str, make_default: Callable[[], Any]) -> Any:
        """Returns the setting `name`, or for `None` a default, which its attribute then shows.

        The default is saved with the agent, so a file keeps it whatever later code would make.
        """
        value = self._settings[name]
        if value is None and name in self._resolved:
            value = self._resolved[name]
        elif value is None and name in (saved := self._saved_build.get("defaults", {})):
            value = configs.deserialize(saved[name])
        elif value is None:
            value = make_default()
        if self._settings[name] is None or not isinstance(value, keras.Model):
            self._resolved[name] = value
            self._show({name: value})
        return value

    def add_network(
        self,
        name: str,
        model: keras.layers.Layer,
        *,
        target: Target | None = None,
        inputs: Sequence[Sequence[int]] | None = (),
        index_samples: int | None = None,
    ) -> Any:
        """Adds a network, within `build_networks`. It is built, saved, and sent to workers.

        Args:
            name: What `Step` and `Objective` know it by.
            model: A Keras model of the observation, or of `[observation, *inputs]`.
            target: Gives it a target network.
            inputs: The shape of one row of each further input, such as `[(action_size,)]`. `None`
                is for a built layer or model that takes no observation, which `Step.call` runs.
            index_samples: For a `PosteriorHead`, the indices that each pass of an update evaluates.

        Returns:
            Its outputs for two made-up observations, for you to check.
        """
        if self.built or "_networks" not in vars(self):
            raise ValueError("Call `add_network` within `build_networks`.")
        if name == "network" and inputs not in ((), []):
            raise ValueError(f"The acting network takes the observation alone. Received: {inputs=}")
        has_rnn = isinstance(model, keras.Model) and any(
            isinstance(layer, keras.layers.RNN) for layer in model.layers
        )
        recurrent = self.sequence_length is not None and (name == "network" or has_rnn)
        if recurrent and not self._saved_build:
            require_no_keras_mask(model)
        added = self._networks.add(name, model, target, inputs, recurrent, index_samples)
        return added.example_outputs

    def get_network(self, name: str, target: bool = False) -> keras.Model:
        """Returns a network of a built agent, or its target."""
        self._require_built(partly=True)
        return self._networks.get(name, target).model

    @property
    def scales_rewards(self) -> bool:
        """Whether the agent is built, and `normalize_rewards` came out as on."""
        return self.built and bool(self._networks.statistics.returns)

    @property
    def return_scale(self) -> Any:
        """What a loss's rewards are divided by: a tensor within a trace, else a float."""
        scale = self._networks.statistics.return_scale() if self.built else 1.0
        return float(scale) if tf.executing_eagerly() else scale

    # What users call.

    @property
    def network(self) -> keras.Model:
        """The network that acts. A default one exists once the agent is built."""
        added = self._networks.online if self._models else {}
        return added["network"].model if "network" in added else self._settings["network"]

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

    @property
    def stop_training(self) -> bool:
        """A callback sets it to end `fit`."""
        return self._progress.stopping

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self._progress.stopping = value

    @checks.explaining(_NOT_FOR_COMPILE)
    def compile(
        self,
        optimizer: Any = None,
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
                for bursts of 8 updates or more, if the policy runs in NumPy. Bursts of 1 never do.
        """
        options: dict[str, Any] = {}
        if steps_per_execution is not None:
            options["steps_per_execution"] = checks.choice_or_integer(
                "steps_per_execution", steps_per_execution, ("auto",)
            )
        if jit_compile is not None:
            options["jit_compile"] = checks.flag_or_auto("jit_compile", jit_compile)
        if run_eagerly is not None:
            options["run_eagerly"] = checks.flag("run_eagerly", run_eagerly)
        if overlap is not None:
            options["overlap"] = checks.flag_or_auto("overlap", overlap)
        optimizer = keras.optimizers.get(optimizer)
        require_one_rate(optimizer)
        self._settle()
        if optimizer is not None and optimizer is not self.optimizer:
            self.optimizer = optimizer
            self._chosen_optimizer = _saving.described(inner_optimizer(optimizer))
        elif self.optimizer is None:
            self.optimizer = self.default_optimizer()
        for name, value in options.items():
            setattr(self, name, value)
        self.compiled = True
        self._build_optimizers()

    def build_for(
        self, env: Any = None, *, observation_space: Any = None, action_space: Any = None
    ) -> None:
        """Makes the networks for `env`, or for two Gymnasium spaces, and checks them.

        It resets `env`, to look for a mask. With spaces, there is one if `mask_key` names it or the
        observation holds it.
        """
        given = [x is not None for x in (env, observation_space, action_space)]
        if given not in ([True, False, False], [False, True, True]) or isinstance(env, gym.Space):
            raise ValueError("Pass `env`, or else both `observation_space=` and `action_space=`.")
        if env is None:
            self._spaces_for(observation_space, action_space, None)
            return
        with contextlib.closing(open_stepper(env)) as stepper:
            self._start(stepper)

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
    ) -> keras.callbacks.History:
        """Trains for `steps` more transitions, from fresh episodes.

        Args:
            env: A Gymnasium id, an `Env`, a `VectorEnv`, or a function that makes an `Env`.
            steps: Counted over all environments.
            num_envs: How many copies to make of an id or a function.
            steps_per_epoch: The steps between logs, 2,000 by default.
            validation_env: Evaluated after each epoch, for `val_episode_return`.
            validation_episodes: The episodes of each such evaluation, which are always the same.
            callbacks: Keras callbacks. They may also define `on_episode_end(episode, logs)`.
            workers: A `kn.distributed.Ray`, to collect in other processes.
            verbose: 0 is silent, 1 shows a progress bar, and 2 a line for each epoch.

        Raises:
            FloatingPointError: If a reward, an observation or the loss is not finite. The
                weights and the replay stay clean.
            ValueError: If the environment returns anything else that does not fit its spaces.
        """
        steps = checks.integer("steps", steps)
        per_epoch = checks.optional_integer("steps_per_epoch", steps_per_epoch) or _STEPS_PER_EPOCH
        require_ray(workers)
        with self._runs.open("fit"), contextlib.ExitStack() as opened:
            stepper = opened.enter_context(contextlib.closing(open_stepper(env, num_envs)))
            self._start(stepper)
            validate, thresholds = self._validation(validation_env, validation_episodes, opened)
            thresholds["episode_return"] = stepper.reward_threshold

            def open_source() -> Source:
                # Restoring a backup rebuilds the agent, which gives it new spaces.
                if stepper.spaces is not self._policy.spaces:
                    stepper.use(self._policy_on(stepper).spaces)
                self._networks.statistics.start(stepper.view)
                if workers is None:
                    return self._collector(stepper, self._streams.explore)
                seed, end = self._streams.seed_for("envs", self.env_steps), self._progress.fit_end
                return self._remote_source(Job(workers, self._replica(), stepper, seed, end or 0))

            self._warn_if_greedy()
            budget = Budget(self._progress, steps, per_epoch)
            params = {
                "reward_thresholds": thresholds,
                "env": stepper.name,
                "task": {"environment": stepper.describe()},
            }
            return self._train(open_source, budget, params, callbacks, verbose, validate=validate)

    def interact(
        self,
        observation_space: Any,
        action_space: Any,
        num_envs: int | None = None,
        steps_per_epoch: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: int | str = "auto",
        *,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> Interaction:
        """Trains within a loop of your own, as `fit` would on the same steps.

        Args:
            observation_space, action_space: The Gymnasium spaces of one environment.
            num_envs: If given, every argument of `act` and `observe` is a batch of so many rows.
            steps_per_epoch, callbacks, verbose: As in `fit`.
            autoreset_mode: Required with `num_envs`. With `"NextStep"`, a `VectorEnv`'s default,
                the step after an episode's end only resets its row. With `"SameStep"` or
                `"Disabled"`, the next `act` gets the new episode's first observation.

        Returns:
            What to call `act` and `observe` on. Use it in a `with` block, or `close` it.
        """
        num_envs = checks.optional_integer("num_envs", num_envs)
        per_epoch = checks.optional_integer("steps_per_epoch", steps_per_epoch) or _STEPS_PER_EPOCH
        resets_next = resets_at_next_step(autoreset_mode, num_envs)
        self._runs.require_idle("interact")
        self._spaces_for(observation_space, action_space, None)
        self._warn_if_greedy()
        budget, sources = OpenBudget(self._progress, per_epoch), []
        hooks, bar = self._watchers(budget, {"reward_thresholds": {}}, callbacks, verbose)

        def start(view: View) -> Started:
            def open_source() -> ExternalCollector:
                self._networks.statistics.start(view)
                actor = self._actor(self._policy, num_envs or 1, self._streams.explore)
                sources.append(ExternalCollector(actor, self._is_on_policy))
                return sources[0]

            loop = training(
                open_source,
                self._ready_learner,
                self._progress,
                hooks,
                budget,
                bar,
                self._common_logs,
            )
            return Started(loop, lambda: sources[0], budget)

        find_spaces = functools.partial(self._spaces_for, observation_space, action_space)
        return Interaction(
            find_spaces=find_spaces,
            start=start,
            progress=self._progress,
            history=hooks.history,
            num_envs=num_envs,
            resets_next=resets_next,
            is_on_policy=self._is_on_policy,
            run=self._runs.open("interact"),
        )

    def fit_offline(self, data: Any, updates: int, **options: Any) -> keras.callbacks.History:
        """Only the DQN family and TD3 have it. See `OffPolicyAgent.fit_offline`."""
        raise ValueError(
            f"{type(self).__name__} cannot learn from logged data. DQN, Rainbow and PosteriorDQN "
            "can for Discrete actions, and TD3 for a Box; `Imitation.fit(dataset=...)` copies it."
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
            verbose: As in `fit`.

        Returns:
            `episode_return`, `episode_return_std`, `episode_length`, and the list of `returns`.
        """
        episodes = checks.integer("episodes", episodes)
        limit = checks.optional_integer("max_episode_steps", max_episode_steps)
        seed = checks.optional_integer("seed", seed, 0)
        with contextlib.closing(open_stepper(env)) as stepper:
            options = stepper, seed, checks.truth("explore", explore), episodes, limit, verbose
            hooks = self._callbacks(callbacks, {"epochs": 1, "verbose": verbose})
            return hooks.test(lambda: self._play(*options))

    def act(self, observation: Any, *, explore: bool = False, action_mask: Any = None) -> Any:
        """Returns an action that the environment accepts, for one observation.

        Args:
            observation: As the environment gave it.
            explore: Whether to act as in training. Call `reset_state` at each new episode.
            action_mask: 1 for each legal action, as in `info["action_mask"]`.
        """
        actions, chosen = self._act(observation, action_mask, explore, single=True)
        return actions.to_list(chosen)[0]

    def act_batch(
        self, observations: Any, *, explore: bool = False, action_mask: Any = None
    ) -> np.ndarray:
        """As `act`, for a batch of observations and of masks, as a `VectorEnv` gives them.

        Each row is an episode of its own, with its own noise and recurrent state. Several threads
        may make greedy calls at once, unless the agent is recurrent.
        """
        actions, chosen = self._act(observations, action_mask, explore, single=False)
        return actions.to_env(chosen)

    def action_probabilities(self, observations: Any, *, action_mask: Any = None) -> np.ndarray:
        """Returns a stochastic policy's probability of each discrete action, for a batch.

        The result is `(B, A)`. For a `MultiDiscrete`, its entries' probabilities follow each other.
        For a `MultiBinary`, it has each entry's probability of 1.
        """
        self._require_built()
        policy = self._policy_seeing(observations, action_mask, axes=1)
        if "logits" not in policy.names:
            raise ValueError(
                f"This {type(self).__name__} has no probabilities of discrete actions, as PPO, "
                "ActorCritic and Imitation do. `predict` gives its values or its mean actions."
            )
        if policy.recurrent:
            raise ValueError(
                "`action_probabilities` does not support recurrent agents. `predict` takes whole "
                "sequences and gives their logits, with no mask applied."
            )
        return policy.probabilities(policy.spaces.checked_to_act(observations, action_mask, False))

    def reset_state(self, rows: Any = None) -> None:
        """Starts new episodes for `act` and `act_batch`: a zero recurrent state, new held noise.

        Args:
            rows: Only these rows of `act_batch`, as indices or as a boolean for each row.
        """
        self._servers.reset(rows)

    def predict(self, observations: Any, batch_size: int = 1024, verbose: Any = None) -> Any:
        """Returns the network's clean outputs for a batch of raw observations.

        For DQN they are Q-values `(B, A)`, expected ones if it is distributional. A recurrent
        agent takes `(B, time, ...)`, and starts each sequence from a zero state.
        """
        self._require_built()
        policy = self._policy_seeing(observations, None, axes=1)
        batch_size = checks.integer("batch_size", batch_size)
        return policy.predict(observations, batch_size, self.to_predictions)

    def predict_on_batch(self, observations: Any) -> Any:
        """As `predict`."""
        return self.predict(observations)

    def summary(self, *args: Any, print_fn: Any = None, **kwargs: Any) -> None:
        """Prints the network, the exploration, and how the agent acts and learns."""
        self._require_built()
        self.network.summary(*args, print_fn=print_fn, **kwargs)
        for label, text in overview_of(self).describe().items():
            (print_fn or print)(f" {label}: {text}")

    def train_on_batch(self, batch: Any) -> dict[str, float]:
        """Makes one update from a `kn.Transition`, or an on-policy agent's from a `kn.Rollout`."""
        self._runs.require_own_thread("train_on_batch")
        learner = self._ready_learner()
        self._require_moving_strategies()
        burst = self._feed.from_batch(batch)
        with uninterrupted():
            results = learner.update(burst)
            self._feed.after_batch()
            learner.probe()
        return {k: float(results[k].mean()) for k in learner.log_keys if len(results[k])}

    def compute_gradients(self, batch: Any) -> list[tf.Tensor]:
        """Returns the loss's gradient for each of `trainable_variables`, and applies nothing.

        A variable that several objectives train has a further entry at the end for each later one.
        """
        learner = self._ready_learner()
        self._require_moving_strategies()
        return learner.compute_gradients(self._feed.from_whole_batch(batch)).values

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Makes one update from what `compute_gradients` returned."""
        self._runs.require_own_thread("apply_gradients")
        learner = self._ready_learner()
        with uninterrupted():
            learner.apply_gradients(gradients)
            self._feed.after_batch()
            learner.probe()

    def policy_model(self) -> keras.Model:
        """Returns a copy of the greedy policy with no noise: raw observations in, actions out.

        A mask from `info` is a second input. A recurrent state is the last input and output.
        """
        self._require_built()
        return acting.policy_model(self._policy)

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
        self._require_built()
        acting.export(
            policy=self._policy,
            seen=self._feed.seen_states(),
            path=filepath,
            format=format,
            verbose=verbose,
            options=kwargs,
        )

    # Saving.

    def get_weights(self) -> list[np.ndarray]:
        """Returns the weights of the networks and of the normalisation, and no other state."""
        self._require_built()
        return super().get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        """Takes what `get_weights` returned."""
        self._require_built()
        super().set_weights(weights)
        if self._optimizers is not None:
            self._optimizers.follow_weights()
        self._weights_replaced()

    def get_state(self) -> dict[str, Any]:
        """Returns all that training changes, as nested dicts and lists of JSON values and arrays.

        A subclass with more to save adds its own keys, here and in `set_state`.
        """
        return self._state().get(self._copies_state)

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self._require_no_open_episodes("set_state")
        self._state().set(state)
        self._weights_replaced()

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
        include_replay = checks.truth("include_replay", include_replay)
        with saving.writing(filepath, ".keras", overwrite) as partial:
            try:
                self._saves_assets = False
                keras.saving.save_model(self, str(partial))
            finally:
                self._saves_assets = True
            if self.built:
                saving.add_asset(partial, self._contents(include_replay))

    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, include_replay: bool = True
    ) -> None:
        """As `save`, but to a `.weights.h5` file, for the `load_weights` of a like agent."""
        with saving.writing(filepath, ".weights.h5", overwrite) as partial:
            contents = self._contents(checks.truth("include_replay", include_replay))
            saving.write_agent(partial, contents)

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
        self._load(saving.read_agent(filepath), str(filepath), include_replay, compiles=True)

    def _load(
        self, contents: dict[str, Any], label: str, include_replay: bool, compiles: bool
    ) -> None:
        self._require_no_open_episodes("load_weights")
        if (expected := self._progress.expected_backup) is not None:
            _saving.require_backup_of(
                expected, contents, self._settings, self._arguments.given(), label
            )
        state = with_replay_if(include_replay, contents["state"])
        counters = Counters(self._progress, self._streams)
        before = self._borrow_state() if self.built else counters.get()
        restore = self.set_state if self.built else counters.set
        with uninterrupted():
            try:
                with self._all_or_nothing():
                    self._take_state(contents, state, compiles)
            except (KeyError, TypeError, ValueError) as error:
                restore(before)
                differing = _saving.differences(contents["settings"], self._settings)
                given = {k: x for k, x in differing.items() if k in self._arguments.given()}
                raise ValueError(
                    f"'{label}' holds a {contents['class']} that does not fit this "
                    f"{type(self).__name__}, which is left as it was: {error}"
                    + (f" It was saved with {given}." if given else "")
                ) from error
        self._run_id = contents["run_id"] or self._run_id

    def _take_state(self, contents: dict[str, Any], state: dict[str, Any], compiles: bool) -> None:
        # An optimizer cannot be unbuilt, so it waits until the file is known to fit.
        was_compiled = self.compiled
        self.compiled = False
        if self.built:
            self._unbuild_if_unlike(contents)
        if left_out := self._arguments.left_to_file(self._settings, contents):
            self._take_arguments(left_out)
        self.build_from_config(_saving.build_config(contents, self._settings))
        self._state().check(state)
        state = self._feed.adopt(state, contents["settings"])
        self.compiled = was_compiled
        if compiles:
            self._compile_as_saved(contents)
        self._build_optimizers()
        if self.compiled and (layout := contents["build"][_OPTIMIZED]):
            state = _saving.rearranged(state, layout, self._optimizers, self.variables)
        self.set_state(state)
        rate = _saving.newly_chosen_rate(self._chosen_optimizer, contents)
        if rate is not None and self._progress.expected_backup is None:
            inner_optimizer(self.optimizer).learning_rate = rate

    def _take_arguments(self, values: dict[str, Any]) -> None:
        """Becomes what the constructor would have made with these further arguments."""
        self._arguments = self._arguments.with_values(values)
        like = self._arguments.construct()
        self.add_settings(**{name: like._settings[name] for name in values})
        for name, value in vars(like).items():
            is_derived = name not in self._base_attributes and name not in self._settings
            if is_derived and isinstance(value, _PLAIN | tuple):
                object.__setattr__(self, name, value)

    def _compile_as_saved(self, contents: dict[str, Any]) -> None:
        """Takes from a file what was left out of `compile`."""
        config = dict(contents["compile"])
        if self._chosen_optimizer is not None:
            config.pop("optimizer", None)
        elif "optimizer" in contents["state"]:
            saved = _saving.saved_optimizer(config)
            if _saving.described(saved) == _saving.described(self.optimizer):
                del config["optimizer"]  # A new one would need new traces.
        own = {name: getattr(self, name) for name in _COMPILE_OPTIONS}
        if config:
            chosen = self._chosen_optimizer
            self.compile_from_config(config)
            self._chosen_optimizer = chosen
        for name, value in own.items():
            if value != _COMPILE_OPTIONS[name]:
                setattr(self, name, value)

    def _unbuild_if_unlike(self, contents: dict[str, Any]) -> None:
        """Undoes the build if a file has other values for what the user left to the agent."""
        spaces = Spaces.from_config(contents["build"]["spaces"])
        left_out = self._arguments.left_to_file(self._settings, contents)
        defaults = {name: x for name, x in self._resolved.items() if self._settings[name] is None}
        saved = contents["build"]["defaults"]
        has_other_parts = any(
            _saving.described(default) != _saving.described(configs.deserialize(saved[name]))
            for name, default in defaults.items()
            if name in saved and not isinstance(default, keras.Model)
        )
        has_other_networks = (
            any(contents["build"][name] != value for name, value in self._units.items())
            or any(
                _saving.has_other_layers(default, saved[name])
                for name, default in defaults.items()
                if name in saved and isinstance(default, keras.Model)
            )
            or bool(left_out.keys() & _saving.DECIDE_NETWORKS)
            or not self._state().accepts(contents["state"])
        )
        if not (left_out or has_other_parts or has_other_networks):
            return
        if spaces.mask_key is None and self._networks.spaces.mask_key is not None:
            raise ValueError(
                "It has learned without a mask, and this agent is built with one. To go on "
                "ignoring the mask, load it into an agent that has `mask_key=None`."
            )
        if "mask_key" not in left_out:
            self._networks.spaces.require_same(spaces)
        self._unbuild()
        self._resolved = {
            name: default
            for name, default in defaults.items()
            if isinstance(default, keras.Model) and not has_other_networks
        }
        if self.optimizer is not None:
            self.optimizer = unbuilt_copy(self.optimizer)

    def _unbuild(self) -> None:
        self.built, self._models, self._learner = False, [], None
        self.reset_state()

    def _contents(self, include_replay: bool) -> saving.Contents:
        state = with_replay_if(include_replay, self._borrow_state())
        contents = {
            "class": type(self).__name__,
            "build": self.get_build_config(),
            "compile": {},
            "settings": _saving.plain_settings(self._settings),
            "other_settings": other_settings(self._settings),
            "chosen_optimizer": self._chosen_optimizer,
            "run_id": self._run_id,
            "state": state,
        }
        with contextlib.suppress(NotImplementedError):  # A learning-rate schedule with no config.
            contents["compile"] = self.get_compile_config()
        return contents

    def _borrow_state(self) -> dict[str, Any]:
        """Returns the state without copying the replay. It is valid until training goes on."""
        self._copies_state = False
        try:
            return self.get_state()
        finally:
            self._copies_state = True

    def _state(self) -> TrainingState:
        self._require_built()
        self._settle()
        optimizer = None
        if self.compiled:
            owner: Any = self._current_optimizers() or self.optimizer
            optimizer = type(self.optimizer).__name__, owner.variables
        counters = Counters(self._progress, self._streams)
        return TrainingState(counters, self.variables, self._strategies, optimizer, self._feed)

    # What Keras calls. Private attributes bypass its tracking, which would wrap every list and
    # dict, and would keep a model after a failed build.

    def __setattr__(self, name: str, value: Any) -> None:
        settings = self.__dict__.get("_settings")
        if settings is not None and name in settings:
            raise AttributeError(f"`{name}` is read-only. Pass it when you make the agent.")
        private = name.startswith("_") and (settings is not None or name == "_settings")
        if private and not isinstance(value, keras.layers.Layer | keras.Variable):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return _unique([self._models, super().layers])

    @property
    def weights(self) -> list[keras.Variable]:
        return _unique([*(model.weights for model in self._models), super().weights])

    @property
    def variables(self) -> list[keras.Variable]:
        return _unique([*(model.variables for model in self._models), super().variables])

    def build(self, input_shape: Any) -> None:
        raise TypeError("An agent is built for an environment: call `build_for(env)`.")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("An agent is not called. Use `act`, `predict` or `agent.network`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call()

    def get_config(self) -> dict[str, Any]:
        return _saving.to_config(self._settings) | {"name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        require_own_process()
        return cls(**_saving.from_config(config))

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        names = ("optimizer", *_COMPILE_OPTIONS)
        return {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in names}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = configs.deserialize(saving.migrate_compile_config(config))
        overlap = config.pop("overlap")  # A subclass's `compile` may not take it.
        self.compile(**config)
        self.overlap = overlap
        self._chosen_optimizer = None

    def get_build_config(self) -> dict[str, Any]:
        if not self.built:
            return {}
        defaults = {k: keras.saving.serialize_keras_object(v) for k, v in self._resolved.items()}
        config = {"spaces": self._networks.spaces.get_config(), "defaults": defaults} | self._units
        optimizers = self._current_optimizers()
        config[_OPTIMIZED] = optimizers.coverage(self.variables) if optimizers else {}
        return config

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self._saved_build = saving.migrate_build_config(config)
            self._optimized = self._saved_build[_OPTIMIZED]
            self._policy_for(Spaces.from_config(config["spaces"]))
            self._saved_build = {}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        # `keras.saving.save_weights` writes no assets, so the state goes among the variables.
        if self.built and self._saves_assets and not getattr(store, "archive", None):
            saving.embed(store, self._contents(include_replay=True))

    def load_own_variables(self, store: Any) -> None:
        contents = saving.embedded(store)
        if contents is None:
            super().load_own_variables(store)
        else:
            self._load(contents, "the file", include_replay=True, compiles=False)

    def save_assets(self, dir_path: str) -> None:
        if self.built and self._saves_assets:
            saving.write_agent(Path(dir_path, saving.ASSET), self._contents(include_replay=True))

    def load_assets(self, dir_path: str) -> None:
        if self.built:  # Keras has compiled it by now, unless it was told not to.
            path = Path(dir_path or "", saving.ASSET)
            self._load(saving.read_agent(path), str(path), include_replay=True, compiles=False)

    # The wiring. A base class for a kind of feed fills in the first two.

    def _make_feed(self, spaces: Spaces, rng: np.random.Generator) -> Feed:
        raise NotImplementedError("Subclass `OffPolicyAgent` or `OnPolicyAgent`, not `Agent`.")

    def _remote_source(self, job: Job) -> Source:
        raise NotImplementedError

    def _replica(self) -> Replica:
        fixed = {id(w) for x in self._networks.targets.values() for w in x.model.weights}
        weights = [weight for weight in self.weights if id(weight) not in fixed]
        return Replica(self._policy, self._strategies, weights, self._progress.head_start)

    def _policy_for(self, spaces: Spaces) -> Policy:
        """Returns the policy for an environment's spaces, and builds the agent if need be."""
        claim_process()
        if self.built:
            self._networks.spaces.require_same(spaces)
            return self._policy
        if self._learns_from_rewards and not self._saved_build:
            spaces.actions.require_finite_bounds()
        with compiling(), self._all_or_nothing():
            saved = self._saved_build
            rewards = self.normalize_rewards
            was_unscaled = saved and not saved["scales_rewards"]
            if rewards == "auto" and was_unscaled and not self._given_models():
                rewards = False  # "auto" never turns on what a file had off.
            epsilon = saved["normalizer_epsilon"] if saved else 0.0
            outside = self.normalize_observations is True
            normalizer = Normalizer(spaces, epsilon) if outside else None
            networks = self._networks = Networks(spaces, normalizer)
            self._models = networks.models
            self.build_networks(spaces, self._builder(spaces, rewards))
            given = set(map(id, getattr(self._settings["network"], "weights", ())))
            if "network" not in networks.online or not given <= set(map(id, self.weights)):
                raise ValueError(
                    "`build_networks` must add the network that acts, and use a given one: call "
                    '`self.add_network("network", self.network or default)`.'
                )
            acts_on_returns = type(self).scale_outputs is not Agent.scale_outputs
            arguments = self._given_models(), self.normalize_observations, rewards, acts_on_returns
            networks.track_units(*arguments, getattr(self, "gamma", 1.0), self.min_return_scale)
            scales_rewards = bool(networks.statistics.returns)
            self._units = {"scales_rewards": scales_rewards, "normalizer_epsilon": epsilon}
            snapshot = Snapshot(
                _unique([networks.acting_weights(), super().weights]), networks.version
            )
            self._policy = Policy(
                network=networks.online["network"],
                decide=self.decide,
                scale_outputs=self.scale_outputs,
                outside_scale=networks.outside_scale,
                snapshot=snapshot,
                options=self._options,
            )
            self._strategies = self._attach_strategies()
            self._feed = self._make_feed(spaces, self._streams.learn)
            self.built = True
            self._options.check_xla([self, *self._models])
            self._build_optimizers()
        return self._policy

    def _spaces_for(self, observation_space: Any, action_space: Any, masked: bool | None) -> Spaces:
        """Builds for two spaces. `masked` says whether masks come with them; `None` is unknown."""
        key = MASK if self.mask_key == "auto" else self.mask_key
        known = self._policy.spaces if self.built else None
        if masked is None:
            masked = known.mask_in_info if known else self.mask_key != "auto"
        masked = masked or bool(known and known.mask_in_info)
        info = {key: None} if masked and key else {}
        spaces = Spaces.detect(observation_space, action_space, info, self.mask_key)
        if self.built:
            self._take_first_mask(spaces)
        return self._policy_for(spaces).spaces

    def _take_first_mask(self, spaces: Spaces) -> None:
        """Gives a mask to an agent that was built without one, if it has not learned yet."""
        known = self._networks.spaces
        if known.mask_key is not None or not spaces.mask_in_info:
            return
        has_data = self.env_steps or self.updates or len(getattr(self, "replay", ()))
        if not (has_data or self._progress.fit_end is not None):
            Spaces(spaces.observation_space, spaces.actions.space, None).require_same(known)
            self._rebuild_for(spaces)

    def _rebuild_for(self, spaces: Spaces) -> None:
        """Builds an untrained agent again, with the weights that it has."""
        weights, variables = self.get_weights(), self.variables
        with self._all_or_nothing():
            compiled, self.compiled = self.compiled, False
            self._unbuild()
            self._policy_for(spaces)
            # `_resolved` keeps its networks, but `build_networks` may have made others anew.
            if compiled and set(map(id, variables)) != set(map(id, self.variables)):
                self.optimizer = unbuilt_copy(self.optimizer)
            self.compiled = compiled
            self._build_optimizers()
            self.set_weights(weights)

    def _given_models(self) -> list[keras.Model]:
        return [value for value in self._settings.values() if isinstance(value, keras.Model)]

    def _require_moving_strategies(self) -> None:
        if self._servers.have_explored:
            require_moving(self._strategies, self.env_steps, self._feed.keeps_states())

    def _given_steps(self) -> GivenSteps:
        return GivenSteps(self._networks.statistics)

    def _builder(self, spaces: Spaces, rewards: bool | str) -> Builder:
        noisy, chosen = self._settings.get("noisy"), self._settings["exploration"]
        if noisy is None and chosen is not None:
            noisy = any(strategy.needs.noisy_layers for strategy in chosen)
        seeds = seed_stream(self._streams.seed_for("networks"))
        recurrent, units = self.sequence_length is not None, self._settings.get("hidden_units")
        return Builder(spaces, seeds, self.normalize_observations, rewards, recurrent, units, noisy)

    def _attach_strategies(self) -> list[Strategy]:
        traits, sampler = self._policy.traits, self.make_sampler()

        def defaults() -> list[Strategy]:
            every = self.default_exploration()
            return [x for x in every if traits.noisy_layers or not x.needs.noisy_layers]

        chosen = [*([sampler] if sampler else []), *self.resolve_setting("exploration", defaults)]
        return [each for strategy in chosen for each in strategy.attach(traits)]

    def _all_policies(self) -> list[Policy]:
        return [self._policy]

    def _policy_seeing(self, observation: Any, mask: Any, axes: int) -> Policy:
        """Returns the policy for a user's observation, which has `axes` leading batch axes."""
        return self._policy

    def _start(self, stepper: Stepper) -> None:
        stepper.reset(self._streams.seed_for("envs", self.env_steps))
        stepper.use(self._policy_on(stepper).spaces)

    def _policy_on(self, stepper: Stepper) -> Policy:
        stepper.allows_dead_ends = self._allows_dead_ends
        spaces = stepper.detect_spaces(self.mask_key)
        if self.built:
            self._take_first_mask(spaces)
        return self._policy_for(spaces)

    def _actor(self, policy: Policy, num_envs: int, rng: Any, explore: bool = True) -> Actor:
        strategies = self._strategies if explore else []
        return Actor(policy, num_envs, strategies, rng, self._progress.head_start)

    def _user_actor(self, policy: Policy, rows: int) -> Actor:
        return Actor(policy, rows, self._strategies, self._streams.act)

    def _act(self, observation: Any, mask: Any, explore: Any, single: bool) -> tuple[Any, Any]:
        """Returns the environment's `Actions`, and those that were chosen."""
        self._require_built()
        policy = self._policy_seeing(observation, mask, axes=int(not single))
        view = policy.spaces.checked_to_act(observation, mask, single)
        explore, step = checks.truth("explore", explore), self._progress.schedule_step
        return policy.spaces.actions, self._servers.act(policy, view, step, explore, single)

    def _collector(self, stepper: Stepper, rng: np.random.Generator) -> Collector:
        actor = self._actor(self._policy, stepper.num_envs, rng)
        return Collector(stepper, actor, self._is_on_policy)

    def _play(self, stepper: Stepper, seed: int | None, explore: bool, *options: Any) -> Any:
        seed = self._streams.seed_for("evaluation", self.env_steps) if seed is None else seed

        def make_actor() -> Actor:
            policy = self._policy_on(stepper)
            self._require_built()  # Within `interact`, it waits for a running burst.
            return self._actor(policy, stepper.num_envs, np.random.default_rng([seed, 1]), explore)

        return acting.play(stepper, make_actor, seed, self.env_steps, *options)

    def _validation(self, env: Any, episodes: int, opened: contextlib.ExitStack) -> tuple[Any, Any]:
        """Returns what evaluates on `env`, if there is one, and its reward threshold by name."""
        episodes = checks.integer("validation_episodes", episodes)
        if env is None:
            return None, {}
        stepper = opened.enter_context(contextlib.closing(open_stepper(env)))
        self._start(stepper)

        def validate() -> dict[str, float]:
            # The same episodes each time, so that only the policy moves the score.
            results = self._play(stepper, self._streams.seed_for("validation"), False, episodes)
            return {key: results[key] for key in ("episode_return", "episode_length")}

        return validate, {"val_episode_return": stepper.reward_threshold}

    def _train(
        self,
        open_source: Callable[[], Source],
        budget: Budget,
        params: dict[str, Any],
        given: Any,
        verbose: Any,
        more_logs: Callable[[Any], dict[str, float]] = lambda _: {},
        validate: Callable[[], dict[str, float]] | None = None,
        get_learner: Callable[[], Learner] | None = None,
    ) -> keras.callbacks.History:
        def logs(tally: Any) -> dict[str, float]:
            logs = more_logs(tally)  # First, so that its speeds leave out the validation.
            if validate:
                logs |= {f"val_{key}": value for key, value in callbacks.test(validate).items()}
            return logs | self._common_logs(tally)

        callbacks, bar = self._watchers(budget, params, given, verbose)
        get_learner = get_learner or self._ready_learner
        run_through(
            training(open_source, get_learner, self._progress, callbacks, budget, bar, logs)
        )
        return callbacks.history

    def _watchers(
        self, budget: Budget, params: dict[str, Any], given: Any, verbose: Any
    ) -> tuple[Callbacks, ProgressBar]:
        bar = ProgressBar(verbose, budget.total, budget.unit)
        params = params | {
            "epochs": budget.epochs,
            "verbose": bar.verbose,
            "step_unit": "steps" if budget.unit == "step" else "updates",
        }
        callbacks = self._callbacks(given, params)
        self.history, self._log_step = callbacks.history, budget.log_step
        return callbacks, bar

    def _common_logs(self, tally: Any) -> dict[str, float]:
        scale = {"return_scale": self.return_scale} if self.scales_rewards else {}
        rates = {} if self._optimizers is None else self._optimizers.rate_logs()
        return {"learning_rate": rate_in_effect(self.optimizer)} | rates | scale

    def _warn_if_greedy(self) -> None:
        if not self._strategies:
            warnings.warn("This agent has no exploration: it acts greedily.", stacklevel=3)

    def _require_no_open_episodes(self, method: str) -> None:
        """Refuses to replace the state within a run, whose next steps would not fit it."""
        run = self._runs.current
        if not (self._progress.is_at_edge and run and run.thread == threading.get_ident()):
            self._runs.require_idle(method)

    def _settle(self) -> None:
        if self._learner is not None:
            self._learner.complete_burst()

    def _callbacks(self, given: Any, params: dict[str, Any]) -> Callbacks:
        def advance_version() -> None:
            if self.built:
                self._networks.version.advance()

        def swap_averages(averaged: bool) -> None:
            if self._optimizers is not None:
                self._optimizers.swap_averages(averaged)

        def describe() -> dict[str, Any]:
            parts = {name: self._settings.get(name) for name in ("exploration", "replay")}
            return params.get("task", {}) | {
                **_saving.described(parts),
                "optimizer": self._chosen_optimizer,
                "layers": list(map(_saving.describe_layers, self._given_models())),
            }

        callbacks = Callbacks(
            callbacks=given,
            progress=self._progress,
            save_weights=self.save_weights,
            changed=advance_version,
            swap_averages=swap_averages,
            describe=describe,
        )
        if callbacks.averages and not getattr(inner_optimizer(self.optimizer), "use_ema", False):
            raise ValueError(
                "`SwapEMAWeights` needs `compile` with an optimizer of `use_ema=True`."
            )
        for callback in callbacks.all:
            callback.set_model(self)
            callback.set_params({"steps": None} | params)
        return callbacks

    def _build_optimizers(self) -> None:
        if not (self.built and self.compiled):
            return
        layers = [layer for model in self._models for layer in layers_by_path(model).values()]
        half = any(layer.dtype_policy.name == "mixed_float16" for layer in layers)
        if half and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        self._optimizers = self._current_optimizers() or Optimizers(self.optimizer)
        variables = self.trainable_variables, self.variables, self._optimized
        with compiling():
            self._optimizers.build(self._objectives(), self._networks, *variables)

    def _current_optimizers(self) -> Optimizers | None:
        """Returns `None` if `optimizer` was replaced since they were made."""
        own = self._optimizers
        return own if own is not None and own.shown is self.optimizer else None

    def _objectives(self) -> list[Objective]:
        return self.objectives()

    def _ready_learner(self) -> Learner:
        """Compiles if need be, and drops the traces if a setting that they hold has changed."""
        self._require_built()
        if not self.compiled:
            self.compile()
        if self._optimizers is not None:
            self._optimizers.follow_weights_until_first_update()
        if self._learner is not None and self._traced_with == self._traced_settings():
            return self._learner
        self._settle()
        self._build_optimizers()
        assert self._optimizers is not None
        self._options.check_xla([self, *self._models])
        self._learner = Learner(
            feed=self._feed,
            networks=self._networks,
            optimizers=self._optimizers,
            variables=self.variables,
            policy=self._policy,
            strategies=self._strategies,
            progress=self._progress,
            rng=self._streams.learn,
            after_updates=self.after_updates,
            options=self._options,
        )
        self._traced_with = self._traced_settings()
        return self._learner

    def _traced_settings(self) -> list[Any]:
        """Returns all that a trace may hold as a constant. A change in it needs a new trace."""
        settings = [self.optimizer, keras_allows_xla(), *map(id, self.trainable_variables)]
        settings += [repr(getattr(self, name)) for name in _COMPILE_OPTIONS]
        for owner in (self, inner_optimizer(self.optimizer)):
            for name, value in vars(owner).items():
                if isinstance(value, _PLAIN) and not name.startswith("_") and name != "history":
                    settings.append(repr(value))
                elif name.endswith("learning_rate"):
                    settings.append(id(value) if isinstance(value, keras.Variable) else value)
        return settings

    def _weights_replaced(self) -> None:
        self._networks.version.advance()
        if sum(map(refresh_statistics, self._models)):  # Traces hold statistics as constants.
            self.reset_state()
            for policy in self._all_policies():
                policy.forget_functions()
            if self._learner is not None:
                self._learner.forget_traces()

    def _show(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if not isinstance(getattr(type(self), name, None), property):
                object.__setattr__(self, name, value)

    def _require_built(self, partly: bool = False) -> None:
        require_own_process()
        if not (self.built or (partly and self._models)):
            raise ValueError(
                "The agent does not know its environment yet. Call `fit`, `build_for(env)` or "
                "`load_weights` first."
            )
        if self._learner is not None:  # The caller is about to read or write the weights.
            self._learner.wait()
        self._networks.version.advance()  # The user may have assigned a weight since the last call.

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Puts the attributes back if the block fails."""
        before = {k: v.copy() if type(v) in (dict, list) else v for k, v in vars(self).items()}
        try:
            yield
        except BaseException:
            attributes: Any = vars(self)
            attributes.clear()
            attributes.update(before)
            raise


def overview_of(agent: Agent) -> Overview:
    """Returns what `summary` and callbacks may know of a built agent."""
    agent._require_built()
    return Overview(
        given=agent._settings,
        resolved=agent._resolved,
        seed=agent._streams.seed,
        run_id=agent._run_id,
        networks=agent._networks,
        strategies=agent._strategies,
        progress=agent._progress,
        step=agent._log_step(),
        get_learner=agent._ready_learner,
        make_actor=lambda: agent._actor(agent._policy, 1, None),
    )


def _unique(groups: list[list[Any]]) -> list[Any]:
    return list({id(item): item for group in groups for item in group}.values())
