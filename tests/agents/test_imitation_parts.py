"""The parts of imitation that need no agent."""

import functools
import threading

import keras
import numpy as np
import pytest

from keras_noisy.envs import Spaces
from keras_noisy.imitation._costs import cost_label
from keras_noisy.imitation._dataset import Examples
from keras_noisy.imitation._fingerprint import fingerprint
from keras_noisy.imitation._ownership import reassigned
from tests.agents.corridor import Corridor, to_goal


@pytest.mark.parametrize(
    ("costs", "dead_end_cost", "expected"),
    [
        ([0.1 + 0.2, 0.3, np.inf], None, np.float32([0.3, 0.3, 500])),
        (np.float32([900, 900.0001, 901]), None, [900, 900, 901]),
        ([1e9 + 2, 1e9, 1e9 + 1], None, [2, 0, 1]),
        ([900, 800, 700], 850, [850, 800, 700]),
    ],
)
def test_a_label_keeps_ties_and_differences(costs, dead_end_cost, expected):
    label = cost_label(np.asarray(costs), np.ones(3, bool), dead_end_cost)
    np.testing.assert_array_equal(label.costs, expected)


def test_a_state_whose_legal_actions_are_all_dead_ends_has_no_label():
    legal = np.array([True, True, False])
    assert cost_label(np.array([np.inf, np.inf, 0]), legal, None) is None
    assert cost_label(np.array([9 - 1e-14, 10, 0]), legal, 9) is None


def defined(source, name):
    """Returns what a notebook's cell would define."""
    names = {"__name__": "notebook", "functools": functools}
    exec(source, names)
    return names[name]


def model(bias):
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    layer.build((None, 1))
    layer.bias.assign([bias])
    return layer


@pytest.mark.parametrize(
    "make",
    [
        Corridor,
        model,
        lambda x: functools.partial(to_goal, info=x),
        lambda x: lambda *_: x,
        lambda x: defined(f"def teach(*_): return {x}", "teach"),
        lambda x: defined(f"BEST = {x}\ndef teach(*_): return [BEST for _ in 'ab']", "teach"),
        lambda x: defined(f"@functools.cache\ndef teach(x): return teach(x) + {x}", "teach"),
        lambda x: defined(f"class Env:\n @property\n def goal(self): return {x}", "Env")(),
    ],
)
def test_a_fingerprint_is_equal_just_for_equal_contents(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_what_cannot_be_read_equals_nothing_else():
    assert fingerprint(threading.Lock()) != fingerprint(threading.Lock())


def test_examples_follow_their_owner_and_those_of_an_older_file_their_name():
    def examples(owner, *rows):
        made = Examples(Spaces(Corridor.observation_space, Corridor.action_space, None), owner)
        made.add(rows)
        return made

    data = {"a": examples("first", b"1"), "b": examples("second", b"2"), "c": examples(None, b"3")}
    blanks = {"a": examples("second"), "b": examples("new"), "c": examples("third")}
    found = {name: (x.owner, *x.counts) for name, x in reassigned(data, blanks).items()}
    assert found == {"a": ("second", b"2"), "a_2": ("first", b"1"), "c": ("third", b"3")}
