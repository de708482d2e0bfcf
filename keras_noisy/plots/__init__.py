"""Figures of sigma and of returns, from a `History` or a CSV log. They need the `plot` extra."""

from keras_noisy.plots._figures import returns, sigma

__all__ = ["returns", "sigma"]


def __dir__() -> list[str]:
    return __all__
