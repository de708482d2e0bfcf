"""Plays episodes without learning."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting._actor import Actor
from keras_noisy.envs import Fault, Stepper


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
    actor, cuts = None, 0
    while len(returns) < episodes:
        playing = list(range(min(stepper.num_envs, episodes - len(returns))))
        totals, counts, time = [0.0] * len(playing), [0] * len(playing), 0
        try:
            stepper.reset(seed + len(returns))
            actor = actor or make_actor()
            stepper.use(actor.policy.spaces)
            while playing:
                if stepper.ended:  # A `VectorEnv` cannot step only the unfinished environments.
                    stepper.restart()
                time += 1
                rewards = stepper.step(actor.act(stepper.view, stepper.started, step))[1]
                for env in playing.copy():
                    totals[env] += float(rewards[env])
                    if env in stepper.ended or time >= limit:
                        score, counts[env] = stepper.score(env), time
                        totals[env] = totals[env] if score is None else score
                        cuts += env not in stepper.ended
                        playing.remove(env)
        except Fault as fault:
            where = f"Evaluation stopped at step {time} of episode {len(returns) + 1}"
            raise fault.within(where) from None
        returns, lengths = returns + totals, lengths + counts
        bar.advance(len(returns))
    results = {
        "episode_return": float(np.mean(returns)),
        "episode_return_std": float(np.std(returns)),
        "episode_length": float(np.mean(lengths)),
    }
    bar.report(results)
    bar.close()
    warn_of_cuts(cuts, episodes, limit)
    return results | {"returns": returns}


def warn_of_cuts(cuts: int, episodes: int, limit: int) -> None:
    if cuts:
        warnings.warn(
            f"{cuts} of {episodes} episodes had not ended after {limit:,} steps, and were cut, so "
            "their returns are partial. Raise `max_episode_steps` of `evaluate`, or give the "
            "environment a `TimeLimit`.",
            stacklevel=5,
        )
