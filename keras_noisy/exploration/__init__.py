"""Ways to explore. An agent's `exploration` is one of these, or a list of them."""

from keras_noisy.exploration._action_noise import (
    GaussianNoise,
    OrnsteinUhlenbeck,
    PinkNoise,
    PrecisionNoise,
)
from keras_noisy.exploration._experience import FROM_STEPS, Experience
from keras_noisy.exploration._layer_noise import LayerNoise
from keras_noisy.exploration._novelty import Novelty
from keras_noisy.exploration._own_loop import require_moving
from keras_noisy.exploration._parameter_noise import ParameterNoise
from keras_noisy.exploration._pink import next_pink, restart_pink
from keras_noisy.exploration._random_choice import Boltzmann, EpsilonGreedy, EpsilonZGreedy
from keras_noisy.exploration._strategy import (
    Choice,
    Context,
    Needs,
    Probe,
    Strategy,
    Traits,
    as_strategies,
    knows_chances,
    require_savable,
    show_steps,
)

__all__ = [
    "Boltzmann",
    "Context",
    "EpsilonGreedy",
    "EpsilonZGreedy",
    "GaussianNoise",
    "LayerNoise",
    "Needs",
    "Novelty",
    "OrnsteinUhlenbeck",
    "ParameterNoise",
    "PinkNoise",
    "PrecisionNoise",
    "Experience",
    "Strategy",
]


def __dir__() -> list[str]:
    return __all__
