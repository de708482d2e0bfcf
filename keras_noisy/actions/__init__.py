"""Internal: one class for each kind of action space, and the distributions of its policies."""

from keras_noisy.actions._actions import Actions, Part, Reference, actions_for
from keras_noisy.actions._box import BoxActions
from keras_noisy.actions._choices import ChoiceActions
from keras_noisy.actions._decisions import ManyDecisions, OneDecision
from keras_noisy.actions._discrete import DiscreteActions
from keras_noisy.actions._distribution import Distribution
from keras_noisy.actions._hand_over import read_as_squashed
from keras_noisy.actions._mixed import MixedActions
from keras_noisy.actions._multi_binary import MultiBinaryActions
from keras_noisy.actions._multi_discrete import MultiCategorical, MultiDiscreteActions
