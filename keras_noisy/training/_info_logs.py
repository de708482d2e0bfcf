"""The logs that come from the environment's `info`."""

from collections.abc import Mapping, Sequence

from keras_noisy.acting import Experience, info_logs, warn_of_missing_keys
from keras_noisy.training._metrics import OWN_LOGS, Logs
from keras_noisy.training._watcher import Watcher

# Names that a loss, `CSVLogger` or `evaluate` gives.
_OTHER_LOGS = {"loss", "success_rate", "epoch", "returns", "episode_return_std"}


def checked_info_keys(info_keys: object) -> tuple[str, ...]:
    """Takes a list of keys, one key or `None`."""
    keys = [info_keys] if isinstance(info_keys, str) else info_keys or []
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        raise TypeError(
            "`info_keys` must be a list of keys of the environment's `info`, such as ['cost']. "
            f"Received: info_keys={info_keys!r}"
        )
    _require_free([key for key in keys if key in OWN_LOGS | _OTHER_LOGS or key.startswith("val_")])
    return tuple(dict.fromkeys(keys))


def _require_free(taken: list[str]) -> None:
    if taken:
        raise ValueError(
            f"`info_keys` has {taken}, but the agent's own logs use such a name. Give that entry "
            "of `info` another name, in the environment or in a wrapper."
        )


class InfoLogs(Watcher):
    """Logs `success_rate`, and the mean of each of `info_keys` at the ends of episodes."""

    def __init__(self, info_keys: Sequence[str]) -> None:
        self._keys = info_keys
        self._given: set[str] = set()
        self._episodes: list[Mapping[str, float]] = []
        self._has_episodes = False

    def check_names(self, taken: set[str]) -> None:
        _require_free([key for key in self._keys if key in taken or key.endswith("_learning_rate")])

    def observe(self, experience: Experience) -> None:
        self._given.update(experience.info_keys)
        for episode in experience.episodes:
            self._episodes.append(episode.info or {})
            self._has_episodes = True

    def end_epoch(self) -> Logs:
        episodes = self._episodes
        self._episodes = []
        return info_logs(episodes, self._keys, self._given)

    def end(self) -> None:
        if self._has_episodes:
            warn_of_missing_keys(self._keys, self._given)
