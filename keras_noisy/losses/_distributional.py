"""Losses between distributions of returns."""

from keras import ops

from keras_noisy.losses._shapes import Tensor, alike, with_rank


def project(atoms: Tensor, probabilities: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
    """Returns the distribution of `reward + discount * Z` on evenly spaced `atoms (N,)`.

    `probabilities (B, N)` are those of `Z` on the same atoms. A value between two atoms is
    shared between them, and one outside goes to the edge (Bellemare et al., 2017).
    """
    atoms, reward, discount = with_rank(1, atoms=atoms, reward=reward, discount=discount)
    [probabilities] = with_rank(2, probabilities=probabilities)
    moved = ops.clip(reward[:, None] + discount[:, None] * atoms, atoms[0], atoms[-1])
    distance = ops.abs(moved[:, None, :] - atoms[None, :, None]) / (atoms[1] - atoms[0])
    return ops.sum(ops.relu(1.0 - distance) * probabilities[:, None, :], axis=-1)


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Returns the cross-entropy `(B,)` of `logits (B, N)` with the fixed distribution `target`."""
    logits, target = with_rank(2, logits=logits, target=target)
    return -ops.sum(ops.stop_gradient(target) * ops.log_softmax(logits), axis=-1)


def quantile_loss(
    quantiles: Tensor, target: Tensor, kappa: float = 1.0, taus: Tensor | None = None
) -> Tensor:
    """Returns the quantile Huber loss `(B,)` of `quantiles (B, N)` for fixed samples `(B, M)`.

    It is summed over the quantiles and averaged over the samples (Dabney et al., 2018). `taus` are
    the quantiles' levels, `(B, N)` or `(N,)`. `None` is the midpoints of `N` equal parts of [0, 1].
    """
    quantiles, target = with_rank(2, quantiles=quantiles, target=target)
    levels = _levels(quantiles, taus)
    fixed = ops.stop_gradient(quantiles)
    # The samples' axis comes first, since a sum over it then adds whole rows.
    error = ops.transpose(ops.stop_gradient(target))[:, :, None] - fixed
    limited = error if kappa is None else ops.minimum(ops.maximum(error, -kappa), kappa)
    pull = ops.where(error < 0, 1.0 - levels, levels) * limited
    loss = _mean_of_first_axis(pull * (error - 0.5 * limited))
    # The second term is 0, and gives the gradient with no backward pass over all the pairs.
    return ops.sum(loss - _mean_of_first_axis(pull) * (quantiles - fixed), axis=1)


def _mean_of_first_axis(values: Tensor) -> Tensor:
    """A matrix product is several times faster than XLA's reduction."""
    count = values.shape[0]
    if count is None:
        return ops.mean(values, axis=0)
    shares = ops.full((1, count), 1 / count, values.dtype)
    means = ops.matmul(shares, ops.reshape(values, (count, -1)))
    return ops.reshape(means, (-1, values.shape[2]))


def _levels(quantiles: Tensor, taus: Tensor | None) -> Tensor:
    count = quantiles.shape[1]
    if taus is None:
        return (ops.arange(count, dtype=quantiles.dtype) + 0.5) / count
    taus = ops.convert_to_tensor(taus)
    like = quantiles[0] if len(taus.shape) == 1 else quantiles
    _, taus = alike(quantiles=like, taus=taus)
    return ops.stop_gradient(taus)
