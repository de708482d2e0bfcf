"""The default agents on mixed actions, on many decisions at once, and on goals.

    python benchmarks/structured.py plant-ppo plant-sac dials bits-12 bits-25 fetch-reach
    python benchmarks/structured.py bits-12 --seeds 0
    python benchmarks/structured.py --scaling

A task with a rule reports the agent's return as a share of the rule's, on the same episodes. A task
with goals reports the share of episodes that succeed. Gymnasium-Robotics 1.4 needs `mujoco<3.4`.
"""

import argparse
import functools
import time

import origin
from structured_tasks import BitFlipping, Dials, Plant, fetch_reach, rule_return

import keras_noisy as kn

ROWS = {
    "plant-ppo": (kn.agents.PPO, Plant, 400_000),
    "plant-sac": (kn.agents.SAC, Plant, 40_000),
    "dials": (kn.agents.DQN, Dials, 100_000),
    "bits-12": (kn.agents.DQN, functools.partial(BitFlipping, 12), 20_000),
    "bits-25": (kn.agents.DQN, functools.partial(BitFlipping, 25), 60_000),
    "bits-50": (kn.agents.DQN, functools.partial(BitFlipping, 50), 600_000),
    "fetch-reach": (kn.agents.SAC, fetch_reach, 20_000),
}
EPISODES, SEED = 100, 10_000


def score(agent, env) -> float:
    results = agent.evaluate(env, EPISODES, seed=SEED, verbose=0)
    if "success_rate" in results:
        return results["success_rate"]
    return results["episode_return"] / rule_return(env, EPISODES, SEED)


def learn(row: str, seeds: list[int]) -> None:
    agent_class, make_env, steps = ROWS[row]
    where = f"{origin.commit()}, {origin.processor()}"
    start = time.process_time()
    scores = []
    for seed in seeds:
        agent = agent_class(seed=seed)
        agent.fit(make_env(), steps, verbose=0)
        scores.append(f"{score(agent, make_env()):.2f}")
    seconds = (time.process_time() - start) / len(seeds)
    print(
        f"| {row} | {agent_class.__name__} | {steps:,} | {'; '.join(scores)} | {seconds:.0f} "
        f"| {where} |",
        flush=True,
    )


def time_updates() -> None:
    for dials in (5, 10, 20, 40):
        agent = kn.agents.DQN(seed=0, learning_starts=64, updates_per_step=64)
        agent.fit(Dials(dials), 80, verbose=0)
        before = agent.updates
        start = time.process_time()
        agent.fit(Dials(dials), 60, verbose=0)
        each = (time.process_time() - start) / (agent.updates - before)
        print(f"| {dials} | {each * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"of {list(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--scaling", action="store_true", help="time an update of 5 to 40 dials")
    options = parser.parse_args()
    for name in options.rows:
        learn(name, options.seeds)
    if options.scaling:
        time_updates()
