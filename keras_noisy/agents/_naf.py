"""Q-learning for continuous actions, with a normalised advantage function."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.actions import BoxActions
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._td_loss import logging_q_value
from keras_noisy.envs import Spaces
from keras_noisy.exploration import GaussianNoise, LayerNoise, ParameterNoise, Strategy
from keras_noisy.layers import NAFHead, quadratic_advantage
from keras_noisy.learning import DecayingAdam, Objective
from keras_noisy.networks import Builder, EncoderChoice, Target
from keras_noisy.replay import Replay, Transition, Uniform

Tensor = Any

# A quadratic Q fits only locally, so the replay keeps only recent policies' states.
_MOST_STEPS = 10_000
# Where the curvature reaches 0 its gradient does too, and `mu` stops learning in that direction.
_MIN_DIAGONAL = 0.1
_ACTION_NOISE = 0.3
# Scaled returns have a deviation of 10. Where the action alone decides them, the Cholesky factor's
# diagonal must reach 2 to 6. A start that is too steep only holds `mu` among the tried actions.
_FIRST_DIAGONAL = 2.0
# How fast the entries below the diagonal learn, relative to those on it. With 0.3 and a start of 3,
# some runs on a linear-quadratic task ended with a less precise controller.
_COUPLING_GAIN = 0.1


@register
class NAF(OffPolicyAgent):
    """Q-learning in which Q is quadratic in the action, so its peak is known (Gu et al., 2016).

    `Q(s, a)` is fitted to `R + discount * Q_target(s', mu + noise)`, averaged over the noise. The
    network's [-1, 1] spans each range of the actions. `DQN` describes the other arguments.

    Args:
        network: Maps observations alone to the dict of a `kn.layers.NAFHead`.
        huber_delta: `"auto"` is one scale of the returns where they are scaled, and else 1. `None`
            is the paper's squared error.
        target_noise: The deviation of that noise. A parabola that is fitted across a cliff peaks
            too high, and with the paper's 0 the policy seeks such places out. `"auto"` is 0.3,
            as the default exploration has, or 0 with your own network.
        replay: `None` is the last 10,000 transitions.
        exploration: `None` is Gaussian noise, with `LayerNoise` if the network has noisy layers.
        noisy: Whether the default network is noisy. With `None`, only if `exploration` has
            `LayerNoise`.

    Examples:
        >>> agent = kn.agents.NAF(seed=0)
        >>> agent.build_for("Pendulum-v1")
        >>> agent.act(np.zeros(3)).shape
        (1,)
    """

    # A subclass that builds its own networks may give their outputs any meaning.
    _has_naf_network = False

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 1,  # Longer returns would include the exploration's noise.
        huber_delta: float | str | None = "auto",  # Else a few huge errors dominate the loss.
        target_noise: float | str = "auto",
        batch_size: int = 64,
        learning_starts: int = 1000,
        updates_per_step: float = 1.0,  # In continuous control, steps are the scarce thing.
        target_update_interval: int | None = 1,
        tau: float = 0.01,  # A horizon of 100 updates.
        average_updates: int | None = 2000,  # While the rate is high, `mu` jitters.
        replay: Replay | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        encoder: EncoderChoice = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network=network,
            gamma=gamma,
            n_step=n_step,
            batch_size=batch_size,
            learning_starts=learning_starts,
            updates_per_step=updates_per_step,
            target_update_interval=target_update_interval,
            tau=tau,
            replay=replay,
            exploration=exploration,
            encoder=encoder,
            hidden_units=hidden_units,
            noisy=noisy,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            seed=seed,
            **kwargs,
        )
        if huber_delta != "auto":
            huber_delta = checks.optional_positive("huber_delta", huber_delta)
        target_noise = checks.number_or_auto("target_noise", target_noise)
        self.add_settings(
            huber_delta=huber_delta,
            target_noise=target_noise,
            average_updates=checks.optional_integer("average_updates", average_updates),
        )
        self._delta = huber_delta
        if target_noise == "auto":
            target_noise = _ACTION_NOISE if network is None else 0.0
        self._smoothing = target_noise

    @property
    def huber_delta(self) -> Any:
        """The error at which the loss turns from squared to linear, in the rewards' units."""
        if self._delta != "auto":
            return self._delta
        return self.return_scale

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        q = _taken_values(batch, online(batch.observation))
        outputs = target(batch.next_observation)
        following = outputs["value"]
        if self._smoothing:
            following -= ops.sum(ops.square(self._smoothing * outputs["cholesky"]), (1, 2)) / 2
        error = losses.td_target(batch.reward, batch.discount, following) - q
        delta = None if self._delta is None else self.huber_delta / self.return_scale
        return losses.huber(error, delta), ops.abs(error)

    def objectives(self) -> list[Objective]:
        objectives = super().objectives()
        if self._has_naf_network and type(self).objectives is NAF.objectives:
            return logging_q_value(objectives, _taken_values)
        return objectives

    def decide(self, outputs: dict[str, Tensor], mask: None) -> dict[str, Tensor]:
        return {"action": outputs["mu"], "cholesky": outputs["cholesky"]}

    def scale_outputs(self, outputs: dict[str, Tensor], scale: Tensor) -> dict[str, Any]:
        scale = ops.cast(scale, outputs["mu"].dtype)
        cholesky = outputs["cholesky"] * ops.sqrt(scale)
        return outputs | {"value": outputs["value"] * scale, "cholesky": cholesky}

    def build_networks(self, spaces: Spaces, builder: Builder) -> None:
        actions = spaces.actions.require_kind(BoxActions, algorithm="NAF")
        size = actions.size
        network = self.resolve_setting("network", lambda: self._naf_network(actions, builder))
        target = Target(self.tau, self.target_update_interval)
        outputs = self.add_network("network", network, target=target)
        shapes = keras.tree.map_structure(lambda part: list(part.shape[1:]), outputs)
        wanted = {"value": [], "mu": [size], "cholesky": [size, size]}
        if not isinstance(shapes, dict) or any(shapes.get(k) != v for k, v in wanted.items()):
            raise ValueError(
                f"For {spaces.actions.space}, the network must give, after the batch axis, "
                f"the shapes {wanted}: end it in `kn.layers.NAFHead({size})`. Received: {shapes}"
            )
        self._has_naf_network = True

    def _naf_network(self, actions: BoxActions, builder: Builder) -> keras.Model:
        inputs, x = builder.observe()
        # LayerNormalization blurs a precise controller, so it is there only for parameter noise.
        layer_norm = any(isinstance(s, ParameterNoise) for s in self.exploration or ())
        x = builder.hidden_layers(
            x, hidden_units=self.hidden_units or (64, 64), layer_norm=layer_norm
        )
        builder.require_room_for(actions.size * (actions.size + 1) // 2)
        is_coupled = actions.size > 1
        outputs = NAFHead(
            actions.size,
            min_diagonal=_MIN_DIAGONAL / _FIRST_DIAGONAL if is_coupled else _MIN_DIAGONAL,
            noisy=bool(builder.noisy),
            seed=builder.seed(),
            name="head",
        )(x)
        cholesky = outputs["cholesky"]
        if is_coupled:
            cholesky = RelativeCoupling(_FIRST_DIAGONAL, _COUPLING_GAIN, name="coupling")(cholesky)
        low = np.nan_to_num(actions.low).tolist()
        high = np.nan_to_num(actions.high).tolist()
        mu = Bound(low, high, name="bound")(outputs["mu"])
        value = builder.to_returns(outputs["value"])
        cholesky = builder.to_returns(cholesky, power=0.5)
        return keras.Model(
            inputs, {"value": value, "mu": mu, "cholesky": cholesky}, name="naf_network"
        )

    def default_replay(self, capacity: int) -> Uniform:
        return Uniform(min(capacity, _MOST_STEPS))

    def default_exploration(self) -> list[Strategy]:
        # Noise covers the whole range during warm-up, and then stays wide enough to fit a parabola.
        spread = [(self.learning_starts, 1.0), (self.learning_starts + 1, _ACTION_NOISE)]
        return [LayerNoise(), GaussianNoise(spread)]

    def default_optimizer(self) -> keras.Optimizer:
        # `mu` needs a small final rate to become precise.
        return DecayingAdam(2e-3, decay_updates=25_000, floor=0.03)


def _taken_values(batch: Transition, outputs: dict[str, Tensor]) -> Tensor:
    return outputs["value"] + quadratic_advantage(outputs["mu"], outputs["cholesky"], batch.action)


@register
class RelativeCoupling(keras.layers.Layer):
    """Makes each entry below a Cholesky factor's diagonal a multiple of its column's diagonal.

    As free numbers, those entries grow faster than the diagonal. They then supply the curvature
    that a steep direction lacks, and the fit makes up for the false coupling by flattening another
    direction, whose action drifts to a bound and stays there for thousands of updates.

    Args:
        scale: Multiplies the whole factor.
        gain: Multiplies the entries below the diagonal.
    """

    def __init__(self, scale: float, gain: float, **kwargs: Any) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype} | kwargs)
        self.scale = scale
        self.gain = gain

    def call(self, cholesky: Tensor) -> Tensor:
        identity = np.eye(cholesky.shape[-1], dtype=self.compute_dtype)
        diagonal = ops.sum(cholesky * identity, axis=1, keepdims=True)
        unit_triangle = cholesky * (self.gain * (1 - identity)) + identity
        return self.scale * diagonal * unit_triangle

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scale": self.scale, "gain": self.gain}


@register
class Bound(keras.layers.Layer):
    """Clips to `[low, high]`, and adds a loss for what lay outside.

    A `tanh` saturates: an action that was driven to a bound early on would stay there for good.
    """

    def __init__(self, low: list[float], high: list[float], **kwargs: Any) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype} | kwargs)
        self.low = tuple(low)
        self.high = tuple(high)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        low = np.array(self.low, self.compute_dtype)
        high = np.array(self.high, self.compute_dtype)
        clipped = ops.minimum(ops.maximum(inputs, low), high)
        if training:
            self.add_loss(ops.mean(ops.square(inputs - clipped)))
        return clipped

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"low": list(self.low), "high": list(self.high)}
