"""Trains Imitation on two planning domains and on Taxi, and prints a table row for each run.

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
from learning import seed_range

import keras_noisy as kn

EXAMPLES = Path(__file__).parent.parent / "examples"
GENERATORS = runpy.run_path(str(EXAMPLES / "pddl" / "generators.py"))
TAXI = runpy.run_path(str(EXAMPLES / "imitate_taxi.py"))
OBJECTIVES = ("any_good_action", "single_action", "max_advantage")


def stopwatch():
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: f"{time.perf_counter() - wall:.0f} | {time.process_time() - cpu:.0f}"


def train_asnet(domain: str, sizes: range, seed: int) -> tuple[kn.agents.Imitation, str]:
    elapsed = stopwatch()
    network = kn.planning.ASNet(GENERATORS["domain_path"](domain), seed=seed)
    agent = kn.agents.Imitation(network, l2=2e-4, seed=seed)
    agent.fit([GENERATORS["load"](domain, n) for n in sizes], epochs=5, verbose=0)
    return agent, elapsed()


def report(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def tireworld(seed: int) -> None:
    agent, seconds = train_asnet("triangle_tireworld", range(1, 4), seed)
    solved = []
    for size in range(4, 21):
        problem = GENERATORS["load"]("triangle_tireworld", size)
        results = agent.evaluate(problem, episodes=30, seed=1000 * seed, verbose=0)
        solved.append(round(30 * results["success_rate"]))
    result = f"The goal in at least {min(solved)} of 30 runs on every size from 4 to 20"
    report("Triangle Tireworld, sizes 1 to 3", seed, seconds, result)


def gripper(seed: int) -> None:
    agent, seconds = train_asnet("gripper", range(1, 5), seed)
    results = agent.evaluate(GENERATORS["load"]("gripper", 30), episodes=1, verbose=0)
    outcome = "solved" if results["success_rate"] else "not solved"
    result = f"30 balls {outcome} in {results['episode_length']:.0f} steps; the optimum is 89"
    report("Gripper, 1 to 4 balls", seed, seconds, result)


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
        result = f"Returns {student:.2f}, PPO from it {ppo:.2f}, and the teacher {teacher:.2f}"
        report(f"Taxi-v4, `{objective}`", seed, seconds, result)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (tireworld, gripper, taxi)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--seeds", default="100", help="one seed, or a range such as 100-102")
    options = parser.parse_args()
    print("| Trained on | Seed | Training, wall s | CPU s | Result |\n|---|---|---|---|---|")
    for name in options.tasks:
        for seed in seed_range(options.seeds):
            tasks[name](seed)
