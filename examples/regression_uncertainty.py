"""Fits a curve in plain Keras, with samples that agree on the data and spread out away from it.

python examples/regression_uncertainty.py [SEED ...]
"""

import sys

import keras
import numpy as np

import keras_noisy as kn

DISTANCES = {"on the data": (0, 1), "0 to 1 away": (1, 2), "1 to 3 away": (2, 4)}


def curve(x):
    return np.sin(3 * x)


def posterior_model():
    inputs = keras.Input((1,))
    hidden = keras.layers.Dense(64, "relu")(inputs)
    hidden = keras.layers.Dense(64, "relu")(hidden)
    # The head also takes the inputs, for its prior. `prior_scale` is in the targets' units.
    return keras.Model(inputs, kn.layers.PosteriorHead(1, prior_scale=1.0)(hidden, inputs))


def noisy_dense_model():
    hidden = [kn.layers.NoisyDense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((1,)), *hidden, kn.layers.NoisyDense(1)])


def train(model):
    """Fits the curve from -1 to 1. Each batch draws a new sample, so all learn to fit the data."""
    x = np.random.uniform(-1, 1, (512, 1))
    schedule = keras.optimizers.schedules.CosineDecay(0.01, decay_steps=1600)
    model.compile(keras.optimizers.Adam(schedule), "mse", steps_per_execution=16)
    model.fit(x, curve(x), batch_size=32, epochs=100, verbose=0)
    return model


def spread_and_error(model, near, far):
    """Returns the deviation of 32 samples and the error of their mean, where near < |x| < far."""
    x = np.concatenate([np.linspace(-far, -near), np.linspace(near, far)])[:, None]
    noises = [kn.layers.sample_noise(model, seed=seed) for seed in range(32)]
    samples = np.array([kn.layers.call_with_noise(model, x, noise) for noise in noises])
    return samples.std(0).mean(), np.abs(samples.mean(0) - curve(x)).mean()


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or [0]):
        for name, build in (("PosteriorHead", posterior_model), ("NoisyDense", noisy_dense_model)):
            keras.utils.set_random_seed(seed)
            model = train(build())
            print(f"{name}, seed {seed}")
            for where, bounds in DISTANCES.items():
                spread, error = spread_and_error(model, *bounds)
                print(f"  {where}: spread {spread:.3f}, error {error:.3f}")
