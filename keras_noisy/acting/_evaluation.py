"""Plays episodes without learning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._episode_info import info_logs
from keras_noisy.acting._policy import require_defined
from keras_noisy.envs import Fault, Stepper

# An episode this long is taken to have no end, unless its environment declares a higher limit.
LONGEST_EPISODE = 1_000_000


def play(
    stepper: Stepper,
    make_actor: Callable[[], Actor],
    seed: int,
    step: int,
    episodes: int,
    limit: int | None = None,
    verbose: int | str = 0,
    info_keys: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns what `Agent.evaluate` does.

    The rows play in rounds of one episode each. Taking episodes as they end would favour the
    short ones.

    Args:
        stepper: The environments.
        make_actor: Called once, after the first reset, since the spaces are read from that.
        seed: Episode `i` is reset with `seed + i`.
        step: The step that the exploration's schedules see.
        episodes: How many to play.
        limit: The most steps of an episode.
        verbose, info_keys: As in `fit`. The stepper must have been opened with those keys.

    Raises:
        ValueError: If an episode has not ended after `limit` steps.
    """
    limit = limit or max(LONGEST_EPISODE, stepper.max_episode_steps or 0)
    bar = ProgressBar(verbose, episodes, "episode")
    returns: list[float] = []
    lengths: list[int] = []
    infos: list[dict[str, float]] = []
    actor = None
    while len(returns) < episodes:
        current = _Round(stepper, size=min(stepper.num_envs, episodes - len(returns)))
        try:
            stepper.reset(seed + len(returns))
            actor = actor or make_actor()
            stepper.use(actor.policy.spaces)
            current.play(actor, step, limit)
        except Fault as fault:
            where = f"Evaluation stopped at step {current.time} of episode {len(returns) + 1}"
            raise fault.within(where) from None
        returns += current.returns
        lengths += current.lengths
        infos += current.infos
        bar.advance(len(returns))
    results = {
        "episode_return": float(np.mean(returns)),
        "episode_return_std": float(np.std(returns)),
        "episode_length": float(np.mean(lengths)),
    }
    results |= info_logs(infos, info_keys, stepper.episode_infos.given)
    bar.report(results)
    bar.close()
    return results | {"returns": returns}


class _Round:
    """One episode in each of a stepper's first `size` rows."""

    def __init__(self, stepper: Stepper, size: int) -> None:
        self._stepper = stepper
        self.returns = [0.0] * size
        self.lengths = [0] * size
        self.infos: list[dict[str, float]] = []
        self.time = 0

    def play(self, actor: Actor, step: int, limit: int) -> None:
        stepper = self._stepper
        playing = list(range(len(self.returns)))
        while playing:
            if self.time >= limit:
                raise endless(stepper.name, limit)
            if stepper.ended:  # A `VectorEnv` cannot step only the unfinished environments.
                stepper.restart()
            self.time += 1
            actions = actor.act(stepper.view, stepper.started, step)
            require_defined(actor.results)
            rewards = stepper.step(actions).rewards
            for row in playing.copy():
                self.returns[row] += float(rewards[row])
                if row in stepper.ended or _is_dead_end(stepper, row):
                    self._finish(row)
                    playing.remove(row)

    def _finish(self, row: int) -> None:
        self.lengths[row] = self.time
        self.infos.append(self._stepper.episode_infos.take(row))
        score = self._stepper.score(row)
        if score is not None:
            self.returns[row] = score


def _is_dead_end(stepper: Stepper, row: int) -> bool:
    can_be_one = stepper.allows_dead_ends and stepper.spaces.mask_key is not None
    return can_be_one and not stepper.view[-1][row].any()


def endless(
    name: str, limit: int, remedy: str = "wrap the environment in `gymnasium.wrappers.TimeLimit`"
) -> ValueError:
    return ValueError(
        f"An episode of {name} has not ended after {limit:,} steps, so it has no return to report. "
        f"To score a fixed number of steps, {remedy}. If it does end, raise `max_episode_steps` of "
        "`evaluate`."
    )
