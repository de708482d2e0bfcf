"""PettingZoo's two APIs, each as a sequence of reports to one seat at a time."""

import collections
import math
from collections.abc import Generator, Hashable, Mapping
from typing import Any, NamedTuple

from keras_noisy.envs._checks import BadValueError


class Report(NamedTuple):
    """What the environment has for a seat, unchecked. `reward` is all since its last move."""

    seat: Hashable
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


#: Plays one game. It takes each seat's action, and `None` from a seat that has ended.
Reports = Generator[Report, Any, None]


def play_in_turns(env: Any, seed: int | None) -> Reports:
    """Plays an `AECEnv`, in which a seat that has ended takes one more step to leave."""
    env.reset(seed=seed)
    earned: dict[Hashable, Any] = collections.defaultdict(float)
    present = set(env.agents)
    while present:
        seat = env.agent_selection
        if seat not in present:
            raise BadValueError(f"it is the turn of seat {seat!r}, which is not in `agents`.")
        report = Report(seat, *env.last())
        total = earned.pop(seat, 0.0)
        if _differ(report.reward, total):
            raise BadValueError(
                f"`last` gives seat {seat!r} the reward {report.reward}, and its `rewards` since "
                f"its last move add up to {total}. `step` must set the mover's "
                "`_cumulative_rewards` to 0, set every seat's `rewards`, and then call "
                "`_accumulate_rewards`."
            )
        action = yield report
        has_ended = bool(report.terminated or report.truncated)
        env.step(None if has_ended else action)
        for other, reward in env.rewards.items():
            earned[other] += reward
        present = _checked_presence(present, env.agents, ended={seat} if has_ended else set())


def play_in_parallel(env: Any, seed: int | None) -> Reports:
    """Plays a `ParallelEnv`. The seats choose one after another, and then all move at once."""
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise BadValueError(
            f"`reset` must return (observations, infos). Received: {result!r:.200}."
        )
    observations, infos = result
    reports = [_first_report(seat, observations, infos) for seat in env.agents]
    while reports:
        actions = {}
        for report in reports:
            action = yield report
            if not (report.terminated or report.truncated):
                actions[report.seat] = action
        if not actions:
            return
        result = env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise BadValueError(
                "`step` must return (observations, rewards, terminations, truncations, infos). "
                f"Received: {result!r:.200}."
            )
        observations, rewards, terminations, truncations, infos = result
        reports = [
            Report(
                seat,
                reward=_entry("rewards", rewards, seat),
                terminated=_entry("terminations", terminations, seat),
                truncated=_entry("truncations", truncations, seat),
                observation=observations.get(seat),
                info=infos.get(seat, {}),
            )
            for seat in actions
        ]
        ended = {report.seat for report in reports if report.terminated or report.truncated}
        _checked_presence(set(actions), env.agents, ended)
        reports += [_first_report(x, observations, infos) for x in env.agents if x not in actions]


def _first_report(seat: Hashable, observations: Any, infos: Any) -> Report:
    observation = _entry("observations", observations, seat)
    return Report(seat, observation, 0.0, False, False, infos.get(seat, {}))


def _entry(name: str, values: Any, seat: Hashable) -> Any:
    if not (isinstance(values, Mapping) and seat in values):
        raise BadValueError(
            f"the {name} have no entry for seat {seat!r}. Received: {values!r:.200}."
        )
    return values[seat]


def _checked_presence(before: set[Hashable], agents: Any, ended: set[Hashable]) -> set[Hashable]:
    """Returns the seats that are there now. Exactly those that have `ended` must have left."""
    present = set(agents)
    for seat in before - ended - present:
        raise BadValueError(
            f"seat {seat!r} has left `agents`, and was never shown that it is terminated or "
            "truncated."
        )
    for seat in ended & present:
        raise BadValueError(
            f"seat {seat!r} has ended, and is still in `agents`. Remove it there; in a game of "
            "turns, `_was_dead_step` does that."
        )
    return present


def _differ(first: Any, second: Any) -> bool:
    """A reward that is no finite number is left to the check of each value."""
    try:
        return abs(first - second) > 1e-4 * max(abs(first), abs(second), 1e-3) and math.isfinite(
            first
        )
    except (TypeError, ValueError):
        return False
