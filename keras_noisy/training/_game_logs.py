"""Follows games of several seats, for the league and for the logs."""

import math
from collections.abc import Callable

from keras_noisy.acting import Experience, League
from keras_noisy.training._metrics import Logs
from keras_noisy.training._progress import Progress
from keras_noisy.training._watcher import Watcher


class GameLogs(Watcher):
    """Logs the agent's return in the training games against random play and an earlier self.

    Both are NaN where the seats do not play against each other, since no such games are played.
    """

    def __init__(self, get_league: Callable[[], League], progress: Progress) -> None:
        self._get_league = get_league
        self._progress = progress
        self._returns: dict[str, list[float]] = {"random": [], "earlier": []}

    def begin(self) -> None:
        self._league = self._get_league()
        self._league.advance(self._progress.env_steps)

    def observe(self, experience: Experience) -> None:
        for game in experience.games:
            self._league.count_game(game.returns)
            if game.opponent is not None and game.own_return is not None:
                self._returns[game.opponent].append(game.own_return)
        if experience.games:
            self._league.advance(self._progress.env_steps)

    def end_epoch(self) -> Logs:
        logs = {}
        for opponent, returns in self._returns.items():
            logs[f"return_against_{opponent}"] = (
                sum(returns) / len(returns) if returns else math.nan
            )
            returns.clear()
        return logs
