"""The average of the weights that an agent ends its epochs with."""

import keras
import pytest

from keras_noisy.learning import WeightAverage, _weight_average
from keras_noisy.runtime import WeightsVersion
from tests.helpers import assert_same, quick


class OneWeight:
    def __init__(self, span=400):
        self.model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        self.average = WeightAverage(self.model, span, WeightsVersion())

    @property
    def value(self):
        return self.model.weights[0].numpy().item()

    def train_to(self, value, updates):
        self.model.weights[0].assign([[value]])
        self.average.add(updates)


def test_it_is_a_plain_mean_until_its_span_is_full_and_then_forgets_slowly():
    one = OneWeight()
    one.train_to(1000, updates=399)  # A young network has no average.
    for number, value in enumerate([1, 2, 3, 6]):
        one.train_to(value, updates=10_000 + 100 * number)
    one.average.show()
    assert one.value == pytest.approx(3)
    one.average.resume()
    assert one.value == 6
    one.train_to(7, updates=10_400)
    one.average.show()
    assert one.value == pytest.approx(4)


def test_a_short_span_begins_early_and_is_read_often():
    one = OneWeight(span=100)
    for updates, value in [(99, 1000), (100, 1), (103, 1000), (104, 3)]:
        one.train_to(value, updates)
    one.average.show()
    assert one.value == 2


def shown_average():
    one = OneWeight()
    one.train_to(1, updates=10_000)
    one.train_to(3, updates=10_100)
    one.average.show()
    assert one.value == 2
    return one


def test_a_weight_that_the_user_assigned_or_froze_stays():
    one = shown_average()
    one.model.weights[0].assign([[9]])
    one.average.resume()
    assert one.value == 9
    one = shown_average()
    one.model.trainable = False
    one.average.resume()
    assert one.value == 2


def test_weights_in_other_units_are_not_mixed():
    one = shown_average()
    one.average.resume()
    with one.average.forgetting_if_changed():
        one.model.weights[0].assign([[3000]])
    one.average.show()
    assert one.value == 3000


def test_the_callbacks_and_the_user_get_the_average_and_training_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(_weight_average, "_FIRST_UPDATES", 0)
    monkeypatch.setattr(_weight_average, "_UPDATES_BETWEEN_READS", 1)
    monkeypatch.setattr(_weight_average, "_SHARE_OF_UPDATES", 1)
    fixed_units = {"normalize_observations": False, "normalize_rewards": False}
    plain = quick(average_updates=None, **fixed_units)
    agent = quick(**fixed_units)
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(agent.network.get_weights())
    )
    for each in (plain, agent):
        each.fit("CartPole-v1", 120, steps_per_epoch=40, callbacks=[watch] * (each is agent))
    assert_same(seen[-1], agent.network.get_weights())
    assert (agent.network.get_weights()[0] != plain.network.get_weights()[0]).any()

    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (plain, agent, loaded):
        each.fit("CartPole-v1", 40, verbose=0)
    assert_same(loaded.get_state(), agent.get_state())
    latest = agent.get_state()["average"]["latest"]
    assert_same(latest, [weight.numpy() for weight in plain.network.trainable_weights])

    before = agent.network.get_weights()
    agent.optimizer.learning_rate = 0.0
    agent.fit("CartPole-v1", 40, verbose=0)
    assert_same(agent.network.get_weights(), before)
