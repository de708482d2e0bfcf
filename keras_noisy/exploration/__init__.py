"""Ways to explore. An agent's `exploration` is one of these, or a list of them."""

from keras_noisy.exploration._boltzmann import Boltzmann
from keras_noisy.exploration._epsilon_greedy import EpsilonGreedy
from keras_noisy.exploration._gaussian import GaussianNoise
from keras_noisy.exploration._layer_noise import LayerNoise
from keras_noisy.exploration._ornstein_uhlenbeck import OrnsteinUhlenbeck
from keras_noisy.exploration._parameter_noise import ParameterNoise
from keras_noisy.exploration._precision import PrecisionNoise
from keras_noisy.exploration._strategy import Context, Needs, Probe, Strategy, Traits, as_strategies

__all__ = [
    "Boltzmann",
    "Context",
    "EpsilonGreedy",
    "GaussianNoise",
    "LayerNoise",
    "Needs",
    "OrnsteinUhlenbeck",
    "ParameterNoise",
    "PrecisionNoise",
    "Strategy",
]
