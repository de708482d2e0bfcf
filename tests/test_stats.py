import itertools

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from keras_noisy.stats import compare


def test_the_table_by_hand():
    result = compare({"noisy": [[9, 2], [3, 100]], "plain": [[3, 1]]})
    assert result.iqm == {"noisy": 6, "plain": 2} and result.runs == {"noisy": 2, "plain": 1}
    # The first task has a win and a tie, and the second two wins.
    assert result.improvement == {("noisy", "plain"): 0.875, ("plain", "noisy"): 0.125}
    # One resample in 16 is 3, 3, 2, 2, and one is 9, 9, 100, 100.
    assert result.interval["noisy"] == (2.5, 54.5)
    assert np.isnan(result.interval["plain"]).all()
    assert str(result).splitlines() == [
        "       runs  IQM  95% interval  P(> noisy)  P(> plain)",
        "noisy     2    6   2.5 to 54.5           -        0.88",
        "plain     1    2       unknown        0.12           -",
    ]


@pytest.mark.parametrize("shape", [(3, 1), (5, 3), (7, 2), (40, 3)])
def test_it_agrees_with_naive_references(shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(np.arange(shape[1]), size=shape), rng.normal(size=(4, shape[1]))
    result = compare({"a": a, "b": b})
    assert_allclose(result.iqm["a"], scipy.stats.trim_mean(a, 0.25, None))
    wins = [x > y for t in range(shape[1]) for x, y in itertools.product(a[:, t], b[:, t])]
    assert_allclose(result.improvement["a", "b"], np.mean(wins))

    def iqm(*tasks, axis):
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    reference = scipy.stats.bootstrap(tuple(a.T), iqm, method="percentile", rng=rng)
    assert_allclose(result.interval["a"], reference.confidence_interval, atol=0.03)


def test_runs_are_drawn_within_each_task():
    assert compare({"a": [[0, 10]] * 5}).interval["a"] == (5, 5)


def test_an_interval_depends_on_the_seed_and_not_on_the_rivals():
    a, b = np.random.default_rng(0).normal(size=(2, 20))
    alone = compare({"a": a}).interval["a"]
    assert alone == compare({"b": b, "a": a}).interval["a"] != compare({"a": a}, 1).interval["a"]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({}, "a dict of names"),
        ([1, 2], "a dict of names"),
        ({"a": []}, "at least one score"),
        ({"a": 3}, r"the shape \(\)"),
        ({"a": np.ones((2, 2, 2))}, r"the shape \(2, 2, 2\)"),
        ({"a": [[1, 2], [3]]}, "every task in every run"),
        ({"a": [{"episode_return": 1}]}, "must be numbers"),
        ({"a": [[1, 2], [np.nan, 3]]}, r"'a' must be finite. Received nan at \[1, 0\]"),
        ({"a": [1, np.inf]}, "must be finite"),
        ({"a": [1, 2], "b": [[1, 2]]}, "same number of tasks"),
    ],
)
def test_bad_scores_are_named(scores, message):
    with pytest.raises(ValueError, match=message):
        compare(scores)
