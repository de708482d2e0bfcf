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
    """How one seat fared in one stay in a game."""

    seat: Hashable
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
    games: list[list[_Score]] = []
    for number in range(episodes):
        try:
            stepper.reset(seed + number)
            if not number:
                actor = make_actor()
                agent = PolicyPlayer(actor.for_one_row, step)
                opponent = make_opponent(actor.policy.spaces) if make_opponent else None
            stepper.use(actor.policy.spaces)
            # A seat may take no part in this game. The agent then tries the next.
            for place in range(number, number + len(stepper.seats)):
                own_seat = stepper.seats[place % len(stepper.seats)]
                game = _play_game(stepper, agent, opponent, own_seat, limit or LONGEST_EPISODE)
                if game:
                    break
                stepper.reset(seed + number)
            games.append(game)
        except Fault as fault:
            raise fault.within(f"Evaluation stopped in game {number + 1}") from None
        bar.advance(number + 1)

    scores = [score for game in games for score in game]
    by_seat = collections.defaultdict(list)
    for score in scores:
        by_seat[score.seat].append(score.episode_return)
    seat_returns = {seat: float(np.mean(returns)) for seat, returns in by_seat.items()}
    returns = [float(np.mean([score.episode_return for score in game])) for game in games]
    counted = list(seat_returns.values()) if opponent else [x.episode_return for x in scores]
    results = {
        "episode_return": float(np.mean(counted)),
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
) -> list[_Score]:
    """Returns the score of each stay of the agent's seats."""
    agent.begin_game()
    if opponent is not None:
        opponent.begin_game()
    ended: list[_Score] = []
    scores: dict[Hashable, _Score] = {}
    game = stepper.game(copy=0)
    turn = next(game)
    while True:
        player = agent if opponent is None or turn.seat == own_seat else opponent
        if player is agent:
            _, total, length, info = scores.get(turn.seat, _Score(turn.seat, 0.0, 0, {}))
            info.update((key, number) for _, key, number in turn.entries)
            length += not turn.has_ended
            if length > limit:
                raise endless(stepper.name, limit, remedy="have the game truncate its seats")
            scores[turn.seat] = _Score(turn.seat, total + turn.reward, length, info)
            if turn.has_ended:
                ended.append(scores.pop(turn.seat))
        if turn.has_ended:
            player.leave(turn.seat)
        try:
            turn = game.send(None if turn.has_ended else player.move(turn))
        except StopIteration:
            return ended
