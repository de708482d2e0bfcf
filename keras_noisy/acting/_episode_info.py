"""Turns what episodes reported in `info` into logs."""

import math
from collections.abc import Collection, Mapping, Sequence

from keras_noisy._common.callers import warn_at_caller
from keras_noisy.envs import SUCCESS


def info_logs(
    episodes: Sequence[Mapping[str, float]], info_keys: Sequence[str], given: Collection[str]
) -> dict[str, float]:
    """Returns the mean of each key over the episodes that have it, and any `success_rate`.

    Args:
        episodes: Each episode's last value of each key.
        info_keys: The keys that the user has asked for.
        given: The keys that the environment has been seen to give.
    """
    logs = {}
    if SUCCESS in given:
        # Some environments mention success only when it happens.
        logs["success_rate"] = _mean([info.get(SUCCESS, 0.0) > 0 for info in episodes])
    elif SUCCESS in info_keys:
        logs["success_rate"] = math.nan
    for key in info_keys:
        logs[key] = _mean([info[key] for info in episodes if key in info])
    return logs


def warn_of_missing_keys(info_keys: Sequence[str], given: Collection[str]) -> None:
    missing = [key for key in info_keys if key not in given]
    if missing:
        warn_at_caller(
            f"No step's `info` had {missing} of `info_keys`, so those logs are NaN. Check the "
            "spelling. In `interact`, pass `info=info` to `observe`."
        )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan
