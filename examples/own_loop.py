"""A heater that calls the agent once a minute, with a safety rule that may overrule it."""

import numpy as np
from gymnasium import spaces

import keras_noisy as kn

MINUTES, WANTED, TOO_HOT = 12_000, 21.0, 26.0

agent, rng, celsius = kn.agents.DQN(seed=0), np.random.default_rng(0), 15.0
with agent.interact(spaces.Box(-20, 50, (1,)), spaces.Discrete(2)) as run:
    for _ in range(MINUTES):
        asked = run.act([celsius])
        heating = 0 if celsius > TOO_HOT else asked
        celsius += 0.02 * (5 - celsius) + 0.8 * heating + rng.normal(0, 0.05)
        run.observe(-abs(celsius - WANTED), [celsius], False, False, action=heating)

print({degrees: ("off", "on")[agent.act([degrees])] for degrees in range(18, 25)})
