"""The normalised-advantage head."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.layers._arguments import Activation, Regularizer
from keras_noisy.layers._head import Head
from keras_noisy.layers._noisy import Shape, Tensor

_LOG_DIAGONAL_LIMIT = 7.0


def quadratic_advantage(mu: Tensor, cholesky: Tensor, actions: Tensor) -> Tensor:
    """Returns `-|cholesky^T (actions - mu)|^2 / 2` for each row."""
    offset = ops.expand_dims(ops.cast(actions, mu.dtype) - mu, -1)
    return -0.5 * ops.sum(ops.square(ops.sum(cholesky * offset, axis=-2)), axis=-1)


@register
class NAFHead(Head):
    """A Q-function that is quadratic in a continuous action (Gu et al., 2016).

    `Q = value - |cholesky^T (action - mu)|^2 / 2`, so `mu` is the best action.

    Call it as `head(features, actions=None)`. It returns a dict of `value (B,)`, `mu (B, d)` and
    `cholesky (B, d, d)`, and with actions also `advantage (B,)` and `q (B,)`. `cholesky` is lower
    triangular, filled row by row, and its diagonal is `exp` of a value clipped to [-7, 7]. Under
    mixed precision the outputs are float32, since the square would overflow float16.

    Args:
        action_dim: The dimension `d` of an action.
        covariance: `"full"` or `"diagonal"`.
        mu_activation: Activation of `mu`; `"tanh"` keeps it within [-1, 1].
        min_diagonal: Added to the diagonal of `cholesky`. Where Q is flat, `mu` has no gradient.
        noisy: Whether the sub-layers `value`, `mu` and `cholesky` are `NoisyDense`.
        sigma0: As in `NoisyDense`.
        kernel_regularizer: Regularizer of every sub-layer's kernel.
        seed: Seeds the initial weights and the noise.
        **kwargs: `factorized`, `per_sample` and `sigma_regularizer`, and `Layer`'s arguments.

    Examples:
        >>> head = kn.layers.NAFHead(2)
        >>> sorted(head(np.ones((5, 8)), np.zeros((5, 2))))
        ['advantage', 'cholesky', 'mu', 'q', 'value']
    """

    def __init__(
        self,
        action_dim: int,
        *,
        covariance: str = "full",
        mu_activation: Activation = None,
        min_diagonal: float = 0.0,
        noisy: bool = False,
        sigma0: float | None = None,
        kernel_regularizer: Regularizer = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            noisy=noisy, sigma0=sigma0, kernel_regularizer=kernel_regularizer, seed=seed, **kwargs
        )
        self.action_dim = checks.integer("action_dim", action_dim)
        self.covariance = checks.choice("covariance", covariance, ("full", "diagonal"))
        self.mu_activation = keras.activations.get(mu_activation)
        self.min_diagonal = checks.number("min_diagonal", min_diagonal)
        self.supports_masking = False

    def _positions(self) -> tuple[np.ndarray, ...]:
        """Returns the row and column in the matrix of each output of the `cholesky` sub-layer."""
        if self.covariance == "full":
            return np.tril_indices(self.action_dim)
        return np.diag_indices(self.action_dim)

    def build(self, features_shape: Shape) -> None:
        if len(features_shape) != 2 or isinstance(features_shape[0], list | tuple):
            raise ValueError(
                f"Call '{self.name}' as head(features, actions), with features of shape "
                f"(batch, features). Received features of shape {features_shape}."
            )
        self.value = self._dense("value", features_shape, 1)
        # Small initial weights: a quadratic that starts flat or off centre pushes `mu` out of
        # range.
        self.mu = self._dense("mu", features_shape, self.action_dim, self.mu_activation, gain=0.1)
        self.cholesky = self._dense("cholesky", features_shape, len(self._positions()[0]), gain=0.1)

    def call(
        self, features: Tensor, actions: Tensor | None = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        value = ops.cast(self.value(features, training=training), self.variable_dtype)
        mu = ops.cast(self.mu(features, training=training), self.variable_dtype)
        entries = ops.cast(self.cholesky(features, training=training), self.variable_dtype)
        rows, columns = self._positions()
        size = self.action_dim
        bounded = ops.clip(entries, -_LOG_DIAGONAL_LIMIT, _LOG_DIAGONAL_LIMIT)
        entries = ops.where(rows == columns, ops.exp(bounded) + self.min_diagonal, entries)
        # Build the matrix with a gather. Cells with no entry index a zero appended at the end.
        places = np.full((size, size), len(rows), np.int32)
        places[rows, columns] = np.arange(len(rows))
        entries = ops.concatenate([entries, ops.zeros_like(entries[:, :1])], 1)
        cholesky = ops.reshape(ops.take(entries, places.ravel(), 1), (-1, size, size))
        outputs = {"value": ops.squeeze(value, -1), "mu": mu, "cholesky": cholesky}
        if actions is not None:
            if len(actions.shape) != 2 or actions.shape[1] != size:
                raise ValueError(
                    f"`actions` must have shape (batch, {size}). Received: {tuple(actions.shape)}"
                )
            outputs["advantage"] = quadratic_advantage(mu, cholesky, actions)
            outputs["q"] = outputs["value"] + outputs["advantage"]
        return outputs

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "action_dim": self.action_dim,
            "covariance": self.covariance,
            "mu_activation": keras.activations.serialize(self.mu_activation),
            "min_diagonal": self.min_diagonal,
        }
