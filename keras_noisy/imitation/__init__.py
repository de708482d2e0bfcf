"""Internal: imitation problems, labelling by their teachers, and the labelled data set."""

from keras_noisy.imitation._dataset import Labels, read_dataset, write_dataset
from keras_noisy.imitation._feed import LabelFeed
from keras_noisy.imitation._learning_rates import checked_steps, take_step
from keras_noisy.imitation._monitor import monitored
from keras_noisy.imitation._ownership import require_same
from keras_noisy.imitation._penalties import PENALTIES
from keras_noisy.imitation._policies import Policies
from keras_noisy.imitation._problem import (
    Problem,
    by_name,
    identify_by,
    is_agent,
    is_named,
    noting,
    owner_of,
)
from keras_noisy.imitation._source import Player, TeacherSource
from keras_noisy.imitation._workers import RemoteTeacherSource
