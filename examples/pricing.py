"""From a table of offers to a pricing policy, an estimate of its profit, and an export."""

import keras
import numpy as np
import pandas as pd
from gymnasium import spaces

import keras_noisy as kn

# This stands for your own table. Each customer was offered one of four prices at random.
rng = np.random.default_rng(0)
frame = pd.DataFrame(
    {
        "region": pd.Categorical(rng.choice(["city", "coast", "country"], 6000)),
        "income": rng.normal(50_000, 12_000, 6000),
        "price": pd.Categorical(rng.choice([20, 30, 40, 50], 6000)),
        "probability": 0.25,
    }
)
worth = frame["income"] / 1500 + 10 * (frame["region"] == "city") + rng.normal(0, 4, 6000)
price = frame["price"].astype(float)
frame["profit"] = (price - 10) * (price < worth)

data = kn.Dataset(
    spaces.Dict(region=spaces.Discrete(3), income=spaces.Box(-np.inf, np.inf, (1,))),
    spaces.Discrete(4),
    observations=frame[["region", "income"]],
    actions=frame["price"],
    rewards=frame["profit"],
    terminations=True,
    action_probabilities=frame["probability"],
)
# The rows that pick the policy would flatter it, so the estimate gets rows of its own.
rest, test = data.split(0.2, seed=0)
train, held = rest.split(0.25, seed=0)

agent = kn.agents.DQN(seed=0)
stop = keras.callbacks.EarlyStopping(
    "val_episode_return", mode="max", patience=3, restore_best_weights=True
)
agent.fit_offline(train, updates=10_000, validation_data=held, callbacks=[stop])

estimate = agent.evaluate_offline(test)
print("Profit an offer: {episode_return:.2f}, from {low:.2f} to {high:.2f}".format(**estimate))
print("In the log: {logged_return:.2f}".format(**estimate))
agent.export("pricing_policy")
