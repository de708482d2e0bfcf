"""Trains Imitation on two planning domains and on Taxi, and prints a line for each run.

    python benchmarks/imitation.py tireworld gripper taxi --seeds 100-102

Training time counts grounding, the teacher, tracing and compiling. Seeds below 100 are for
tuning, and seeds from 100 on are for reporting.
"""

import argparse
import runpy
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import keras_noisy as kn

EXAMPLES = Path(__file__).parent.parent / "examples"
GENERATORS = runpy.run_path(str(EXAMPLES / "pddl" / "generators.py"))
TAXI = runpy.run_path(str(EXAMPLES / "imitate_taxi.py"))
OBJECTIVES = ("any_good_action", "single_action", "max_advantage")


def stopwatch():
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: f"{time.perf_counter() - wall:.0f} s wall, {time.process_time() - cpu:.0f} s CPU"


def train_asnet(domain: str, sizes: range, seed: int) -> kn.agents.Imitation:
    elapsed = stopwatch()
    network = kn.planning.ASNet(GENERATORS["domain_path"](domain), seed=seed)
    agent = kn.agents.Imitation(network, l2=2e-4, seed=seed)
    logs = agent.fit([GENERATORS["load"](domain, n) for n in sizes], epochs=5, verbose=0).history
    print(
        f"{domain}, seed {seed}: trained in {elapsed()}, on {logs['dataset_size'][-1]} examples; "
        f"the last epoch's updates took {logs['train_seconds'][-1]:.1f} s",
        flush=True,
    )
    return agent


def tireworld(seed: int) -> None:
    agent, elapsed = train_asnet("triangle_tireworld", range(1, 4), seed), stopwatch()
    solved = {}
    for size in range(4, 21):
        problem = GENERATORS["load"]("triangle_tireworld", size)
        results = agent.evaluate(problem, episodes=30, seed=1000 * seed, verbose=0)
        solved[size] = round(30 * results["success_rate"])
    print(f"  runs of 30 that reached the goal, by size: {solved}")
    print(f"  mean cost at size 20: {-results['episode_return']:.1f}; evaluated in {elapsed()}")


def gripper(seed: int) -> None:
    agent = train_asnet("gripper", range(1, 5), seed)
    results = agent.evaluate(GENERATORS["load"]("gripper", 30), episodes=1, verbose=0)
    outcome = "solved" if results["success_rate"] else "not solved"
    print(f"  30 balls: {outcome} in {results['episode_length']:.0f} steps; the optimum is 89")


def taxi(seed: int) -> None:
    env, episodes, first = gym.make("Taxi-v4"), 1000, 1000 * seed
    costs = TAXI["action_costs"](env)
    teacher = np.mean([-costs[env.reset(seed=first + i)[0]].min() for i in range(episodes)])
    for objective in OBJECTIVES:
        elapsed, agent = stopwatch(), kn.agents.Imitation(objective=objective, seed=seed)
        agent.fit(kn.Problem(env, lambda state, info: costs[state]), epochs=30, verbose=0)
        seconds = elapsed()
        student, ppo = (
            player.evaluate(env, episodes, seed=first, verbose=0)["episode_return"]
            for player in (agent, kn.agents.PPO(agent.network, seed=seed))
        )
        print(
            f"taxi, seed {seed}, {objective}: teacher {teacher:.3f}, student {student:.3f} "
            f"({student / teacher:.1%}), PPO's start {ppo:.3f}; trained in {seconds}",
            flush=True,
        )


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (tireworld, gripper, taxi)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--seeds", default="100", help="one seed, or a range such as 100-102")
    options = parser.parse_args()
    low, _, high = options.seeds.partition("-")
    for name in options.tasks:
        for seed in range(int(low), int(high or low) + 1):
            tasks[name](seed)
