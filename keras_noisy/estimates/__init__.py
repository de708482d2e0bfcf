"""Internal: estimates a policy's return from a log, with no environment."""

from keras_noisy.estimates._judge import Judge
from keras_noisy.estimates._support import uncertainty_nearby
