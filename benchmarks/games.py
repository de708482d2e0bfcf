"""The default agents on PettingZoo's games, with one shared policy.

    python benchmarks/games.py tic-tac-toe connect-four spread
    python benchmarks/games.py tic-tac-toe --seeds 0 --steps 30000

The opponents break their ties at random, so that the games differ.
"""

import argparse
import functools
import time

import numpy as np
import origin
import pettingzoo
from mpe2 import simple_spread_v4

import keras_noisy as kn

SEED = 10_000
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def move_values(own: frozenset, other: frozenset) -> dict[int, int]:
    """Returns what each free square of tic-tac-toe is worth to the mover, under perfect play."""
    values = {}
    for square in set(range(9)) - own - other:
        after = own | {square}
        has_won = any(after.issuperset(line) for line in LINES)
        values[square] = 1 if has_won else -max(move_values(other, after).values(), default=0)
    return values


def any_best(values: dict[int, int], rng: np.random.Generator) -> int:
    return rng.choice([move for move, value in values.items() if value == max(values.values())])


def perfect_move(observation: dict, rng: np.random.Generator) -> int:
    planes = observation["observation"].reshape(9, 2).T
    return any_best(move_values(*(frozenset(np.flatnonzero(x).tolist()) for x in planes)), rng)


def has_four(discs: np.ndarray) -> bool:
    padded = np.pad(discs, 3)
    return any(
        np.all([padded[3 + n * down :, 3 + n * right :][:6, :7] for n in range(4)], axis=0).any()
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    )


def drops(own: np.ndarray, other: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the mover's discs after a drop into each free column."""
    results = {}
    for column, free in enumerate(6 - (own | other).sum(axis=0)):
        if free:
            results[column] = own.copy()
            results[column][free - 1, column] = True
    return results


def two_ply_move(observation: dict, rng: np.random.Generator) -> int:
    """Wins if it can, and otherwise leaves no winning reply if it can."""
    own, other = np.moveaxis(observation["observation"].astype(bool), -1, 0)
    values = {
        column: 1 if has_four(after) else -any(map(has_four, drops(other, after).values()))
        for column, after in drops(own, other).items()
    }
    return any_best(values, rng)


def record(agent, env, opponent, games: int) -> str:
    if opponent != "random":
        opponent = functools.partial(opponent, rng=np.random.default_rng(SEED))
    returns = agent.evaluate(env, games, seed=SEED, opponent=opponent, verbose=0)["returns"]
    return " / ".join(f"{returns.count(result):,}" for result in (1, 0, -1))


def tic_tac_toe(seed: int, steps: int) -> str:
    env = pettingzoo.make("aec", "classic/tictactoe_v3")
    agent = kn.agents.DQN(seed=seed)
    agent.fit(env, steps, verbose=0)
    records = [record(agent, env, x, 2000) for x in ("random", perfect_move)]
    return "Random play: {}. Perfect play: {}".format(*records)


def connect_four(seed: int, steps: int) -> str:
    env = pettingzoo.make("aec", "classic/connect_four_v3")
    agent = kn.agents.DQN(seed=seed)
    agent.fit(env, steps, verbose=0)
    against_random = record(agent, env, "random", 1000)
    against_search = record(agent, env, two_ply_move, 200)
    return f"Random play: {against_random}. Two plies: {against_search}"


def to_nearest_free_landmark(env, observations: dict) -> dict:
    """Pairs agents and landmarks, the closest first, and steers with a brake."""
    offsets = np.array([seen[4:10].reshape(3, 2) for seen in observations.values()])
    distances = np.linalg.norm(offsets, axis=-1)
    actions = {}
    for _ in range(3):
        row, landmark = np.unravel_index(distances.argmin(), distances.shape)
        distances[row] = np.inf
        distances[:, landmark] = np.inf
        x, y = offsets[row, landmark] - 0.3 * observations[env.agents[row]][:2]
        actions[env.agents[row]] = int(np.argmax([0.03, -x, x, -y, y]))
    return actions


def at_random(env, observations: dict) -> dict:
    return {seat: env.action_space(seat).sample() for seat in observations}


def mean_return(env, rule, games: int) -> float:
    total = 0.0
    for number, seat in enumerate(env.possible_agents):
        env.action_space(seat).seed(SEED + number)
    for game in range(games):
        observations, _ = env.reset(seed=SEED + game)
        while env.agents:
            observations, rewards, *_ = env.step(rule(env, observations))
            total += np.mean(list(rewards.values()))
    return total / games


def spread(seed: int, steps: int) -> str:
    env = simple_spread_v4.parallel_env()
    agent = kn.agents.PPO(seed=seed)
    agent.fit(env, steps, verbose=0)
    own = agent.evaluate(env, 200, seed=SEED, verbose=0)["episode_return"]
    random, rule = (mean_return(env, x, 200) for x in (at_random, to_nearest_free_landmark))
    return f"{own:.1f}. Random play: {random:.1f}. The rule: {rule:.1f}"


ROWS = {
    "tic-tac-toe": (tic_tac_toe, 100_000),
    "connect-four": (connect_four, 300_000),
    "spread": (spread, 1_000_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    where = f"{origin.commit()}, {origin.processor()}"
    for name in options.rows:
        play, steps = ROWS[name]
        steps = options.steps or steps
        for seed in options.seeds:
            start = time.process_time()
            result = play(seed, steps)
            seconds = time.process_time() - start
            print(
                f"| {name} | {steps:,} | {seed} | {result} | {seconds:.0f} | {where} |", flush=True
            )
