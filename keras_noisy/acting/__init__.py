"""Internal: from observations to actions, in training, in evaluation and in an export."""

from keras_noisy.acting._actor import Actor
from keras_noisy.acting._collector import Collector
from keras_noisy.acting._comparison import Comparison
from keras_noisy.acting._episode_info import info_logs, warn_of_missing_keys
from keras_noisy.acting._evaluation import play
from keras_noisy.acting._export import export
from keras_noisy.acting._external import ExternalCollector
from keras_noisy.acting._layer_probe import LayerProbe
from keras_noisy.acting._league import League, Version
from keras_noisy.acting._matches import play_games
from keras_noisy.acting._players import FunctionPlayer, Player, PolicyPlayer, RandomPlayer
from keras_noisy.acting._policies import OnePolicy, Policies
from keras_noisy.acting._policy import Policy, require_defined
from keras_noisy.acting._policy_model import policy_model
from keras_noisy.acting._recorder import first_bad_action
from keras_noisy.acting._sampling import PolicySampling
from keras_noisy.acting._seat import Seat
from keras_noisy.acting._self_play import collector_for
from keras_noisy.acting._serving import UserActors
from keras_noisy.acting._source import Episode, Experience, NoSource, Source
from keras_noisy.acting._squashed import SquashedGaussian, SquashedSampling
from keras_noisy.acting._squashed_mixed import MixedPolicy, MixedSampling
