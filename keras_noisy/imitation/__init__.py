"""Internal: imitation problems, labelling by their teachers, and the labelled data set."""

from keras_noisy.imitation._dataset import read_dataset, require_same, write_dataset
from keras_noisy.imitation._feed import LabelFeed
from keras_noisy.imitation._learning_rates import checked_steps, take_step
from keras_noisy.imitation._penalties import PENALTIES
from keras_noisy.imitation._policies import Policies
from keras_noisy.imitation._problem import Problem, by_name, is_agent, monitored, noting
from keras_noisy.imitation._source import Player, TeacherSource
from keras_noisy.imitation._workers import RemoteTeacherSource
