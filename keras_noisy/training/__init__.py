"""Internal: the one training loop, its counters, and its bridge to Keras callbacks."""

from keras_noisy.training._budget import Budget, EpochBudget, OpenBudget, UpdateBudget
from keras_noisy.training._callbacks import Callbacks
from keras_noisy.training._diagnosis import AgentFacts, Diagnosis, ReplayFacts
from keras_noisy.training._game_logs import GameLogs
from keras_noisy.training._info_logs import InfoLogs, checked_info_keys
from keras_noisy.training._interaction import Interaction, resets_at_next_step
from keras_noisy.training._metrics import EpochMetrics, Logs
from keras_noisy.training._noise_logs import NoiseLogs
from keras_noisy.training._progress import Progress
from keras_noisy.training._run import Run
from keras_noisy.training._run_lock import ExpectedBackup, OpenRun, RunLock
from keras_noisy.training._streams import Streams
from keras_noisy.training._watcher import Watcher
