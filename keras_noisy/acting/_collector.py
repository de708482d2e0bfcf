"""Collects experience from a stepper with an actor."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common.seeds import derive_seed
from keras_noisy.acting._actor import Actor
from keras_noisy.envs import Fault, NotFiniteError, Stepper, View
from keras_noisy.replay import Columns

# Limits on the steps that are buffered as Python objects before they are stacked into arrays.
_MOST_STEPS, _MOST_BYTES = 1024, 32_000_000
# With short bursts, `action_disagreement` is estimated from a sample of the steps.
_FEWEST_BETWEEN_COMPARISONS = 16


class Episode(NamedTuple):
    """A finished episode. `step` is where it ended, counted from the start of its experience."""

    episode_return: float
    length: int
    step: int


class Experience(NamedTuple):
    """Consecutive steps of one group of environments.

    Attributes:
        data: What the agent learns from, or `None`. From a `Collector` it is `(time, env, ...)`
            columns: the spaces' `fields` and `next_fields`, `action`, `reward`, `terminated`,
            `truncated`, `valid`, and `noise` and `state` if those are kept. Workers may send
            gradients instead, and a teacher sends labels.
        steps: The number of transitions.
        episodes: The episodes that ended.
        disagreement: The share of the actions that differ from the clean policy's.
        fault: What was wrong with the step after these, if anything.
        stream: Tells groups of environments apart.
        measures: Further values for the epoch's logs.
    """

    data: Any
    steps: int
    episodes: list[Episode]
    disagreement: float
    fault: Fault | None = None
    stream: int = 0
    measures: tuple[tuple[str, float], ...] = ()


class Source:
    """Where an agent's experience comes from: a `Collector`, workers, or teachers.

    Attributes:
        actor: Whose actions it gathers, if that runs in this process.
        plays: Whether it gathers anything at all.
    """

    actor: Actor | None = None
    plays = True

    def __init__(self) -> None:
        self.received: list[Experience] = []
        self.opened = contextlib.ExitStack()

    @property
    def disturbed(self) -> bool:
        """Whether its environments were used for something else, so that `collect` resets them."""
        return False

    def collect(self, steps: int, first_step: int) -> None:
        """Gathers up to about `steps` steps. Ctrl-C may interrupt it."""
        raise NotImplementedError

    def take(self) -> list[Experience]:
        """Hands over what was gathered, without waiting."""
        received, self.received = self.received, []
        return received


class NoSource(Source):
    """For learning from logged data alone."""

    plays = False


class _Recorder(Source):
    """Holds an actor's steps as Python objects, and stacks them when they are taken."""

    actor: Actor

    def __init__(self, actor: Actor, on_policy: bool) -> None:
        super().__init__()
        self.actor, self._on_policy, self._spaces = actor, on_policy, actor.policy.spaces
        self._rows: list[tuple[Any, ...]] = []
        self._ends: list[tuple[int, int, float | None]] = []
        self._fault: Fault | None = None
        self._returns, self._lengths = np.zeros((2, actor.context.num_envs))
        self._uncompared, self._disagreement = _FEWEST_BETWEEN_COMPARISONS, 0.0
        step_bytes = 2 * self._spaces.view_bytes
        self._most = max(1, min(_MOST_STEPS, _MOST_BYTES // step_bytes))

    def take(self) -> list[Experience]:
        rows, ends, fault = self._rows, self._ends, self._fault
        self._rows, self._ends, self._fault = [], [], None
        if not rows:
            return [Experience(None, 0, [], self._disagreement, fault)] if fault else []
        columns, states = self._stack(rows)
        length, bad_action = _first_bad_action(columns["action"])
        if bad_action:
            columns = {name: column[:length] for name, column in columns.items()}
            ends, fault = [end for end in ends if end[0] < length], bad_action
        valid = columns["valid"].ravel().nonzero()[0]
        episodes = self._tally(columns, ends)
        disagreement = self._compare(columns, states, valid)
        return [Experience(columns if length else None, len(valid), episodes, disagreement, fault)]

    def _stack(self, rows: list[tuple[Any, ...]]) -> tuple[Columns, Any]:
        views, actions, states, noise, next_views, rewards, *flags = zip(*rows, strict=True)
        spaces, shape = self._spaces, (len(rows), len(self._returns))

        def join(arrays: Any) -> np.ndarray:
            return np.concatenate(arrays).reshape(*shape, *arrays[0].shape[1:])

        columns: Columns = {"action": join(actions).astype(spaces.actions.dtype, copy=False)}
        for names, group in ((spaces.fields, views), (spaces.next_fields, next_views)):
            columns.update(zip(names, map(join, zip(*group, strict=True)), strict=True))
        columns["reward"] = np.array(rewards, np.float64)
        for name, values in zip(("terminated", "truncated", "valid"), flags, strict=True):
            columns[name] = np.array(values, bool).reshape(shape)
        if self._on_policy and noise[0] is not None:
            columns["noise"] = join(noise)
        if self._on_policy and states[0].size:
            columns["state"] = join(states)
        return columns, np.concatenate(states) if states[0].size else None

    def _tally(self, columns: Columns, ends: list[tuple[int, int, float | None]]) -> list[Episode]:
        valid = columns["valid"]
        if not len(valid):
            return []
        rewards, episodes = columns["reward"] * valid, []
        lengths = valid.cumsum(0)
        steps = lengths.sum(1) if ends else lengths
        for time, env, score in ends:
            own, length = rewards[: time + 1, env], lengths.item(time, env)
            total = self._returns.item(env) + math.fsum(own.tolist()) if score is None else score
            episodes.append(Episode(total, int(self._lengths.item(env)) + length, steps.item(time)))
            # Subtract the finished episodes in advance, since the sums below include them.
            own[:] = self._returns[env] = 0
            self._lengths[env] = -length
        self._returns += rewards.sum(0)
        self._lengths += lengths[-1]
        return episodes

    def _compare(self, columns: Columns, states: Any, valid: np.ndarray) -> float:
        """Measures the disagreement on up to 64 of the steps, evenly spread."""
        self._uncompared += len(valid)
        if self._uncompared < _FEWEST_BETWEEN_COMPARISONS or not len(valid):
            return self._disagreement
        chosen = valid if len(valid) <= 64 else valid[np.arange(64) * len(valid) // 64]
        *arguments, taken = (
            columns[name].reshape(-1, *columns[name].shape[2:]).take(chosen, 0)
            for name in (*self._spaces.fields, "action")
        )
        greedy = self.actor.greedy(arguments if states is None else [*arguments, states[chosen]])
        changed = np.abs(greedy - taken).reshape(len(chosen), -1).max(1) > 1e-4
        self._uncompared, self._disagreement = 0, float(np.count_nonzero(changed)) / len(chosen)
        return self._disagreement


class Collector(_Recorder):
    """The source that steps environments in this process. `on_policy` keeps noise and states."""

    def __init__(self, stepper: Stepper, actor: Actor, on_policy: bool = False) -> None:
        super().__init__(actor, on_policy)
        self._stepper = stepper
        stepper.needs_truncated_masks = not on_policy

    @property
    def disturbed(self) -> bool:
        return self._stepper.disturbed

    def collect(self, steps: int, first_step: int) -> None:
        stepper, actor, rows, context = self._stepper, self.actor, self._rows, self.actor.context
        step, end, actions = first_step, first_step + min(steps, self._most), np.zeros(0)
        try:
            if stepper.disturbed:
                # Reseed, or training would follow the evaluation's seed after each validation.
                stepper.reset(derive_seed(stepper.seed, step))
                stepper.use(stepper.spaces)
                self._returns[:] = self._lengths[:] = 0
            while step < end:
                view = stepper.view
                actions = actor.act(view, stepper.started, step)
                result = stepper.step(actions)
                rows.append((view, actions, actor.seen_state, context.noise, *result))
                step += stepper.transitions
                if stepper.ended:
                    self._ends += [(len(rows) - 1, i, stepper.score(i)) for i in stepper.ended]
                    stepper.restart()
        except Fault as fault:
            self._fault = _first_bad_action(actions[None])[1] or fault  # Report the root cause.
        except Exception as error:
            error.add_note(f"This happened at step {step + 1} of training, on {stepper.name}.")
            raise


class Outside(_Recorder):
    """The source whose steps a user's own loop takes, while the training loop is paused.

    Attributes:
        is_open: Whether the training loop still waits for some.
    """

    def __init__(self, actor: Actor, on_policy: bool) -> None:
        super().__init__(actor, on_policy)
        self.is_open = False
        self._is_cut = False

    @property
    def disturbed(self) -> bool:
        return self._is_cut

    def collect(self, steps: int, first_step: int) -> None:
        self._step = first_step
        self._end = first_step + min(steps, self._most)
        self.is_open = True
        self._is_cut = False

    def take(self) -> list[Experience]:
        return [*Source.take(self), *super().take()]

    def truncate(self, envs: list[int]) -> None:
        """Counts the last step of each of these environments as truncated, after the fact."""
        if self._rows:
            *rest, truncated, valid = self._rows[-1]
            truncated = np.array(truncated, bool)
            truncated[envs] = True
            self._rows[-1] = (*rest, truncated, valid)
            self._ends += [(len(self._rows) - 1, env, None) for env in envs]
            return
        # The loop has taken that step already, so it must cut what it holds before the next one.
        episodes = [Episode(self._returns.item(env), int(self._lengths[env]), 0) for env in envs]
        self.received.append(Experience(None, 0, episodes, self._disagreement))
        self._returns[envs] = 0
        self._lengths[envs] = 0
        self._is_cut = True
        self.is_open = False

    def act(self, view: View, started: list[int]) -> np.ndarray:
        actions = self.actor.act(view, started, self._step)
        _, fault = _first_bad_action(actions[None])
        if fault:
            raise fault.within(f"There is no action for step {self._step + 1}")
        return actions

    def record(self, view: View, actions: np.ndarray, result: Any, ended: list[int]) -> None:
        """Takes a `result` as a stepper returns it."""
        self._rows.append((view, actions, self.actor.seen_state, self.actor.context.noise, *result))
        if ended:
            self._ends += [(len(self._rows) - 1, env, None) for env in ended]
        self._step += len(actions) if type(result[-1]) is tuple else int(result[-1].sum())
        self.is_open = self._step < self._end


def _first_bad_action(actions: np.ndarray) -> tuple[int, Fault | None]:
    """Returns the first time at which an action is no finite float32, or else the length."""
    if actions.dtype.kind != "f" or np.abs(actions).max(initial=0) < np.float32(3e38):
        return len(actions), None
    bad = ~(np.abs(actions) < 3e38)
    message = f"an action holds {actions[bad][0]}. Check the network and the exploration."
    return int(bad.nonzero()[0][0]), NotFiniteError(message)
