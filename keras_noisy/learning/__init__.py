"""Internal: turns an algorithm's objectives into compiled updates."""

from keras_noisy.learning._add_on import AddOn, AddOnNetworks, checked_add_ons
from keras_noisy.learning._add_ons import LARGEST_BONUS, AddOns
from keras_noisy.learning._decaying_adam import DecayingAdam
from keras_noisy.learning._gradients import Gradients
from keras_noisy.learning._inputs import Burst, Minibatch
from keras_noisy.learning._interface import LoopLearner
from keras_noisy.learning._learner import Learner, move_target
from keras_noisy.learning._objective import Objective
from keras_noisy.learning._optimizers import (
    Optimizers,
    inner_optimizer,
    rate_in_effect,
    require_one_rate,
    unbuilt_copy,
)
from keras_noisy.learning._step import Step
from keras_noisy.learning._weight_average import WeightAverage
