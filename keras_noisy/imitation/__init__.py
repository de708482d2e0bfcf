"""Internal: imitation problems, labelling by their teachers, and the labelled data set."""

from keras_noisy.imitation._dataset import Labels, read_dataset, write_dataset
from keras_noisy.imitation._feed import LabelFeed, Labelled
from keras_noisy.imitation._learning_rates import checked_steps, take_step
from keras_noisy.imitation._monitor import Monitor
from keras_noisy.imitation._ownership import require_same
from keras_noisy.imitation._penalties import PENALTIES
from keras_noisy.imitation._player import PlaySettings
from keras_noisy.imitation._policies import PoliciesBySize
from keras_noisy.imitation._problem import (
    Problem,
    by_name,
    identify_by,
    is_named,
    noting,
    owner_of,
)
from keras_noisy.imitation._source import Players, TeacherSource, teachers_on_workers
from keras_noisy.imitation._teachers import PlanningTeacher
