"""Internal: what an agent learns from, and when."""

from keras_noisy.feeds._feed import Feed, spread_rows
from keras_noisy.feeds._logged import LoggedFeed
from keras_noisy.feeds._replay import ReplayFeed
from keras_noisy.feeds._rollout import Rollout
from keras_noisy.feeds._rollout_feed import RolloutFeed
from keras_noisy.feeds._traced_columns import (
    ChangeObservations,
    change_observations,
    flatten_time,
    sequences_to_transitions,
)
from keras_noisy.feeds._value_limits import ValueLimits
