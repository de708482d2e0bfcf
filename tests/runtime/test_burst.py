import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_noisy.runtime import BurstRunner, NonFiniteUpdateError, Snapshot, WeightsVersion

pytestmark = pytest.mark.grappler


@pytest.mark.parametrize("mode", ["xla", "graph"])
@pytest.mark.parametrize("shape", [(3,), (2, 100, 100)])
def test_one_entry_that_is_not_finite_undoes_the_burst(mode, shape):
    weight = keras.Variable("zeros", shape, "float32")

    def update(row):
        weight.assign(row["value"])
        return {"loss": tf.zeros(())}

    runner = BurstRunner(
        update,
        length=1,
        guard=lambda: contextlib.nullcontext([weight]),
        snapshot=Snapshot([], WeightsVersion()),
        mode=mode,
    )
    largest = np.full((1, *shape), np.finfo("float32").max)
    runner.run({"value": largest}, {})
    for bad in (np.inf, -np.inf, np.nan):
        values = np.ones_like(largest)
        values.flat[-2] = bad
        with pytest.raises(NonFiniteUpdateError, match="a weight overflowed"):
            runner.run({"value": values}, {})
        np.testing.assert_array_equal(weight.numpy(), largest[0])


@pytest.mark.parametrize("mode", ["xla", "graph", "eager"])
@pytest.mark.parametrize("length", [1, 4])
def test_a_prefetched_input_gives_each_update_its_own_row(mode, length):
    runner = BurstRunner(
        lambda row: {"loss": row["early"] + row["late"]},
        length=length,
        guard=lambda: contextlib.nullcontext([]),
        snapshot=Snapshot([], WeightsVersion()),
        mode=mode,
        prefetched=["early"],
    )
    for count in range(1, length + 1):
        rows = np.float32([1, 2, 3, 4])[:count]
        results, _ = runner.run({"early": rows, "late": 10 * rows}, {})
        assert results["loss"].tolist() == [11, 22, 33, 44][:count]
