"""What ActorCritic and PPO share: a sampled policy, a baseline, and advantages."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy.acting import Categorical, Gaussian, PolicySampling
from keras_noisy.agents._hand_over import read_as_actions
from keras_noisy.agents._linear_baseline import LinearBaseline
from keras_noisy.agents._on_policy import OnPolicyAgent
from keras_noisy.envs import Spaces
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.learning import Objective, Step
from keras_noisy.networks import Builder, require_one_value, require_scores

Tensor = Any

# Stops a softmax from collapsing early. A Gaussian and noisy layers learn their own variance.
_CATEGORICAL_ENTROPY_COEF = 0.01


class PolicyGradient(OnPolicyAgent):
    """`ActorCritic` describes the arguments. A subclass gives the policy's loss.

    Every pass is in inference mode, and has the noise that acted.
    """

    # Tanh units are slow to learn a rule with a sharp switch, such as a thermostat's.
    _activation = "relu"
    # With the range at [-1, 1], nine first actions in ten lie inside it.
    _log_stddev = -0.5

    def __init__(
        self,
        network: keras.Model | None,
        value_network: keras.Model | None,
        *,
        gae_lambda: float,
        baseline: str,
        normalize_advantages: bool,
        entropy_coef: float | None,
        value_coef: float,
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
        for strategy in self.exploration or ():
            if not isinstance(strategy, LayerNoise):
                raise ValueError(
                    "A policy-gradient agent explores by sampling its policy, and cannot learn "
                    "from actions that were chosen otherwise. `exploration` takes only "
                    f"`LayerNoise`; for more, raise `entropy_coef`. Received: {strategy!r}"
                )
        if entropy_coef is not None:
            entropy_coef = checks.number("entropy_coef", entropy_coef)
        self.add_settings(
            value_network=value_network,
            gae_lambda=checks.number("gae_lambda", gae_lambda, 0, 1),
            baseline=baseline,
            normalize_advantages=checks.flag("normalize_advantages", normalize_advantages),
            entropy_coef=entropy_coef,
            value_coef=checks.number("value_coef", value_coef),
        )

    @property
    def log_stddev(self) -> keras.Variable | None:
        """The learned log-deviation of a built agent's continuous actions, in units of [-1, 1]."""
        return getattr(self._distribution, "log_stddev", None) if self.built else None

    @property
    def _distribution(self) -> Categorical | Gaussian:
        return self._categorical or self.get_network("gaussian")

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions, recurrent = spaces.actions, self.sequence_length is not None
        size = actions.policy_size

        def policy_network() -> keras.Model:
            inputs, x = builder.observe()
            activation = "relu" if builder.has_screen else self._activation
            x = builder.hidden_layers(x, activation, layer_norm=False, gain=math.sqrt(2))
            x = builder.memory()(x) if recurrent else x
            # With a small gain, all actions start about equally likely.
            x = builder.dense(size, noisy=bool(builder.noisy), gain=0.01)(x)
            return keras.Model(inputs, x, name="policy_network")

        def value_network() -> keras.Model:
            inputs, x = builder.observe()
            # Scaled returns reach some tens, which tanh units are slow to fit.
            x = builder.hidden_layers(x, "relu", layer_norm=False, noisy=False, gain=math.sqrt(2))
            x = builder.memory()(x) if recurrent else x
            x = builder.to_returns(builder.dense(1, gain=1.0)(x))
            return keras.Model(inputs, x, name="value_network")

        network = self.resolve_setting("network", policy_network)
        what = "means" if actions.continuous else "action scores"
        outputs = self.add_network("network", network)
        require_scores(network, outputs, [size], what, actions.space)
        self._categorical = None if actions.continuous else Categorical(actions)
        if actions.continuous:
            read_as_actions(network)
            gaussian = Gaussian(actions, self._log_stddev, network.variable_dtype)
            self.add_network("gaussian", gaussian, inputs=None)
        self._linear = LinearBaseline(spaces, self.gamma) if self.baseline == "linear" else None
        if self._linear is None:
            values = self.add_network("value", self.resolve_setting("value_network", value_network))
            require_one_value(self.value_network, values, "value network")

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return self._distribution.decide(outputs, mask)

    def make_sampler(self) -> Strategy:
        return PolicySampling(self._distribution)

    def default_exploration(self) -> list[Strategy]:
        return [LayerNoise(self.rollout_steps)]

    def prepare(self, rollout: Any, step: Step) -> dict[str, Tensor]:
        observation, starts = rollout.observation, rollout.starts
        outputs, after = step.unroll(
            "network", observation, rollout.state, starts, noise=rollout.noise
        )
        states = {"policy_state": _before(after, rollout.state, starts)}
        if self._linear:
            values = self._linear.values(rollout)
        else:
            # The value network does not run while acting, so its memory starts with the rollout.
            now, after = _value(step, observation, None, starts)
            states["value_state"] = _before(after, 0.0, starts)
            singly = tf.ones((now.shape[0], 1), tf.bool)
            values = now, _value(step, rollout.next_observation, after, singly)[0]
        value, next_value = (tf.cast(x, outputs.dtype) for x in values)
        steps = rollout.reward, value, next_value, rollout.terminated, rollout.truncated
        advantage = losses.generalized_advantages(*steps, self.gamma, self.gae_lambda)
        target = advantage + value
        if self.normalize_advantages:
            advantage = losses.standardize(advantage, rollout.valid)
        old = self._distribution.log_probability(outputs, rollout.action, rollout.action_mask)
        prepared = {"advantage": advantage, "target": target, "old": old, "value": value}
        return prepared | {name: state for name, state in states.items() if state is not None}

    def objectives(self) -> list[Objective]:
        return [Objective("policy", self._loss)]

    def _loss(self, batch: Any, step: Step) -> dict[str, Tensor]:
        observation, starts, value = batch.observation, batch.starts, batch.value
        state = getattr(batch, "policy_state", None)
        outputs, _ = step.unroll(
            "network", observation, state, starts, training=False, noise=batch.noise
        )
        if not self._linear:
            value, _ = _value(step, observation, getattr(batch, "value_state", None), starts)
        value, mask = tf.cast(value, outputs.dtype), batch.action_mask
        taken = self._distribution.log_probability(outputs, batch.action, mask)
        own = self._policy_loss(taken, batch)
        terms = {"policy_loss": own["policy_loss"], "value_loss": tf.square(value - batch.target)}
        terms |= {"entropy": self._distribution.entropy(outputs, mask)} | own

        weight = tf.cast(batch.weight, outputs.dtype)
        sums = {name: tf.reduce_sum(term * weight) for name, term in terms.items()}
        loss = sums["policy_loss"] - self._entropy_coef() * sums["entropy"]
        if not self._linear:
            loss += self.value_coef * sums["value_loss"]
        return {"loss": loss} | {name: x / tf.reduce_sum(weight) for name, x in sums.items()}

    def _policy_loss(self, log_probability: Tensor, batch: Any) -> dict[str, Tensor]:
        """Returns "policy_loss" and any further logs, each with a value for each row."""
        raise NotImplementedError

    def _entropy_coef(self) -> float:
        if self.entropy_coef is not None:
            return self.entropy_coef
        return _CATEGORICAL_ENTROPY_COEF if self._categorical and not self.exploration else 0.0


def _value(step: Step, observation: Any, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values, and any state after each row. Noisy layers use their means."""
    values, state = step.unroll("value", observation, state, starts, training=False, noise={})
    return tf.reshape(values, (-1,)), state


def _before(after: Tensor | None, first: Tensor, starts: Tensor) -> Tensor | None:
    """Returns the state that each row of a rollout saw, given that after each."""
    return None if after is None else tf.where(starts[0, :, None], first, tf.roll(after, 1, 0))
