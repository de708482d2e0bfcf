"""The argument `encoder`, and the defaults that follow from a screen."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.agents import DQN, NAF, PPO, SAC, TD3, ActorCritic, PosteriorDQN, Summary
from tests.distributed.in_process import InProcess
from tests.helpers import Random, assert_same

SCREEN = Box(0, 255, (36, 36, 2), np.uint8)
TORQUE = Box(-1, 1, (1,))
EARLY = {"learning_starts": 8, "batch_size": 4, "updates_per_step": 0.5}


class Spot(gym.Env):
    """Shows a bright spot on a fixed pattern, and pays 1 for naming the half that it is in."""

    observation_space = Box(0, 255, (36, 36), np.uint8)
    action_space = Discrete(2)
    pattern = np.random.default_rng(0).integers(100, size=(36, 36), dtype=np.uint8)
    brightness = 150

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, self.column = self.np_random.integers(34, size=2)
        screen = self.pattern.copy()
        screen[row : row + 3, self.column : self.column + 3] += self.brightness
        return screen, {}

    def step(self, action):
        reward = float(action == (self.column >= 17))
        return self.reset()[0], reward, True, False, {}


def built(agent_class, space=SCREEN, **settings):
    agent = agent_class(hidden_units=4, seed=0, **settings)
    actions = TORQUE if agent_class in (SAC, TD3, NAF) else Discrete(3)
    agent.build_for(observation_space=space, action_space=actions)
    return agent


def eager(agent, optimizer=None):
    agent.compile(optimizer, steps_per_execution=2, run_eagerly=True)
    return agent


def small_encoder(space):
    return keras.Sequential([keras.Input(space.shape), keras.layers.Conv2D(2, 5, 4, name="own")])


@pytest.mark.parametrize(
    ("shape", "patches"),
    [
        ((84, 84, 4), [(4, 4), (3, 3)]),
        ((3, 210, 160), [(6, 6), (5, 4)]),
        ((5, 16, 1), [(1, 2), (1, 1)]),
    ],
)
def test_patches_grow_with_the_image(shape, patches):
    network = built(DQN, Box(0, 255, shape, np.uint8), encoder="patches").network
    found = [network.get_layer(name) for name in ("conv_1", "conv_2")]
    assert [layer.kernel_size for layer in found] == patches
    assert [layer.strides for layer in found] == patches


def test_patches_see_the_corners_of_an_image_that_they_do_not_divide():
    agent = built(DQN, Box(0, 1, (41, 37, 1)))
    images = np.zeros((3, 41, 37, 1))
    images[1, 0, 0] = 1
    images[2, -1, -1] = 1
    blank, first, last = agent.predict(images)
    assert (first != blank).all() and (last != blank).all()


@pytest.mark.parametrize(
    ("encoder", "shape", "features", "weights"),
    [
        ("nature", (84, 84, 4), 7 * 7 * 64, 77_984),
        ("nature", (7, 7, 4), 64, 77_984),
        ("impala", (64, 64, 3), 8 * 8 * 32, 97_600),
    ],
)
def test_a_named_encoder_is_that_of_its_paper(encoder, shape, features, weights):
    network = built(NAF, Box(0, 255, shape, np.uint8), encoder=encoder).network
    flatten = network.get_layer("flatten")
    trained = keras.Model(network.input, flatten.output).trainable_weights
    assert flatten.output.shape[1] == features
    assert sum(np.prod(weight.shape) for weight in trained) == weights


@pytest.mark.parametrize("agent_class", [PosteriorDQN, ActorCritic, kn.agents.Imitation])
def test_a_function_gets_each_image_with_its_channels_last(agent_class):
    seen = []
    space = Dict(frames=Box(0, 9, (2, 3, 8, 9), np.uint8), speed=Box(0, 1, (2,)))

    def encoder(space):
        seen.append(space)
        return small_encoder(space)

    agent = built(agent_class, space, encoder=encoder)
    assert seen == [Box(0, 9, (8, 9, 6), np.uint8)]
    if agent_class is ActorCritic:
        assert "8 x 9" in kn.agents.Summary(agent).describe()["Image 'frames'"]


@pytest.mark.parametrize(
    ("settings", "space", "message"),
    [
        ({"encoder": "resnet"}, SCREEN, "must be one of"),
        ({"encoder": keras.layers.Flatten()}, SCREEN, "lambda space: layer"),
        ({"encoder": lambda space: None}, SCREEN, "must return a Keras layer"),
        ({"encoder": keras.layers.Flatten}, SCREEN, "`encoder` is called with the image's space"),
        ({"encoder": "nature"}, Box(0, 1, (4,)), "the observation has none"),
        ({"encoder": "nature", "network": keras.Sequential()}, SCREEN, "passed your own"),
    ],
)
def test_an_encoder_that_cannot_apply_is_refused(settings, space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DQN(**settings).build_for(observation_space=space, action_space=Discrete(2))


def test_an_agent_with_a_function_is_saved_without_it(tmp_path):
    env = Random(SCREEN)
    agent = eager(DQN(encoder=lambda space: small_encoder(space), hidden_units=4, **EARLY))
    with pytest.raises(ValueError, match="`encoder=` again"):
        DQN.from_config(agent.get_config()).build_for(env)
    agent.fit(env, 12, verbose=0)
    agent.save(tmp_path / "agent.keras")
    images = np.stack([SCREEN.sample(), SCREEN.sample()])
    loaded = [keras.saving.load_model(tmp_path / "agent.keras"), DQN(), DQN(encoder=small_encoder)]
    for other in loaded[1:]:
        other.load_weights(tmp_path / "agent.keras")
    for other in loaded:
        assert_array_equal(other.predict(images), agent.predict(images))
    with pytest.raises(ValueError, match="saved with {'encoder': 'function'}"):
        DQN(encoder="nature").load_weights(tmp_path / "agent.keras")


@pytest.mark.parametrize(
    ("agent_class", "others", "settings"),
    [
        (PPO, ["value"], {"rollout_steps": 8, "update_epochs": 1, "sequence_length": 2}),
        (SAC, ["critic_1", "critic_2"], EARLY),
    ],
)
def test_an_actor_and_its_critics_share_one_encoder_also_when_loaded(
    agent_class, others, settings, tmp_path
):
    space = Dict(screen=SCREEN, speed=Box(0, 1, (2,)))
    env = Random(space, TORQUE)
    agent = eager(agent_class(hidden_units=4, seed=0, **settings))
    agent.fit(env, 12, verbose=0)
    agent.save(tmp_path / "agent.keras")
    fresh = agent_class()
    fresh.load_weights(tmp_path / "agent.keras")
    for each in (agent, keras.saving.load_model(tmp_path / "agent.keras"), fresh):
        assert_same(each.get_weights(), agent.get_weights())
        kernels = [id(x) for x in each.network.trainable_weights if len(x.shape) == 4]
        assert len(kernels) == 2
        for name in others:
            shared = set(map(id, each.get_network(name).trainable_weights))
            shared &= set(map(id, each.network.trainable_weights))
            assert len(shared) == 4 and shared >= set(kernels)


def test_only_the_critics_train_their_shared_encoder_and_each_target_follows_it():
    class ActorAlone(TD3):
        def objectives(self):
            return super().objectives()[1:]

    for agent_class, is_trained in ((TD3, True), (ActorAlone, False)):
        agent = eager(agent_class(hidden_units=4, tau=1.0, policy_delay=1, seed=0, **EARLY))
        agent.build_for(Random(SCREEN, TORQUE))
        layers = [agent.network.get_layer(name) for name in ("conv_2", "head")]
        before = [layer.kernel.numpy() for layer in layers]
        agent.fit(Random(SCREEN, TORQUE), 12, verbose=0)
        changed = [(x.kernel.numpy() != old).any() for x, old in zip(layers, before, strict=True)]
        assert changed == [is_trained, True]
        for name in ("network", "critic_1", "critic_2"):
            target = agent.get_network(name, target=True).get_layer("conv_2")
            assert_array_equal(target.kernel, layers[0].kernel)


def test_a_grid_is_shared_only_with_an_encoder():
    grid = Box(0, 9, (7, 7, 3), np.uint8)
    for encoder in (None, "patches"):
        agent = built(PPO, grid, encoder=encoder)
        is_shared = agent.network.get_layer("conv_1") is agent.value_network.get_layer("conv_1")
        assert is_shared == (encoder is not None)


def test_the_background_comes_off_and_later_statistics_change_no_output():
    env = Spot()
    env.brightness = 40
    agent = eager(DQN(hidden_units=4, seed=0, **EARLY | {"learning_starts": 40}))
    agent.compile(keras.optimizers.SGD(1e-3, clipvalue=1e-20))  # Updates count, and move nothing.
    agent.fit(env, 42, verbose=0)
    layer = agent.network.get_layer("standardize")
    screens = np.stack([env.reset()[0] for _ in range(4)])
    values = agent.predict(screens)
    # The spot's 9 pixels are all that is left. Rare values lie five deviations out.
    assert_allclose(
        np.sort(np.reshape(layer(screens), (4, -1)))[:, -10:], [[0] + [5] * 9] * 4, rtol=0.02
    )

    env.brightness = 70
    agent.fit(env, 10, verbose=0)
    assert_array_equal(layer.read().centre, Spot.pattern)
    assert_allclose(layer.read().gain, 5 / 70, rtol=0.02)
    offset = agent.predict(screens) - values  # The mean return may have moved.
    assert_allclose(offset, offset.mean(), atol=1e-4)


def settings_of(agent):
    names = "n_step", "double", "batch_size", "learning_starts", "updates_per_step"
    return [getattr(agent, name) for name in (*names, "target_update_interval")]


def test_the_settings_follow_the_space_unless_they_are_given():
    usual = [3, True, 64, 1000, 0.5, 25]
    assert settings_of(DQN()) == settings_of(built(DQN, Box(0, 9, (7, 7, 3)))) == usual
    assert settings_of(built(kn.agents.Rainbow)) == [20, True, 32, 5000, 0.25, 250]
    assert settings_of(built(DQN)) == [10, True, 32, 5000, 0.25, 250]
    agent = DQN.from_config(DQN(n_step=3, target_update_interval=None).get_config())
    agent.build_for(Random(SCREEN))
    assert settings_of(agent) == [3, True, 32, 5000, 0.25, None]
    with pytest.raises(ValueError, match="batch_size"):
        SAC(batch_size="auto")


@pytest.mark.parametrize(("change", "rate"), [(None, 1e-3), (1e-5, 1e-5)])
def test_the_default_rate_follows_the_space_though_compile_comes_first(change, rate):
    agent = DQN(hidden_units=4)
    agent.compile(jit_compile=False)
    if change:
        agent.optimizer.learning_rate = change
    agent.build_for(Random(SCREEN))
    assert float(agent.optimizer.learning_rate) == pytest.approx(rate)


def test_a_screen_is_learned_in_xla_while_numpy_acts():
    lines = Summary(built(DQN, Box(0, 255, (4, 64, 64), np.uint8))).describe()
    assert lines["Acts with"] == "NumPy"
    assert lines["Learns with"].startswith("XLA") and lines["Learns with"].endswith("collects")


def test_workers_collect_from_a_screen():
    agent = DQN(hidden_units=4, seed=0)
    agent.fit(Spot, 16, workers=InProcess(1), verbose=0)
    assert len(agent.replay) >= 16


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tf_saved_model", "litert", "onnx"])
def test_a_screens_policy_is_exported(format, tmp_path):
    agent = DQN(hidden_units=4, seed=0)
    agent.fit(Random(Box(0, 255, (2, 41, 37), np.uint8)), 20, verbose=0)
    path = tmp_path / {"litert": "policy.tflite", "onnx": "policy.onnx"}.get(format, "policy")
    agent.export(path, format)  # It compares the file's actions with the agent's.
    assert path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("agent_class", "steps"), [(DQN, 7000), (PPO, 4000)])
def test_the_defaults_find_a_small_spot(agent_class, steps):
    agent = agent_class(seed=100)
    agent.fit(Spot(), steps, verbose=0)
    assert agent.evaluate(Spot(), 200, verbose=0)["episode_return"] > 0.9
