"""Games of several seats, as a sequence of turns."""

import sys
from collections.abc import Generator, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_noisy.envs._checks import BadValueError, Fault, read_outcomes, require_legal
from keras_noisy.envs._infos import Entry
from keras_noisy.envs._opening import register_stepper
from keras_noisy.envs._pettingzoo import Report, Reports, play_in_parallel, play_in_turns
from keras_noisy.envs._spaces import View
from keras_noisy.envs._stepper import Stepper


class Turn(NamedTuple):
    """What a seat is shown when it is to move, or when its episode has ended.

    Attributes:
        seat: Its name in the environment.
        observation: As the environment gave it.
        view: That observation and its mask, checked. It is `None` if a seat that has terminated
            is shown none.
        reward: The sum of its rewards since its last move.
        entries: What its `info` holds for the logs.
    """

    seat: Hashable
    observation: Any
    view: View | None
    reward: float
    terminated: bool
    truncated: bool
    entries: list[Entry]

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


#: Yields each turn of one game. It takes the move in the network's form, or `None` at an end.
Game = Generator[Turn, np.ndarray | None, None]


def _is_a(env: object, class_name: str) -> bool:
    """Nobody can have such an environment without having imported the extra."""
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, getattr(module, class_name))


@register_stepper
class GameStepper(Stepper):
    """Plays PettingZoo's parallel and turn-based environments. Use `game`, and not `step`.

    Attributes:
        seats: The names of the seats that are known beforehand.
    """

    def __init__(self, envs: list[Any]) -> None:
        env = envs[0]
        if not getattr(env, "possible_agents", None):
            env.reset()
        self.seats = list(getattr(env, "possible_agents", None) or env.agents)
        super().__init__(
            envs,
            num_envs=len(envs),
            observation_space=env.observation_space(self.seats[0]),
            action_space=env.action_space(self.seats[0]),
        )
        self._play = play_in_turns if _is_a(env, "AECEnv") else play_in_parallel
        self._known_seats: set[Hashable] = set()
        for seat in self.seats:
            self._require_same_spaces(env, seat)

    @classmethod
    def accepts(cls, env: object) -> bool:
        return _is_a(env, "AECEnv") or _is_a(env, "ParallelEnv")

    @property
    def name(self) -> str:
        metadata = getattr(self.envs[0], "metadata", {})
        return metadata.get("name") or super().name

    def game(self, copy: int) -> Game:
        """Plays one game in a copy: that which `reset` began, or else a new one."""
        is_begun = copy in self._begun
        reports, report = self._begun.pop(copy) if is_begun else self._begin(copy, seed=None)
        while True:
            move = yield self._checked(report, self.envs[copy])
            action = None if move is None else self.spaces.actions.to_list(move)[0]
            try:
                report = reports.send(action)
            except StopIteration:
                return
            except Fault as fault:
                raise BadValueError(f"{fault} That came from {self.name}.") from None

    def _begin(self, copy: int, seed: int | None) -> tuple[Reports, Report]:
        reports = self._play(self.envs[copy], seed)
        report = next(reports, None)
        if report is None:
            raise BadValueError(f"`agents` of {self.name} is empty after a reset.")
        return reports, report

    def _reset(self, seed: int) -> None:
        self._begun = {copy: self._begin(copy, seed + copy) for copy in range(self.num_envs)}

    def _reset_info(self) -> dict[str, Any]:
        _, report = self._begun[0]
        return dict(report.info)

    def _reset_view(self) -> View:
        _, report = self._begun[0]
        return self._checked(report, self.envs[0]).view or self.spaces.example(1)

    def _checked(self, report: Report, env: Any) -> Turn:
        if report.seat not in self._known_seats:
            self._require_same_spaces(env, report.seat)
        try:
            [reward], [terminated], [truncated] = read_outcomes(
                (report.reward,), (report.terminated,), (report.truncated,)
            )
            if not isinstance(report.info, Mapping):
                raise ValueError(f"`info` must be a dict. Received: {report.info!r:.200}.")
            entries = self.episode_infos.read_each([report.info])
            if report.observation is None and not terminated:
                raise ValueError("there is no observation, though it has not terminated.")
            view = None
            if report.observation is not None:
                needs_mask = not terminated and (self.needs_truncated_masks or not truncated)
                view = self._view_of(report, needs_mask)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(type(error)(f"for seat {report.seat!r}, {error}"), "step") from None
        return Turn(report.seat, report.observation, view, reward, terminated, truncated, entries)

    def _view_of(self, report: Report, needs_mask: bool) -> View:
        spaces = self.spaces
        masks = None
        if spaces.mask_in_info and report.info.get(spaces.mask_key) is not None:
            masks = [report.info[spaces.mask_key]]
        elif spaces.mask_in_info and needs_mask:
            raise self._missing_mask()
        elif self._expects_no_mask:
            self._require_no_late_mask([report.info])
        view = spaces.stack([report.observation], masks)
        if needs_mask and spaces.mask_key is not None:
            require_legal(view[-1], spaces.actions)
        return view

    def _require_same_spaces(self, env: Any, seat: Hashable) -> None:
        own = env.observation_space(seat), env.action_space(seat)
        if own != (self.observation_space, self.action_space):
            raise BadValueError(
                f"All seats share one policy, so they need the same spaces. {self.seats[0]!r} has "
                f"{self.observation_space!s:.200} and {self.action_space!s:.200}, and {seat!r} has "
                f"{own[0]!s:.200} and {own[1]!s:.200}. Pad them to one size with a wrapper."
            )
        self._known_seats.add(seat)
