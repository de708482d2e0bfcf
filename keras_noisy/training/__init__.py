"""Internal: the one training loop, its counters, and its bridge to Keras callbacks."""

from keras_noisy.training._backups import ExpectedBackup
from keras_noisy.training._budget import Budget, EpochBudget, OpenBudget, UpdateBudget
from keras_noisy.training._callbacks import Callbacks
from keras_noisy.training._interaction import Interaction, Started, resets_at_next_step
from keras_noisy.training._loop import run_through, training
from keras_noisy.training._progress import Logs, Progress, Streams, Tally
from keras_noisy.training._run_lock import OpenRun, RunLock
