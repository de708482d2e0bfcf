"""Plays episodes without learning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting._actor import Actor
from keras_noisy.envs import Stepper


def play(
    stepper: Stepper,
    make_actor: Callable[[], Actor],
    seed: int,
    step: int,
    episodes: int,
    limit: int = 30_000,
    verbose: Any = 0,
) -> dict[str, Any]:
    """Returns what `Agent.evaluate` does. Episode `i` is reset with `seed + i`.

    Environments play in rounds of one episode each. Taking episodes as they end would favour the
    short ones.
    """
    bar = ProgressBar(verbose, episodes, "episode")
    returns: list[float] = []
    lengths: list[int] = []
    actor = None
    while len(returns) < episodes:
        stepper.reset(seed + len(returns))
        actor = actor or make_actor()
        stepper.use(actor.policy.spaces)
        playing = list(range(min(stepper.num_envs, episodes - len(returns))))
        totals, counts = [0.0] * len(playing), [0] * len(playing)
        while playing:
            rewards = stepper.step(actor.act(stepper.view, stepper.started, step))[1]
            for env in playing.copy():
                totals[env] += rewards[env]
                counts[env] += 1
                if env in stepper.ended or counts[env] >= limit:
                    score = stepper.score(env)
                    totals[env] = np.asarray(totals[env] if score is None else score).item()
                    playing.remove(env)
        returns, lengths = returns + totals, lengths + counts
        bar.advance(len(returns))
    results = {
        "episode_return": float(np.mean(returns)),
        "episode_return_std": float(np.std(returns)),
        "episode_length": float(np.mean(lengths)),
    }
    bar.report(results)
    bar.close()
    return results | {"returns": returns}
