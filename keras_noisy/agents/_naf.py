"""Q-learning for continuous actions, with a normalised advantage function."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents import _networks
from keras_noisy.agents._bound import Bound
from keras_noisy.agents._off_policy import OffPolicyAgent
from keras_noisy.agents._optimizer import DecayingAdam
from keras_noisy.exploration import GaussianNoise, LayerNoise, ParameterNoise, Strategy
from keras_noisy.layers import NAFHead
from keras_noisy.layers._naf import quadratic_advantage
from keras_noisy.replay import Transition, Uniform

Tensor = Any

_VALUE_GAIN = 20.0


@register
class NAF(OffPolicyAgent):
    """Q-learning in which Q is quadratic in the action, so its peak is known (Gu et al., 2016).

    `Q(s, a)` is fitted to `R + discount * V_target(s')`. The network's [-1, 1] spans each finite
    range of the actions. The arguments are those of `DQN`.

    Args:
        network: Maps observations alone to the dict of a `kn.layers.NAFHead`.
        huber_delta: `None` is the paper's squared error.
        exploration: `None` is Gaussian noise, with `LayerNoise` if the network has noisy layers.
        noisy: Whether the default network is noisy. `None` is only if `exploration` has
            `LayerNoise`.

    Examples:
        >>> agent = kn.agents.NAF(seed=0)
        >>> agent.build_for("Pendulum-v1")
        >>> agent.act(np.zeros(3)).shape
        (1,)
    """

    _family = "NAF"

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 1,  # Further steps would count the noise as the policy.
        huber_delta: float | None = 1.0,  # Else a few runaway states drown out the rest.
        batch_size: int = 64,
        learning_starts: int = 1000,
        updates_per_step: float = 1.0,  # Continuous control is short of steps, not of time.
        target_update_interval: int | None = 1,
        tau: float = 0.01,  # A horizon of 100 updates.
        replay: Uniform | None = None,
        exploration: Strategy | Sequence[Strategy] | None = None,
        hidden_units: int | Sequence[int] | None = None,
        noisy: bool | None = None,
        normalize_observations: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            network,
            gamma=gamma,
            n_step=n_step,
            batch_size=batch_size,
            learning_starts=learning_starts,
            updates_per_step=updates_per_step,
            target_update_interval=target_update_interval,
            tau=tau,
            replay=replay,
            exploration=exploration,
            hidden_units=hidden_units,
            noisy=noisy,
            normalize_observations=normalize_observations,
            seed=seed,
            **kwargs,
        )
        delta = None if huber_delta is None else checks.positive("huber_delta", huber_delta)
        self._declare(huber_delta=delta)

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        outputs = online(batch.observation)
        q = outputs["value"] + quadratic_advantage(outputs["mu"], outputs["cholesky"], batch.action)
        following = target(batch.next_observation)["value"]
        error = losses.td_target(batch.reward, batch.discount, following) - q
        return losses.huber(error, self.huber_delta), ops.abs(error)

    def _decide(self, outputs: dict[str, Tensor], mask: None) -> dict[str, Tensor]:
        return {"action": outputs["mu"], "cholesky": outputs["cholesky"]}

    def _build(self) -> None:
        if not self._spaces.actions.continuous:
            raise ValueError(
                "NAF needs a Box of actions. Use `kn.agents.DQN` for Discrete ones. "
                f"Received: {self._spaces.actions.space}"
            )
        super()._build()

    def _check_outputs(self) -> None:
        size, shapes = self._spaces.actions.size, self._policy.output_shapes
        wanted = {"value": [], "mu": [size], "cholesky": [size, size]}
        if not isinstance(shapes, dict) or any(shapes.get(k) != v for k, v in wanted.items()):
            raise ValueError(
                f"For {self._spaces.actions.space}, the network must give, after the batch axis, "
                f"the shapes {wanted}: end it in `kn.layers.NAFHead({size})`. Received: {shapes}"
            )

    def _default_network(self, seeds: _networks.Seeds) -> keras.Model:
        actions, noisy = self._spaces.actions, self._wants_noise(by_default=False)
        inputs, x = _networks.observe(self._spaces, seeds, not self.normalize_observations)
        # LayerNormalization blurs a precise controller, so it is there only for parameter noise.
        normalize = any(isinstance(s, ParameterNoise) for s in self._settings["exploration"] or ())
        widths = self.hidden_units or (64, 64)
        x = _networks.hidden_layers(x, widths, seeds, noisy=noisy, normalize=normalize)
        outputs = NAFHead(actions.size, noisy=noisy, seed=next(seeds), name="head")(x)
        low, high = (np.nan_to_num(bound).tolist() for bound in (actions.low, actions.high))
        mu = Bound(low, high, name="bound")(outputs["mu"])
        # If V lags above its targets, the advantage makes up the gap by driving `mu` away.
        value = keras.layers.Rescaling(_VALUE_GAIN, dtype=mu.dtype, name="value_gain")(
            outputs["value"]
        )
        return keras.Model(inputs, outputs | {"mu": mu, "value": value}, name="naf_network")

    def _default_exploration(self) -> list[Strategy]:
        gaussian = GaussianNoise(0.3)  # Enough spread to see the curvature of Q.
        return [LayerNoise(), gaussian] if self._policy.noise_layout.size else [gaussian]

    def _default_optimizer(self) -> keras.Optimizer:
        # The small final rate is what places `mu` precisely.
        return DecayingAdam(2e-3, decay_updates=25_000, floor=0.03)
