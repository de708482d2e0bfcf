"""Tunes an agent with KerasTuner. It needs `pip install keras-tuner`.

Afterwards, `tensorboard --logdir logs` has a row for each trial in its HParams tab.
"""

import keras
import keras_tuner

import keras_noisy as kn


def build(hp):
    agent = kn.agents.DQN(n_step=hp.Choice("n_step", [1, 3]), seed=0)
    agent.compile(keras.optimizers.Adam(hp.Choice("learning_rate", [3e-4, 2e-3])))
    return agent


objective = keras_tuner.Objective("val_episode_return", "max")  # A tuner minimises unless told.
tuner = keras_tuner.GridSearch(build, objective, directory="tuning", overwrite=True)
tuner.search(  # It passes these to `fit`.
    "CartPole-v1",
    steps=10_000,
    validation_env="CartPole-v1",
    callbacks=[kn.callbacks.NoisyTensorBoard("logs")],
)
print(tuner.get_best_hyperparameters()[0].values)
[agent] = tuner.get_best_models()
print(agent.evaluate("CartPole-v1")["episode_return"])
