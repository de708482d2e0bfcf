import itertools

import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN, Summary
from keras_noisy.envs import Spaces
from keras_noisy.layers import layers_by_path
from keras_noisy.networks import Builder
from tests.helpers import Random


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def built(space, **settings):
    agent = DQN(hidden_units=4, seed=0, **settings)
    agent.build_for(Random(space))
    return agent


def encoder_for(space):
    """Returns the part of a default network that reads `space`, with no agent around it."""
    builder = Builder(
        spaces=Spaces(space, Discrete(2), mask_key=None),
        seeds=itertools.count(),
        normalize_observations="auto",
        normalize_rewards="auto",
        recurrent=False,
        hidden_units=None,
        noisy=None,
    )
    return keras.Model(*builder.observe())


def convolutions(network):
    return [x for x in layers_by_path(network).values() if x.name.startswith("conv_")]


@pytest.mark.parametrize(
    ("space", "seen", "depth"),
    [
        (pixels(4, 40, 40, 3), (40, 40, 12), 2),
        (pixels(4, 3, 40, 48), (40, 48, 12), 2),
        (pixels(40, 48, 3, 4), (40, 48, 12), 2),
        (pixels(40, 40), (40, 40, 1), 2),
        (pixels(8, 8, 8, 3), (8, 8, 24), 1),
        (Box(0, 1, (4, 12, 8, 8), bool), (8, 8, 48), 1),
        (Box(0, 1, (2, 2, 9, 7, 1)), (9, 7, 4), 1),
    ],
)
def test_frames_are_convolved_over_their_height_and_width(space, seen, depth):
    found = convolutions(encoder_for(space))
    assert (found[0].input.shape[1:], len(found)) == (seen, depth)


@pytest.mark.parametrize(
    "space",
    [
        kn.envs.DeepSea(40).observation_space,
        Box(0, 1, (40, 40)),
        Box(0, 255, (40, 40)),
        MultiBinary((40, 40)),
        pixels(8, 128),
        pixels(4, 4, 4, 3),
    ],
)
def test_tables_and_flags_stay_dense(space):
    assert not convolutions(encoder_for(space))


def test_stacked_frames_become_channels_with_each_pixel_in_its_place():
    frames = pixels(2, 6, 7, 3).sample()
    network = encoder_for(pixels(2, 6, 7, 3))
    x = frames[None].astype("float32")
    for name in ("channels_last", "planes"):
        x = network.get_layer(name)(x)
    assert_allclose(x[0], np.concatenate(frames, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((4, 36, 36), ["standardize", "channels_last", "conv_1", "conv_2", "flatten"]),
        ((12, 8, 8), ["standardize", "conv_1", "flatten"]),
    ],
)
def test_three_axes_get_no_further_layers(shape, names):
    assert [x.name for x in encoder_for(pixels(*shape)).layers[1:]] == names


def test_the_summary_says_how_a_default_network_reads_each_image():
    space, lines = Dict(board=pixels(12, 8, 8), speed=Box(0, 1, (2,))), []
    agent = built(space)
    agent.summary(print_fn=lambda text, **_: lines.append(text))
    expected = " Image 'board': (12, 8, 8) is read as 12 x 8 (axes 0 and 1) with 8 channels"
    assert [line for line in lines if line.startswith(" Image")] == [expected]
    own = DQN(agent.network)
    own.build_for(Random(space))
    assert "Image 'board'" not in Summary(own).describe()


@pytest.mark.parametrize("settings", [{}, {"sequence_length": 2}])
def test_the_bursts_of_a_grid_compile_whole(settings):
    assert Summary(built(pixels(7, 7, 3), **settings)).learner().mode() == "xla"


def test_a_recurrent_agent_learns_from_frames():
    space = Dict(grey=pixels(16, 16), stacked=pixels(2, 3, 6, 6), seed=0)
    agent = DQN(
        hidden_units=8, noisy=False, sequence_length=2, learning_starts=20, batch_size=8, seed=0
    )
    agent.compile("sgd", steps_per_execution=2, run_eagerly=True)
    agent.build_for(Random(space))
    before = [layer.get_weights()[0] for layer in convolutions(agent.network)]
    agent.fit(Random(space), 24, verbose=0)
    for old, layer in zip(before, convolutions(agent.network), strict=True):
        assert not np.array_equal(old, layer.get_weights()[0])
    steps = [space.sample() for _ in range(6)]
    values = agent.predict({key: [[step[key] for step in steps]] for key in space})
    assert len(before) == 2
    assert_array_equal([agent.act(step) for step in steps], values[0].argmax(1))


def test_only_a_large_grid_of_dqn_is_blurred():
    def is_blurred(agent, side):
        agent.build_for(Random(pixels(side, side, 2)))
        return "blur" in layers_by_path(agent.network)

    assert is_blurred(DQN(hidden_units=4), side=8)
    assert not is_blurred(DQN(hidden_units=4), side=7)
    assert not is_blurred(kn.agents.PPO(hidden_units=4), side=8)


def test_the_blur_spreads_a_cell_along_both_axes_within_its_channel():
    maps = np.zeros((1, 2, 3, 2), np.float32)
    maps[0, 0, 0, 1] = 1
    near, far = np.exp(-1 / 2), np.exp(-2)
    down = np.array([1.5, near]) / np.hypot(1.5, near)
    edge = np.sqrt(1.5**2 + near**2 + far**2)
    across = [1.5 / edge, near / np.sqrt(1.5**2 + 2 * near**2), far / edge]
    blurred = np.asarray(kn.layers.Blur(deviation=1.0)(maps))[0]
    assert_allclose(blurred[..., 1], np.outer(down, across), rtol=1e-5)
    assert not blurred[..., 0].any()
