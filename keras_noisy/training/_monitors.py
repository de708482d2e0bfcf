"""Fits the Keras callbacks that watch one log to an agent's logs, and lets them resume."""

import math
from typing import Any, TypeAlias

from keras import callbacks as stock

from keras_noisy.training._metrics import Logs

MONITORS = (stock.EarlyStopping, stock.ModelCheckpoint, stock.ReduceLROnPlateau)
Monitor: TypeAlias = stock.EarlyStopping | stock.ModelCheckpoint | stock.ReduceLROnPlateau

_HIGHER_IS_BETTER = ("return", "success_rate")
# What these callbacks remember from one epoch to the next, beside their best value.
_MEMORY = ("wait", "best_epoch", "best_weights", "cooldown_counter")


def choose_direction(monitor: Monitor) -> None:
    """Makes a callback that was not told which way is better maximise a return."""
    maximises = any(word in monitor.monitor for word in _HIGHER_IS_BETTER)
    if monitor.mode == "auto" and (maximises or monitor.monitor.endswith("loss")):
        monitor.mode = "max" if maximises else "min"


def keeps_best(monitor: Monitor) -> bool:
    """Whether it keeps the weights of the best epoch, in a file or in memory."""
    return getattr(monitor, "save_best_only", False) or _restores_weights(monitor)


def should_see(monitor: Monitor, logs: Logs) -> bool:
    """Whether to show it an epoch. One that did not measure its log is neither better nor worse."""
    if isinstance(monitor, stock.ModelCheckpoint) and not monitor.save_best_only:
        return True
    if monitor.monitor in logs:
        # Until something is measured, the newest agent is the best that a checkpoint can keep.
        is_first = isinstance(monitor, stock.ModelCheckpoint) and monitor.best is None
        return is_first or not math.isnan(logs[monitor.monitor])
    if keeps_best(monitor):
        raise ValueError(
            f"{type(monitor).__name__} cannot tell the best epoch by {monitor.monitor!r}, which is "
            f"not logged. Pass one of {sorted(logs)} as `monitor`. With a `validation_env` there "
            "is also 'val_episode_return'. A callback that measures it only now and then should "
            "log NaN in the other epochs."
        )
    return True


def forget_unmeasured_best(monitor: Monitor) -> None:
    """No value beats NaN, so that may not stay the best."""
    if monitor.best is not None and math.isnan(monitor.best):
        monitor.best = None


def best_of(monitor: Monitor) -> float | None:
    return None if monitor.best is None else float(monitor.best)


def memory_of(monitor: Monitor) -> dict[str, Any]:
    memory = {name: getattr(monitor, name) for name in _MEMORY if hasattr(monitor, name)}
    return memory | {"watches": _watches(monitor)}


def resume(
    monitors: list[Monitor], bests: list[float | None], memories: list[dict[str, Any]] | None
) -> None:
    """Gives each callback what its like had seen when a backup was written."""
    if memories is None:
        # This backup has the best values alone, and a best value is no use without its weights.
        if len(bests) == len(monitors):
            for monitor, best in zip(monitors, bests, strict=True):
                if best is not None and not _restores_weights(monitor):
                    monitor.best = best
        return
    saved = list(zip(bests, memories, strict=True))
    for monitor in monitors:
        for index, (best, memory) in enumerate(saved):
            if memory["watches"] == _watches(monitor):
                vars(monitor).update({name: memory[name] for name in _MEMORY if name in memory})
                if best is not None:
                    monitor.best = best
                del saved[index]
                break


def _restores_weights(monitor: Monitor) -> bool:
    return getattr(monitor, "restore_best_weights", False)


def _watches(monitor: Monitor) -> list[str | bool]:
    return [type(monitor).__name__, monitor.monitor, keeps_best(monitor)]
