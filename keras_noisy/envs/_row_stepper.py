"""The base of a new source of steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy.envs._checks import BadValueError, Fault, read_outcomes
from keras_noisy.envs._spaces import View
from keras_noisy.envs._stepper import OLD_API, Outcome, Stepper, reported_return

Info = dict[str, Any]
#: What Gymnasium's `reset` returns: an observation and an `info`.
ResetResult = tuple[Any, Info]
#: What Gymnasium's `step` returns: observation, reward, terminated, truncated and `info`.
StepResult = tuple[Any, Any, Any, Any, Info]


class RowStepper(Stepper):
    """Lets `fit` and `evaluate` take a new kind of environment.

    A row plays one episode at a time, as one copy of an environment or one seat of a game does.
    All rows share the agent's policy. Define `accepts`, `reset_rows` and `step_rows`, give the
    subclass a constructor of `envs` alone, and decorate it with `register_stepper`. This class
    checks every value that the rows return, and reads action masks from their `info`.

    Args:
        envs: A list of what the user passed as `env`, or of the `num_envs` copies made of it.
        num_envs: The number of rows.
        observation_space, action_space: The Gymnasium spaces of one row.
    """

    def reset_rows(self, rows: Sequence[int], seed: int | None) -> Sequence[ResetResult]:
        """Starts an episode in each of `rows`, and returns `(observation, info)` for each.

        A `seed` comes only with a reset of all rows. Otherwise their episodes have just ended.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `reset_rows(rows, seed)`.")

    def step_rows(self, actions: Sequence[Any]) -> Sequence[StepResult]:
        """Takes an action for each row, and returns what Gymnasium's `step` would for each."""
        raise NotImplementedError(f"{type(self).__name__} must define `step_rows(actions)`.")

    def step(self, actions: np.ndarray) -> Outcome:
        results = self.step_rows(self.spaces.actions.to_list(actions))
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise self._fault(_not_a_step(results), "step") from None
        if len(results) != self.num_envs:
            raise self._wrong_count("step_rows", self.num_envs, len(results))
        try:
            rewards, terminated, truncated = read_outcomes(rewards, terminated, truncated)
            if any(infos):
                self.episode_infos.keep(self.episode_infos.read_each(infos), self._all_valid)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, "step") from None

        ended = []
        excused: Sequence[int] = ()
        if any(terminated) or any(truncated):
            ended = [row for row in range(self.num_envs) if terminated[row] or truncated[row]]
            excused = self._needing_no_mask(ended, terminated)
        self.ended = ended
        self.started = ended
        self._infos = infos
        masks = None
        if self._mask_methods:  # A terminal state needs no mask, and `action_masks` may fail there.
            pairs = zip(self._mask_methods, terminated, strict=True)
            masks = [None if is_over else method() for method, is_over in pairs]
        self.view = self._read("step", observations, infos, masks, excused)
        return Outcome(self.view, rewards, terminated, truncated, self._all_valid)

    def restart(self) -> None:
        resets = self._checked_resets(self.ended, seed=None)
        self.view = self._replace_ended(self.view, self._read_resets(self.ended, resets))

    def score(self, row: int) -> float | None:
        return reported_return(self._infos[row])

    def _reset(self, seed: int) -> None:
        self._resets = self._checked_resets(range(self.num_envs), seed)

    def _reset_info(self) -> Info:
        _, info = self._resets[0]
        return info

    def _reset_view(self) -> View:
        return self._read_resets(range(self.num_envs), self._resets)

    def _checked_resets(self, rows: Sequence[int], seed: int | None) -> Sequence[ResetResult]:
        results = self.reset_rows(rows, seed)
        for result in results:
            if not (type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)):
                raise self._bad_reset(result)
        if len(results) != len(rows):
            raise self._wrong_count("reset_rows", len(rows), len(results))
        return results

    def _bad_reset(self, result: object) -> Fault:
        return BadValueError(
            f"`reset_rows` of {type(self).__name__} must return (observation, info) for each row. "
            f"Received: {result!r:.200}."
        )

    def _wrong_count(self, method: str, expected: int, received: int) -> Fault:
        return BadValueError(
            f"`{method}` of {type(self).__name__} must return a result for each of {expected} "
            f"rows. Received: {received} results."
        )

    def _read_resets(self, rows: Sequence[int], resets: Sequence[ResetResult]) -> View:
        observations, infos = zip(*resets, strict=True)
        masks = None
        if self._mask_methods:
            masks = [self._mask_methods[row]() for row in rows]
        return self._read("reset", observations, infos, masks, excused=())

    def _read(
        self,
        method: str,
        observations: Sequence[Any],
        infos: Sequence[Info],
        masks: list[Any] | None,
        excused: Sequence[int],
    ) -> View:
        """Returns a checked view.

        Args:
            method: The environment's method that gave the values, for an error's message.
            observations, infos: An entry for each row.
            masks: What `action_masks` returned, for an environment that has it.
            excused: The rows that may have no mask, or no legal action.
        """
        spaces = self.spaces
        try:
            if spaces.mask_key is None:
                if self._expects_no_mask and any(infos):
                    self._require_no_late_mask(infos)
                return spaces.stack(observations)
            if spaces.mask_leaf is None:
                masks = masks or [info.get(spaces.mask_key) for info in infos]
                for row, mask in enumerate(masks):
                    if mask is None and row in excused:
                        masks[row] = np.ones(spaces.actions.size, bool)
                    elif mask is None and not self._mask_methods:
                        raise self._missing_mask()
            view = spaces.stack(observations, masks)
            self._require_playable(view, excused)
        except (ValueError, FloatingPointError) as error:
            raise self._fault(error, method) from None
        return view


def _not_a_step(results: Sequence[object]) -> ValueError:
    wrong = (x for x in results if not isinstance(x, tuple | list) or len(x) != 5)
    result = next(wrong, results)
    if isinstance(result, tuple | list) and len(result) == 4:
        return ValueError(f"`step` returned 4 values. {OLD_API}")
    return ValueError(
        "`step` must return (observation, reward, terminated, truncated, info). "
        f"Received: {result!r:.200}."
    )
