"""What ActorCritic and PPO share: a sampled policy, a baseline, and advantages."""

import math
from collections.abc import Container
from typing import Any

import keras
import tensorflow as tf

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy.acting import PolicySampling
from keras_noisy.actions import Actions
from keras_noisy.agents._linear_baseline import LinearBaseline
from keras_noisy.agents._on_policy import OnPolicyAgent
from keras_noisy.envs import Spaces
from keras_noisy.exploration import LayerNoise, Strategy
from keras_noisy.learning import Objective, Step
from keras_noisy.networks import Builder, require_one_value, require_policy

Tensor = Any

# A few times the relative precision of float32.
_ROUNDING = 2.0**-19


class PolicyGradient(OnPolicyAgent):
    """`ActorCritic` describes the arguments. A subclass defines `policy_loss`.

    Every pass is in inference mode, and has the noise that acted.
    """

    # The default policy network's activation. Tanh units are slow to learn a rule with a sharp
    # switch, such as a thermostat's.
    policy_activation = "relu"
    # With the range at [-1, 1], nine first actions in ten lie inside it.
    first_log_stddev = -0.5
    # The weight of a penalty on means that lie outside the range of the actions.
    overshoot_coef = 0.0
    # The strategies whose steps it can learn from.
    _strategy_classes: tuple[type[Strategy], ...] = (LayerNoise,)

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
            if not isinstance(strategy, self._strategy_classes):
                names = " and ".join(f"`{each.__name__}`" for each in self._strategy_classes)
                raise ValueError(
                    f"{type(self).__name__} explores by sampling its policy, and cannot learn "
                    "from the actions of this strategy. Its `exploration` takes only "
                    f"{names}; for more, raise `entropy_coef`. Received: {strategy!r}"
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
        if not self.built:
            return None
        return getattr(self._distribution.layer, "log_stddev", None)

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = spaces.actions
        network = self.resolve_setting("network", lambda: self._policy_network(actions, builder))
        require_policy(network, self.add_network("network", network), actions)

        self._distribution = actions.policy_distribution(
            self.first_log_stddev, network.variable_dtype
        )
        learned = self._distribution.layer
        if learned is not None:
            self.add_network(learned.name, learned, inputs=None)

        self._linear: LinearBaseline | None = None
        if self.baseline == "linear":
            self._linear = LinearBaseline(spaces, self.gamma)
        else:
            baseline = self.resolve_setting("value_network", lambda: self._value_network(builder))
            values = self.add_network("value", baseline, estimates_returns=True)
            require_one_value(baseline, values, "value network")

    def _policy_network(self, actions: Actions, builder: Builder) -> keras.Model:
        inputs, x = builder.observe(shared=True)
        # A Gaussian cannot collapse onto one action, and a controller needs sharp switches.
        is_controller = actions.dtype.kind == "f" and builder.standardizes
        activation = "relu" if builder.has_screen or is_controller else self.policy_activation
        x = builder.hidden_layers(x, activation, layer_norm=False, gain=math.sqrt(2))
        if self.sequence_length is not None:
            x = builder.memory()(x)
        # With a small gain, all actions start about equally likely.
        x = builder.dense(actions.policy_size, noisy=bool(builder.noisy), gain=0.01)(x)
        return keras.Model(inputs, x, name="policy_network")

    def _value_network(self, builder: Builder) -> keras.Model:
        inputs, x = builder.observe(shared=True)
        # Scaled returns reach some tens, which tanh units are slow to fit.
        x = builder.hidden_layers(x, "relu", layer_norm=False, noisy=False, gain=math.sqrt(2))
        if self.sequence_length is not None:
            x = builder.memory()(x)
        x = builder.to_returns(builder.dense(1, gain=1.0)(x))
        return keras.Model(inputs, x, name="value_network")

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return self._distribution.decide(outputs, mask)

    def make_sampler(self) -> Strategy:
        return PolicySampling(self._distribution)

    def default_exploration(self) -> list[Strategy]:
        return [LayerNoise(self.rollout_steps)]

    def begin_stage(self) -> None:
        # A narrow Gaussian would find its way to another policy far more slowly than a new one.
        if self.log_stddev is not None:
            self.log_stddev.assign(tf.maximum(self.log_stddev, self.first_log_stddev))

    def prepare(self, rollout: Any, step: Step) -> dict[str, Tensor]:
        outputs, after = step.unroll(
            "network", rollout.observation, rollout.state, rollout.starts, noise=rollout.noise
        )
        states = {"policy_state": _state_before(after, rollout.state, rollout.starts)}
        if self._linear:
            value, next_value = self._linear.values(rollout)
        else:
            # The value network does not run while acting, so its memory starts with the rollout.
            value, after = _value(step, rollout.observation, None, rollout.starts)
            states["value_state"] = _state_before(after, 0.0, rollout.starts)
            single_steps = tf.ones((value.shape[0], 1), tf.bool)
            next_value, _ = _value(step, rollout.next_observation, after, single_steps)
        value = tf.cast(value, outputs.dtype)
        next_value = tf.cast(next_value, outputs.dtype)
        advantage = losses.generalized_advantages(
            rollout.reward,
            value,
            next_value,
            rollout.terminated,
            rollout.truncated,
            self.gamma,
            self.gae_lambda,
        )
        target = advantage + value
        explained = _explained_variance(target, advantage, rollout.valid)
        if self.normalize_advantages:
            advantage = losses.standardize(advantage, rollout.valid)
        old = self._distribution.log_probability(outputs, rollout.action, rollout.action_mask)
        prepared = {"advantage": advantage, "target": target, "old": old, "value": value}
        # A minibatch has only what has a row for each step.
        prepared["rollout_explained_variance"] = tf.fill(value.shape, explained)
        return prepared | {name: state for name, state in states.items() if state is not None}

    def objectives(self) -> list[Objective]:
        return [Objective("policy", self.minibatch_loss)]

    def minibatch_loss(self, batch: Any, step: Step) -> dict[str, Tensor]:
        state = getattr(batch, "policy_state", None)
        outputs, _ = step.unroll(
            "network", batch.observation, state, batch.starts, training=False, noise=batch.noise
        )
        value = batch.value
        if not self._linear:
            state = getattr(batch, "value_state", None)
            value, _ = _value(step, batch.observation, state, batch.starts)
        value = tf.cast(value, outputs.dtype)
        taken = self._distribution.log_probability(outputs, batch.action, batch.action_mask)
        policy_terms = self.policy_loss(taken, batch)
        terms = {
            "policy_loss": policy_terms.pop("policy_loss"),
            "value_loss": tf.square(value - batch.target),
            "entropy": self._distribution.entropy(outputs, batch.action_mask),
            **policy_terms,
        }

        weight = tf.cast(batch.weight, outputs.dtype)
        sums = {name: tf.reduce_sum(term * weight) for name, term in terms.items()}
        loss = sums["policy_loss"] - self._entropy_coef() * sums["entropy"]
        if not self._linear:
            loss += self.value_coef * sums["value_loss"]
        overshoot = self._distribution.overshoot(outputs) if self.overshoot_coef else None
        if overshoot is not None:
            loss += self.overshoot_coef * tf.reduce_sum(overshoot * weight)
        means = {name: total / tf.reduce_sum(weight) for name, total in sums.items()}
        return {"loss": loss} | means | self._rollout_logs(batch, taken=means)

    def _rollout_logs(self, batch: Any, taken: Container[str]) -> dict[str, Tensor]:
        """A subclass's `prepare` may leave the number out, and its losses may return the name."""
        explained = getattr(batch, "rollout_explained_variance", None)
        has_own_objectives = type(self).objectives is not PolicyGradient.objectives
        if explained is None or has_own_objectives or "explained_variance" in taken:
            return {}
        return {"explained_variance": explained[0]}

    def policy_loss(self, log_probability: Tensor, batch: Any) -> dict[str, Tensor]:
        """Returns "policy_loss" and any further logs, each with a value for each row."""
        raise NotImplementedError

    def _entropy_coef(self) -> float:
        if self.entropy_coef is not None:
            return self.entropy_coef
        if any(strategy.sets_noise for strategy in self.exploration or ()):
            return 0.0  # Noisy layers learn their own variance.
        return self._distribution.entropy_coef


def _value(step: Step, observation: Any, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values, and any state after each row. Noisy layers use their means."""
    values, state = step.unroll("value", observation, state, starts, training=False, noise={})
    return tf.reshape(values, (-1,)), state


def _explained_variance(target: Tensor, error: Tensor, valid: Tensor) -> Tensor:
    """Returns `1 - var(error) / var(target)` over the valid steps, or 0 for equal targets."""
    counts = tf.cast(valid, target.dtype)
    weight = counts / tf.reduce_sum(counts)

    def variance(values: Tensor) -> Tensor:
        centred = values - tf.reduce_sum(values * weight)
        return tf.reduce_sum(tf.square(centred) * weight)

    # Equal returns still differ by the rounding of the values that went into them.
    rounding = _ROUNDING * tf.reduce_max((tf.abs(target) + tf.abs(error)) * counts)
    total = variance(target)
    return tf.where(total > tf.square(rounding), 1 - variance(error) / total, 0)


def _state_before(after: Tensor | None, first: Tensor, starts: Tensor) -> Tensor | None:
    """Returns the state that each row of a rollout saw, given that after each."""
    if after is None:
        return None
    return tf.where(starts[0, :, None], first, tf.roll(after, 1, 0))
