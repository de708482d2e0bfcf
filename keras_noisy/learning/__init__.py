"""Internal: turns an algorithm's objectives into compiled updates."""

from keras_noisy.learning._decaying_adam import DecayingAdam
from keras_noisy.learning._learner import Burst, Gradients, Learner
from keras_noisy.learning._objective import Minibatch, Objective
from keras_noisy.learning._optimizers import (
    Optimizers,
    inner_optimizer,
    rate_in_effect,
    require_one_rate,
    unbuilt_copy,
)
from keras_noisy.learning._step import Step
from keras_noisy.learning._update import Update
