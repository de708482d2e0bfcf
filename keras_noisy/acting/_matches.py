"""Plays games of several seats without learning."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common.progress_bar import ProgressBar
from keras_noisy.acting._actor import Actor
from keras_noisy.acting._episode_info import info_logs
from keras_noisy.acting._evaluation import LONGEST_EPISODE, endless
from keras_noisy.acting._players import Player, PolicyPlayer
from keras_noisy.envs import Fault, GameStepper, Spaces


class _Score(NamedTuple):
    """How one seat fared in one game."""

    episode_return: float
    length: int
    info: dict[str, float]


def play_games(
    stepper: GameStepper,
    make_actor: Callable[[], Actor],
    make_opponent: Callable[[Spaces], Player] | None,
    seed: int,
    step: int,
    episodes: int,
    limit: int | None = None,
    verbose: int | str = 0,
    info_keys: Sequence[str] = (),
) -> dict[str, Any]:
    """As `play`. Against an opponent, the agent takes the seats in turn, one for each game."""
    bar = ProgressBar(verbose, episodes, "episode")
    games: list[dict[Hashable, _Score]] = []
    for number in range(episodes):
        try:
            stepper.reset(seed + number)
            if not number:
                actor = make_actor()
                agent = PolicyPlayer(actor.for_one_row, step)
                opponent = make_opponent(actor.policy.spaces) if make_opponent else None
            stepper.use(actor.policy.spaces)
            own_seat = stepper.seats[number % len(stepper.seats)]
            games.append(_play_game(stepper, agent, opponent, own_seat, limit or LONGEST_EPISODE))
        except Fault as fault:
            raise fault.within(f"Evaluation stopped in game {number + 1}") from None
        bar.advance(number + 1)

    by_seat = collections.defaultdict(list)
    for game in games:
        for seat, score in game.items():
            by_seat[seat].append(score.episode_return)
    seat_returns = {seat: float(np.mean(returns)) for seat, returns in by_seat.items()}
    scores = [score for game in games for score in game.values()]
    returns = [float(np.mean([x.episode_return for x in game.values()])) for game in games if game]
    results = {
        "episode_return": float(np.mean(list(seat_returns.values()) if opponent else returns)),
        "episode_return_std": float(np.std(returns)),
        "episode_length": float(np.mean([score.length for score in scores])),
    }
    given = {key for score in scores for key in score.info}
    stepper.episode_infos.given = tuple(given)
    results |= info_logs([score.info for score in scores], info_keys, given)
    bar.report(results)
    bar.close()
    return results | {"returns": returns, "seat_returns": seat_returns}


def _play_game(
    stepper: GameStepper, agent: Player, opponent: Player | None, own_seat: Hashable, limit: int
) -> dict[Hashable, _Score]:
    """Returns the scores of the agent's seats."""
    agent.begin_game()
    if opponent is not None:
        opponent.begin_game()
    scores: dict[Hashable, _Score] = {}
    game = stepper.game(copy=0)
    turn = next(game)
    while True:
        player = agent if opponent is None or turn.seat == own_seat else opponent
        if player is agent:
            total, length, info = scores.get(turn.seat, _Score(0.0, 0, {}))
            info.update((key, number) for _, key, number in turn.entries)
            scores[turn.seat] = _Score(total + turn.reward, length + (not turn.has_ended), info)
            if scores[turn.seat].length > limit:
                raise endless(stepper.name, limit)
        try:
            turn = game.send(None if turn.has_ended else player.move(turn))
        except StopIteration:
            return scores
