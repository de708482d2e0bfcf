"""Plays episodes without learning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._policy import require_defined
from keras_noisy.envs import Fault, Stepper

# An episode this long is taken to have no end, unless its environment declares a higher limit.
_LONGEST_EPISODE = 1_000_000


def play(
    stepper: Stepper,
    make_actor: Callable[[], Actor],
    seed: int,
    step: int,
    episodes: int,
    limit: int | None = None,
    verbose: Any = 0,
) -> dict[str, Any]:
    """Returns what `Agent.evaluate` does. Episode `i` is reset with `seed + i`.

    Environments play in rounds of one episode each. Taking episodes as they end would favour the
    short ones.

    Raises:
        ValueError: If an episode has not ended after `limit` steps.
    """
    limit = limit or max(_LONGEST_EPISODE, stepper.max_episode_steps or 0)
    bar = ProgressBar(verbose, episodes, "episode")
    returns: list[float] = []
    lengths: list[int] = []
    actor = None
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
                actions = actor.act(stepper.view, stepper.started, step)
                require_defined(actor.results)
                rewards = stepper.step(actions)[1]
                for env in playing.copy():
                    totals[env] += float(rewards[env])
                    if env in stepper.ended or _is_dead_end(stepper, env):
                        score, counts[env] = stepper.score(env), time
                        totals[env] = totals[env] if score is None else score
                        playing.remove(env)
                if playing and time >= limit:
                    raise _endless(stepper.name, limit)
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
    return results | {"returns": returns}


def _is_dead_end(stepper: Stepper, env: int) -> bool:
    can_be_one = stepper.allows_dead_ends and stepper.spaces.mask_key is not None
    return can_be_one and not stepper.view[-1][env].any()


def _endless(name: str, limit: int) -> ValueError:
    return ValueError(
        f"An episode of {name} has not ended after {limit:,} steps, so it has no return to report. "
        "To score a fixed number of steps, wrap the environment in "
        "`gymnasium.wrappers.TimeLimit`. If it does end, raise `max_episode_steps` of `evaluate`."
    )
