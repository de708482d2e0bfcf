"""The side of a policy-gradient agent that acts: its settings, its networks and its sampling."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.seeds import seed_stream
from keras_noisy.agents import _policy_networks
from keras_noisy.agents._action_distributions import Categorical, Gaussian, PolicySampling
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._baselines import LinearBaseline, NetworkBaseline
from keras_noisy.envs._spaces import Spaces
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.layers._copy import share_again, shared_paths
from keras_noisy.layers._samples import Sample
from keras_noisy.runtime._snapshot import Snapshot

Tensor = Any


class PolicyAgent(Agent):
    """Samples its actions from a network, and has a baseline. `ActorCritic` has the arguments."""

    _family = "policy"
    #: What the default value network multiplies its last layer by.
    _value_unit = 1.0

    def __init__(
        self,
        network: keras.Model | None,
        value_network: keras.Model | None,
        *,
        gamma: float,
        gae_lambda: float,
        rollout_steps: int,
        baseline: str,
        normalize_advantages: bool,
        entropy_coef: float | None,
        value_coef: float,
        hidden_units: int | Sequence[int] | None,
        noisy: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        checks.choice("baseline", baseline, ("network", "linear"))
        if not isinstance(value_network, keras.Model | None):
            raise TypeError(
                f"`value_network` must be a Keras model or None. Received: {value_network!r}"
            )
        if value_network is not None and baseline == "linear":
            raise ValueError("`baseline='linear'` uses no `value_network`. Leave one of them out.")
        for strategy in self._settings["exploration"] or ():
            if not isinstance(strategy, LayerNoise):
                raise ValueError(
                    "A policy-gradient agent explores by sampling its policy, and cannot learn "
                    "from actions that were chosen otherwise. `exploration` takes only "
                    f"`LayerNoise`; for more, raise `entropy_coef`. Received: {strategy!r}"
                )
        if entropy_coef is not None:
            entropy_coef = checks.number("entropy_coef", entropy_coef)
        self._declare(
            value_network=value_network,
            gamma=checks.number("gamma", gamma, 0, 1),
            gae_lambda=checks.number("gae_lambda", gae_lambda, 0, 1),
            rollout_steps=checks.integer("rollout_steps", rollout_steps),
            baseline=baseline,
            normalize_advantages=checks.flag("normalize_advantages", normalize_advantages),
            entropy_coef=entropy_coef,
            value_coef=checks.number("value_coef", value_coef),
        )
        self._declare_shaping(hidden_units=hidden_units, noisy=noisy)

    @property
    def value_network(self) -> keras.Model | None:
        """The baseline's network, if any. A default one exists once the agent is built."""
        return self._models.get("value", self._settings["value_network"])

    @property
    def log_stddev(self) -> keras.Variable | None:
        """The learned log-deviation of a built agent's continuous actions, in units of [-1, 1]."""
        return self._models["gaussian"].log_stddev if "gaussian" in self._models else None

    @property
    def last_noise(self) -> Sample | None:
        """The noise of the last `act(explore=True)`, for a `kn.Rollout`. `None` if it had none."""
        packed = self._user_actor.context._noise if self._user_actor else None
        return None if packed is None else self._policy.noise_layout.unpack(packed, np)

    def get_config(self) -> dict[str, Any]:
        # Keras would load a layer that the two networks share as two layers.
        given = self._settings["network"], self._settings["value_network"]
        return super().get_config() | {
            "shared_layers": [] if None in given else shared_paths(*given)
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if pairs := config.pop("shared_layers", None):
            names = "network", "value_network"
            policy, value = (keras.saving.deserialize_keras_object(config[name]) for name in names)
            config |= {"network": policy, "value_network": share_again(policy, value, pairs)}
        return super().from_config(config)

    def _build(self) -> None:
        spaces, widths = self._spaces, self.hidden_units
        seeds = seed_stream(self._streams.seed_for("networks"))
        rescale, noisy = not self.normalize_observations, self._wants_noise(by_default=False)
        network = self._resolve(
            "network",
            lambda: _policy_networks.policy_network(spaces, seeds, widths, rescale, noisy),
        )
        self._build_policy(network)
        policy, actions = self._policy, spaces.actions
        policy.require_scores([actions.size], "means" if actions.continuous else "action scores")
        self._categorical = None if actions.continuous else Categorical(actions)
        if actions.continuous:
            gaussian = self._models["gaussian"] = Gaussian(actions, network.variable_dtype)
            normalizer = policy.normalizer.weights if policy.normalizer else []
            policy.snapshot = Snapshot(network.weights + normalizer + gaussian.weights)
        self._baseline: LinearBaseline | NetworkBaseline
        if self.baseline == "linear":
            self._baseline = LinearBaseline(spaces, self.gamma)
            return
        self._models["value"] = self._resolve(
            "value_network",
            lambda: _policy_networks.value_network(
                spaces, seeds, widths, rescale, self._value_unit
            ),
        )
        self._baseline = NetworkBaseline(self._models["value"], policy)

    def _build_for(self, spaces: Spaces) -> None:
        was_built = self.built
        super()._build_for(spaces)
        if not was_built:
            self._strategies.insert(0, PolicySampling(self._distribution))

    @property
    def _distribution(self) -> Categorical | Gaussian:
        return self._categorical or self._models["gaussian"]

    @property
    def _acts_with_noise(self) -> bool:
        return any(isinstance(strategy, LayerNoise) for strategy in self._strategies)

    def _default_exploration(self) -> list[Strategy]:
        return [LayerNoise(self.rollout_steps)] if self._policy.noise_layout.size else []

    def _decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return self._distribution.decide(outputs, mask)
