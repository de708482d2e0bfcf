"""Learns Triangle Tireworld on three small problems, and solves one that the teacher cannot."""

import runpy
from pathlib import Path

import keras

import keras_noisy as kn

PDDL = Path(__file__).parent / "pddl"
DOMAIN = PDDL / "triangle_tireworld.pddl"
generate = runpy.run_path(str(PDDL / "generators.py"))["triangle_tireworld"]


def problem_of(size):
    path = Path(f"triangle_tireworld_{size}.pddl")
    path.write_text(generate(size))
    return kn.planning.load(DOMAIN, path)


if __name__ == "__main__":
    agent = kn.agents.Imitation(kn.planning.ASNet(DOMAIN, seed=0), l2=2e-4, seed=0)
    agent.compile(jit_compile=False)  # XLA would take longer to compile than it saves here.
    agent.fit([problem_of(size) for size in (1, 2, 3)], epochs=3)
    agent.save("tireworld.keras")

    agent, large = keras.saving.load_model("tireworld.keras"), problem_of(10)
    print("Success rate:", agent.evaluate(large, episodes=30, verbose=0)["success_rate"])
    observation, _ = large.env.reset(seed=0)
    for _ in range(5):
        action = agent.act(observation)
        print(large.env.action_names[action])
        observation, _, terminated, *_ = large.env.step(action)
        if terminated:
            break
