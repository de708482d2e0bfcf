"""Kernel regression, which has a closed form and so no learning rate, and no run that fails."""

import numpy as np

from keras_noisy.estimates._points import squared_distances

MOST_CENTRES = 400
# The ridges that `smoothed` chooses among, as shares of the mean eigenvalue.
_RIDGES = 10.0 ** np.arange(-5, 2, 0.5)


class Basis:
    """Functions of a point, one for each of some centres that are drawn from `points`.

    The kernel is Matérn's with a smoothness of 3/2, and is as wide as the points lie apart.
    """

    def __init__(
        self, points: np.ndarray, rng: np.random.Generator, centres: int = MOST_CENTRES
    ) -> None:
        drawn = points[rng.permutation(len(points))[: 4 * centres]]
        distinct = np.unique(drawn, axis=0)
        self._centres = distinct[rng.permutation(len(distinct))[:centres]].astype(np.float64)
        self._width = np.sqrt(squared_distances(self._centres, self._centres).mean()) or 1.0
        # These coordinates make a ridge penalise a function's roughness.
        values, vectors = np.linalg.eigh(self._kernel(self._centres))
        is_kept = values > 1e-8 * values.max()
        self._whitening = vectors[:, is_kept] / np.sqrt(values[is_kept])

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self._kernel(points.astype(np.float64)) @ self._whitening

    def _kernel(self, points: np.ndarray) -> np.ndarray:
        distances = np.sqrt(3 * squared_distances(points, self._centres)) / self._width
        return (1 + distances) * np.exp(-distances)


def smoothed(features: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns the fit at `queries`, with the ridge that generalised cross-validation prefers."""
    centre = features.mean(axis=0)
    centred = features - centre
    errors = targets - targets.mean()
    values, vectors = np.linalg.eigh(centred.T @ centred)
    values = np.maximum(values, 1e-12)
    along = vectors.T @ (centred.T @ errors)
    inverses = 1 / (values + _RIDGES[:, None] * values.mean())
    kept = values * inverses
    residuals = errors @ errors - (along**2 * inverses * (2 - kept)).sum(axis=1)
    freedom = np.maximum(len(targets) - 1 - 1.4 * kept.sum(axis=1), 1e-6)
    best = np.argmin(np.maximum(residuals, 1e-12 * (errors @ errors)) / freedom**2)
    return targets.mean() + (queries - centre) @ (vectors @ (along * inverses[best]))
