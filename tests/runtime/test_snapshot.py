import pickle

import keras
import numpy as np
import pytest

from keras_noisy.runtime import Snapshot, WeightsVersion


@pytest.fixture
def weight():
    return keras.Variable([1.0, 2.0])


@pytest.fixture
def snapshot(weight):
    return Snapshot([weight], WeightsVersion())


def seen(snapshot):
    [values] = snapshot.values()
    return values.tolist()


def test_it_reads_the_variables_again_only_when_the_version_has_moved(weight, snapshot):
    first = snapshot.values()
    weight.assign([3.0, 4.0])
    assert snapshot.values() is first
    snapshot.version.advance()
    assert seen(snapshot) == [3, 4]


def test_published_values_need_no_read_and_reach_other_snapshots(weight, snapshot):
    other = Snapshot([weight], snapshot.version)
    assert seen(other) == [1, 2]
    weight.assign([3.0, 4.0])
    snapshot.publish(np.float32([5, 6]))
    assert seen(snapshot) == [5, 6]
    assert seen(other) == [3, 4]


@pytest.mark.parametrize(
    ("handed_back", "has_other_writer", "expected"),
    [([5, 6], False, [5, 6]), ([5, 6], True, [3, 4]), (None, False, [3, 4])],
)
def test_a_release_trusts_a_burst_only_if_nothing_else_wrote(
    weight, snapshot, handed_back, has_other_writer, expected
):
    snapshot.hold()
    weight.assign([3.0, 4.0])
    if has_other_writer:
        snapshot.version.advance()
    assert seen(snapshot) == [1, 2]
    snapshot.release(handed_back and np.float32(handed_back))
    assert seen(snapshot) == expected


def test_a_pickled_copy_reads_its_own_variables(weight, snapshot):
    snapshot.publish(np.float32([5, 6]))
    assert seen(pickle.loads(pickle.dumps(snapshot))) == [1, 2]
