"""Compares `evaluate_offline` with the truth.

    python benchmarks/estimates.py one-step CartPole-v1 Pendulum-v1 Thermostat stopping conservatism

`one-step` draws 40 bandits, each with its own rewards, logger and policy. A task's name trains an
agent, logs it as it goes, and judges five of its checkpoints from that log. `stopping` trains on a
small pricing log, to the end and with `EarlyStopping`. `conservatism` trains on a large one.
"""

import argparse

import gymnasium as gym
import keras
import numpy as np
import origin
from gymnasium.spaces import Box, Discrete
from learning_runs import make_env
from scipy import special, stats

import keras_noisy as kn

BANDITS, FEATURES, ARMS = 40, 4, 4
STEPS = {"CartPole-v1": 15_000, "Pendulum-v1": 7_500, "Thermostat": 10_000}
LOGGED_STEPS, RANDOM_SHARE = 20_000, 0.3
PRICES = np.array([20.0, 30, 40, 50, 60])


def one_step(seed: int) -> str:
    space = Box(-np.inf, np.inf, (FEATURES,))
    network = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(ARMS)])
    agent = kn.agents.DQN(network)
    agent.build_for(observation_space=space, action_space=Discrete(ARMS))
    rows = []
    for number in range(BANDITS):
        rng = np.random.default_rng([seed, number])
        slopes, waves, logger, policy = rng.normal(size=(4, FEATURES, ARMS))
        size = rng.integers(500, 4000)
        x = rng.normal(size=(200_000, FEATURES))
        means = rng.uniform(0, 5) + x @ slopes / 2 + np.sin(x @ waves)
        network.set_weights([slopes + policy, np.zeros(ARMS)])
        chosen = (x @ (slopes + policy)).argmax(axis=1)
        truth = means[np.arange(len(x)), chosen].mean()

        chances = 0.9 * special.softmax(x[:size] @ logger * rng.random(), axis=1) + 0.1 / ARMS
        actions = rng.multinomial(1, chances).argmax(axis=1)
        probabilities = chances[np.arange(size), actions]
        rewards = means[np.arange(size), actions] + rng.normal(0, rng.uniform(0.2, 2), size)
        data = kn.Dataset(
            space,
            Discrete(ARMS),
            observations=x[:size],
            actions=actions,
            rewards=rewards,
            terminations=True,
            action_probabilities=probabilities,
        )
        found = agent.evaluate_offline(data)
        weighted = (actions == chosen[:size]) * rewards / probabilities
        plain_width = 2 * 1.96 * weighted.std(ddof=1) / np.sqrt(size)
        width = found["high"] - found["low"]
        rows.append((found["low"] <= truth <= found["high"], width / plain_width))
    holds, ratios = np.transpose(rows)
    return (
        f"The interval holds the truth {holds.sum():.0f} times of {BANDITS}. It is narrower than "
        f"importance sampling's {(ratios < 1).sum()} times, and {np.median(ratios):.2f} times as "
        "wide in the median."
    )


def write_log(agents: list, env: gym.Env, seed: int) -> kn.Dataset:
    """The agents take an episode each in turn, and some of their actions are random."""
    rng = np.random.default_rng(seed)
    env.action_space.seed(seed)
    rows = []
    episode = 0
    while len(rows) < LOGGED_STEPS:
        agent = agents[episode % len(agents)]
        observation, _ = env.reset(seed=1000 * seed + episode)
        episode += 1
        has_ended = False
        while not has_ended:
            is_random = rng.random() < RANDOM_SHARE
            action = env.action_space.sample() if is_random else agent.act(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, following, terminated, truncated))
            observation = following
            has_ended = terminated or truncated
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    return kn.Dataset(env.observation_space, env.action_space, **columns)


def ranking(task: str, seed: int) -> str:
    env = make_env(task)
    kind = kn.agents.SAC if isinstance(env.action_space, Box) else kn.agents.DQN
    learner = kind(seed=seed)
    saved = []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: saved.append(learner.get_weights())
    )
    learner.fit(env, STEPS[task], steps_per_epoch=STEPS[task] // 25, callbacks=[keep], verbose=0)

    def true_return(weights: list, episodes: int, first_seed: int) -> float:
        learner.set_weights(weights)
        return learner.evaluate(env, episodes, seed=first_seed, verbose=0)["episode_return"]

    # Five checkpoints whose returns are evenly spaced, as far as there are such.
    rough = np.array([true_return(weights, 5, 0) for weights in saved])
    agents = []
    truths = []
    for wanted in np.linspace(rough.min(), rough.max(), 5):
        nearest = np.nanargmin(np.abs(rough - wanted))
        rough[nearest] = np.nan
        agents.append(kind(seed=seed))
        agents[-1].build_for(env)
        agents[-1].set_weights(saved[nearest])
        truths.append(true_return(saved[nearest], 50, 10_000))
    data = write_log(agents, env, seed)
    found = [agent.evaluate_offline(data) for agent in agents]
    pairs = list(zip(truths, found, strict=True))
    correlation = stats.spearmanr(truths, [each["episode_return"] for each in found]).statistic
    holds = sum(each["low"] <= truth <= each["high"] for truth, each in pairs)
    cells = "; ".join(
        "{:.4g}: {episode_return:.4g} ({low:.4g} to {high:.4g})".format(truth, **each)
        for truth, each in pairs
    )
    return f"Rank correlation {correlation:.1f}. The interval holds {holds} of 5. {cells}"


def mean_profits(customers: np.ndarray) -> np.ndarray:
    """Returns what each price earns from each customer on average. Two features matter."""
    worth = 40 + 10 * customers[:, :1] + 5 * customers[:, 1:2]
    return (PRICES - 10) * special.expit((worth - PRICES) / 5)


def pricing_log(seed: int, rows: int) -> tuple[kn.Dataset, np.ndarray]:
    """Returns a log of random prices, and 20,000 other customers."""
    rng = np.random.default_rng(seed)
    customers = rng.normal(size=(rows + 20_000, 6))
    actions = rng.integers(len(PRICES), size=rows)
    margins = PRICES[actions] - 10
    chances = mean_profits(customers)[np.arange(rows), actions] / margins
    data = kn.Dataset(
        Box(-np.inf, np.inf, (6,)),
        Discrete(len(PRICES)),
        observations=customers[:rows],
        actions=actions,
        rewards=margins * (rng.random(rows) < chances),
        terminations=True,
        action_probabilities=1 / len(PRICES),
    )
    return data, customers[rows:]


def true_profit(agent, customers: np.ndarray) -> float:
    return mean_profits(customers)[np.arange(len(customers)), agent.act_batch(customers)].mean()


def stopping(seed: int) -> str:
    data, customers = pricing_log(seed, rows=2000)
    trained_on = kn.agents.DQN(seed=seed)
    trained_on.fit_offline(data, 20_000, verbose=0)
    train, held = data.split(0.2, seed=seed)
    stop = keras.callbacks.EarlyStopping(
        "val_episode_return", mode="max", patience=5, restore_best_weights=True
    )
    stopped = kn.agents.DQN(seed=seed)
    stopped.fit_offline(train, 20_000, validation_data=held, callbacks=[stop], verbose=0)
    profits = mean_profits(customers)
    return (
        f"Stopped early: {true_profit(stopped, customers):.2f}. "
        f"Trained on: {true_profit(trained_on, customers):.2f}. "
        f"The log: {profits.mean():.2f}. The best: {profits.max(axis=1).mean():.2f}."
    )


def conservatism(seed: int) -> str:
    data, customers = pricing_log(seed, rows=30_000)
    cells = []
    for weight in ("auto", 0.0, 1.0):
        agent = kn.agents.DQN(seed=seed)
        agent.fit_offline(data, 10_000, conservatism=weight, verbose=0)
        cells.append(f"`conservatism={weight!r}`: {true_profit(agent, customers):.2f}.")
    return f"{' '.join(cells)} The best: {mean_profits(customers).max(axis=1).mean():.2f}."


ROWS = {"one-step": one_step, "stopping": stopping, "conservatism": conservatism}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", choices=[*ROWS, *STEPS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    options = parser.parse_args()
    where = f"{origin.commit()}, {origin.processor()}"
    for name in options.rows:
        for seed in options.seeds:
            result = ROWS[name](seed) if name in ROWS else ranking(name, seed)
            print(f"| {name} | {seed} | {result} | {where} |", flush=True)
