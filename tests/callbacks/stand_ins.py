"""A plain model, and a `fit` that calls the callbacks as Keras does and traces nothing."""

import keras

import keras_noisy as kn
from tests.helpers import Counter


def plain(sigma0=0.5):
    layer = kn.layers.NoisyDense(2, sigma0=sigma0, name="only")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def pretend_fit(model, *callbacks, epochs=1, steps_per_epoch=1):
    """Each epoch counts some updates, and shrinks sigma a little."""
    hooks = keras.callbacks.CallbackList(list(callbacks), model=model)
    sigma = model.layers[0].kernel_sigma
    hooks.on_train_begin()
    for epoch in range(epochs):
        hooks.on_epoch_begin(epoch)
        model.optimizer.iterations.assign_add(steps_per_epoch)
        sigma.assign(0.99 * sigma)
        hooks.on_epoch_end(epoch, {"loss": 1.0})
    hooks.on_train_end()
    return model


def small_dqn(**settings):
    """An agent with one noisy layer, which only collects unless `settings` say otherwise."""
    network = keras.Sequential([keras.Input((1,)), kn.layers.NoisyDense(2, name="only")])
    defaults = {"learning_starts": 999, "batch_size": 4, "seed": 0}
    agent = kn.agents.DQN(network, **defaults | settings)
    agent.compile("sgd", run_eagerly=True)
    return agent


def small_log():
    """Two episodes of `Counter`, as a data set."""
    return kn.Dataset(
        Counter.observation_space,
        Counter.action_space,
        observations=[[0], [1], [0], [1]],
        actions=[0, 1, 1, 0],
        rewards=[0, 1, 0, 0],
        next_observations=[[1], [2], [1], [2]],
        terminations=[0, 1, 0, 1],
    )
