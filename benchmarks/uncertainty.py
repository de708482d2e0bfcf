"""Shows how far the spread of noisy samples follows what a model knows.

    python benchmarks/uncertainty.py
    python benchmarks/uncertainty.py regression

The first draws the last figure of docs/reading-sigma.md. The second runs
examples/regression_uncertainty.py on five seeds, and prints the ranges of its results.
"""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_noisy as kn

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs/images"
SIZE, SEED = 20, 100


def spread(agent: kn.agents.PosteriorDQN) -> np.ndarray:
    """Returns, for each cell, the deviation of Q over 64 samples, averaged over the actions."""
    cells = np.eye(SIZE**2, dtype=np.float32).reshape(-1, SIZE, SIZE)
    noises = (kn.layers.sample_noise(agent.network, seed=seed) for seed in range(64))
    values = [kn.layers.call_with_noise(agent.network, cells, noise) for noise in noises]
    return np.std(values, axis=0).mean(-1).reshape(SIZE, SIZE)


def posterior_dqn() -> None:
    agent, maps = kn.agents.PosteriorDQN(seed=SEED), {}
    env = kn.envs.DeepSea(SIZE, mapping_seed=SEED)
    agent.build_for(env)

    def measure(epoch: int = 0, logs: object = None) -> None:
        if agent.env_steps in (0, 2000, 10_000, 60_000):
            maps[agent.env_steps] = values = spread(agent)
            visited = agent.replay.get_state()["columns"]["observation_0"].any(0)
            parts = {"visited": values[visited], "unvisited": values[~visited]}
            shown = [
                f"{x.size} {name} cells: {x.mean():.2f}" for name, x in parts.items() if x.size
            ]
            print(f"Step {agent.env_steps:,}:", "; ".join(shown))

    measure()
    agent.fit(
        env, 60_000, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=measure)], verbose=0
    )
    figure = Figure((9, 2.5), layout="constrained")
    panels = figure.subplots(1, len(maps))
    for panel, (step, values) in zip(panels, maps.items(), strict=True):
        image = panel.imshow(values, vmin=0, vmax=1.2)
        panel.set(title=f"step {step:,}", xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label="spread of Q")
    figure.savefig(IMAGES / "spread.png", dpi=90)


def regression() -> None:
    example = runpy.run_path(str(ROOT / "examples/regression_uncertainty.py"))
    found: dict[str, list] = {where: [] for where in example["DISTANCES"]}
    seeds = range(SEED, SEED + 5)
    for seed in seeds:
        for build in (example["posterior_model"], example["noisy_dense_model"]):
            keras.utils.set_random_seed(seed)
            model = example["train"](build())
            for where, bounds in example["DISTANCES"].items():
                found[where].append(example["spread_and_error"](model, *bounds))
    print("| Where | `PosteriorHead` spread | Error | `NoisyDense` spread | Error |")
    print("|---|---|---|---|---|")
    for where, values in found.items():
        columns = np.reshape(values, (len(seeds), -1)).T
        cells = " | ".join(f"{x.min():.3f} to {x.max():.3f}" for x in columns)
        print(f"| {where.capitalize()} | {cells} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["regression"]:
        regression()
    else:
        posterior_dqn()
