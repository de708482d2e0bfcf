"""The inner side of an agent: what an algorithm defines, and what it can build on."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy.agents import _evaluation, _strategies
from keras_noisy.agents._actor import Actor
from keras_noisy.agents._collector import Collector, Experience
from keras_noisy.agents._learner import Learner
from keras_noisy.agents._normalizer import Normalizer
from keras_noisy.agents._persistent import PersistentModel
from keras_noisy.agents._policy import Policy
from keras_noisy.envs._spaces import Spaces
from keras_noisy.envs._stepper import Stepper
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.layers._copy import refresh_statistics
from keras_noisy.runtime._burst import Arrays, Tensors
from keras_noisy.runtime._interrupts import uninterrupted


class Algorithm(PersistentModel):
    """The hooks that the loop calls. A new kind of agent fills in the first group."""

    #: What strategies know this kind of agent as.
    _family: str
    #: The results of `_loss` whose mean goes into the logs.
    _update_logs: tuple[str, ...] = ("loss",)
    #: Whether collected steps come with the noise that chose their action.
    _keeps_noise = False
    _policy: Policy

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self._learner: Learner | None = None
        self._user_actor: Actor | None = None
        self._resumed = False

    # What an algorithm defines.

    def _build(self) -> None:
        """Checks `_spaces`, calls `_build_policy`, and makes all else that the algorithm needs."""
        raise NotImplementedError("`Agent` has no algorithm. Use or subclass one, such as `DQN`.")

    def _default_exploration(self) -> list[Strategy]:
        raise NotImplementedError

    def _decide(self, outputs: Any, mask: Any) -> dict[str, Any]:
        """Returns the greedy "action", and what strategies need. It uses `keras.ops` alone."""
        raise NotImplementedError

    def _predictions(self, outputs: Any) -> Any:
        return outputs

    def _steps_until_update(self) -> int:
        """Returns how many steps, at least one, to collect before `_learn` has work."""
        raise NotImplementedError

    def _observe(self, experience: Experience) -> None:
        raise NotImplementedError

    def _end_episodes(self) -> None:
        """Counts the open episodes as truncated."""

    def _learn(self, boundary: str | None) -> Iterator[Arrays]:
        """Yields the results of the bursts that are due. `boundary` is "epoch", "fit" or None."""
        raise NotImplementedError

    def _batch_inputs(self, batch: Any) -> tuple[Arrays, Arrays]:
        """Returns one update's own inputs and shared inputs, for a user's batch."""
        raise NotImplementedError

    def _example(self) -> tuple[Arrays, Arrays]:
        """As `_batch_inputs`, with made-up values. It draws from none of the agent's streams."""
        raise NotImplementedError

    def _scheduled_inputs(self, count: int) -> Arrays:
        """Returns rows for `_after_update`, for each of the next `count` updates."""
        return {}

    def _prepare(self, shared: Tensors) -> Tensors:
        return shared

    def _loss(self, inputs: Tensors) -> Tensors:
        """Returns a scalar "loss" and any further results of one update."""
        raise NotImplementedError

    def _after_update(self, inputs: Tensors) -> None:
        pass

    def _burst_length(self) -> int:
        raise NotImplementedError

    # What the loop, the callbacks and the algorithms use.

    def _declare_shaping(self, **settings: Any) -> None:
        """Declares arguments that shape the default network: `hidden_units`, and flags."""
        for name, value in settings.items():
            if value is not None and self._settings["network"] is not None:
                raise ValueError(
                    f"`{name}` shapes the default network, and you passed your own. Leave it out, "
                    f"and build your network so. Received: {name}={value!r}"
                )
            check: Any = checks.widths if name == "hidden_units" else checks.flag
            self._declare(**{name: None if value is None else check(name, value)})

    def _wants_noise(self, by_default: bool = True) -> bool:
        """Whether the default network is to be noisy."""
        noisy, chosen = self._settings["noisy"], self._settings["exploration"]
        if noisy is None and chosen is not None:
            return any(isinstance(strategy, LayerNoise) for strategy in chosen)
        return by_default if noisy is None else noisy

    def _normalize_by(self, columns: Arrays) -> None:
        """Lets the normalisation, if there is any, take in collected steps."""
        if self._policy.normalizer is not None:
            fields = self._spaces.fields
            self._policy.normalizer.update([columns[name][columns["valid"]] for name in fields])
            self._weights_changed()

    def _build_for(self, spaces: Spaces) -> None:
        if self.built:
            self._spaces.require_same(spaces)
            return
        with self._all_or_nothing():
            self._spaces = spaces
            self._build()
            chosen = self._resolve("exploration", self._default_exploration)
            self._strategies = _strategies.fitted(chosen, self._family, self._policy)
            self.built = True
            self._build_optimizer()

    def _build_policy(self, network: keras.Model, recurrent: bool = False) -> None:
        normalizer = Normalizer(self._spaces) if self.normalize_observations else None
        self._policy = Policy(network, self._spaces, self._decide, normalizer, recurrent)
        self._models["network"] = network
        if normalizer is not None:
            self._models["normalizer"] = normalizer

    def _start(self, stepper: Stepper) -> None:
        stepper.reset(self._streams.seed_for("envs", self._progress.env_steps))
        stepper.use(self._policy_for(stepper).spaces)

    def _policy_for(self, stepper: Stepper) -> Policy:
        """Returns the policy for a stepper that was just reset."""
        self._build_for(stepper.detect_spaces(self.mask_key))
        return self._policy

    def _policy_seeing(self, observation: Any, mask: Any, axes: int) -> Policy:
        """Returns the policy for a user's observation, which has `axes` leading batch axes."""
        return self._policy

    def _actor(
        self,
        num_envs: int,
        strategies: Sequence[Strategy],
        rng: np.random.Generator,
        policy: Policy | None = None,
    ) -> Actor:
        return Actor(policy or self._policy, num_envs, strategies, rng, self._fallback())

    def _fallback(self) -> str:
        """Returns how the policy runs where NumPy cannot run it."""
        return "eager" if self.run_eagerly else "xla" if self.jit_compile else "graph"

    def _collector(self, stepper: Stepper, rng: np.random.Generator) -> Collector:
        actor = self._actor(stepper.num_envs, self._strategies, rng)
        return Collector(stepper, actor, self._keeps_noise)

    def _play(
        self,
        stepper: Stepper,
        episodes: int,
        seed: int | None = None,
        explore: bool = False,
        max_episode_steps: int = 30_000,
        verbose: Any = 0,
    ) -> dict[str, Any]:
        seed = (
            self._streams.seed_for("evaluation", self._progress.env_steps) if seed is None else seed
        )

        def make_actor(stepper: Stepper) -> Actor:
            policy = self._policy_for(stepper)
            policy.snapshot.expire()
            stepper.use(policy.spaces)
            strategies = self._strategies if explore else []
            return self._actor(
                stepper.num_envs, strategies, np.random.default_rng([seed, 1]), policy
            )

        return _evaluation.play(
            stepper,
            make_actor,
            episodes=episodes,
            seed=seed,
            step=self._progress.env_steps,
            max_episode_steps=max_episode_steps,
            verbose=verbose,
        )

    def _ready_learner(self) -> Learner:
        """Compiles if need be, and drops the traces if a setting that they hold has changed."""
        self._require_built()
        if not self.compiled:
            self.compile(
                steps_per_execution=self.steps_per_execution,
                jit_compile=self.jit_compile,
                run_eagerly=self.run_eagerly,
            )
        if self._learner is None or not self._learner.is_current():
            if not self.trainable_variables:
                raise ValueError("The network has no trainable weights.")
            self._build_optimizer()
            self._learner = Learner(self)
        return self._learner

    def _train_on_batch(self, batch: Any) -> Arrays:
        learner = self._ready_learner()
        row, shared = self._batch_inputs(batch)
        with uninterrupted():
            return learner.run({name: value[None] for name, value in row.items()}, shared)

    def _log_step(self) -> int:
        """Returns the position on the x-axis of the curves."""
        return self._progress.env_steps

    def _weights_replaced(self) -> None:
        if sum(map(refresh_statistics, self._models.values())):
            # Traces hold those statistics as constants.
            self._learner, self._user_actor = self._learner and Learner(self), None
            self._policy.forget_functions()

    def _weights_changed(self) -> None:
        self._policy.snapshot.expire()
