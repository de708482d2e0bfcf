"""Internal: lets networks learn in any units, from data with offsets, glitches and outliers."""

from keras_noisy.scaling._folds import Folds
from keras_noisy.scaling._history import BATCHES, LOGGED
from keras_noisy.scaling._moments import input_moments
from keras_noisy.scaling._return_scaling import ReturnScaling, ReturnSettings
from keras_noisy.scaling._scaling import Scaling
