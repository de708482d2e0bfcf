"""Chooses actions for a group of environments, and holds their state within an episode."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_noisy.acting._policy import Policy, Variant
from keras_noisy.envs import View
from keras_noisy.exploration import Choice, Context, Strategy, knows_chances
from keras_noisy.layers import Sample
from keras_noisy.runtime import FastFunction

#: A larger observation, such as a screen, takes as long in a batch as it does alone.
LARGE_VIEW_BYTES = 16_000
_FEW_ROWS = 8
_MANY_ROWS = 64


@dataclasses.dataclass
class _ReadsCopy:
    """Whether each of an actor's policies reads a copy of the weights while a burst runs."""

    exploring: bool = False
    greedy: bool = False


class Actor:
    """Runs a policy, and the strategies on top of it.

    `head_start` is added to the step that the strategies' schedules see.

    Attributes:
        state: The recurrent state of each environment, as the next step will see it.
        seen_state: The state that the last step saw.
        results: What the policy gave at the last step, the greedy action first.
        is_noisy, is_perturbed: Whether a strategy sets the layers' noise, or perturbs the weights.
    """

    def __init__(
        self,
        policy: Policy,
        num_envs: int,
        strategies: Sequence[Strategy],
        rng: np.random.Generator,
        head_start: int = 0,
    ) -> None:
        self.policy = policy
        self.context = Context(
            num_envs=num_envs,
            actions=policy.spaces.actions,
            rng=rng,
            noise_layout=policy.noise_layout,
            perturbation_size=policy.perturbation_size,
        )
        self._begin_episode = _defined_hooks(strategies, "on_episode_begin")
        self._begin_step = _defined_hooks(strategies, "on_step_begin")
        self._choose = _defined_hooks(strategies, "choose")
        self.is_noisy = any(strategy.sets_noise for strategy in strategies)
        self.is_perturbed = any(strategy.sets_perturbation for strategy in strategies)
        self._names = [*policy.names, "state"]
        self._leaves = len(policy.spaces.leaves)
        self._calls: dict[tuple[int, bool, bool], Callable[..., list[np.ndarray]]] = {}
        self._head_start = head_start
        self._strategies = strategies
        self._reads_copy = _ReadsCopy()
        self._unannounced: Sequence[int] = ()
        self.state = np.zeros((num_envs, policy.network.state_size), np.float32)
        self.seen_state = self.state
        self.results: list[np.ndarray] = []

    def act(
        self, view: View, started: Sequence[int], step: int, explore: bool = True
    ) -> np.ndarray:
        """Returns a network's actions. `started` are the environments in a new episode."""
        context = self.context
        arguments = view
        if started:
            self._unannounced = started
            if self.policy.recurrent:
                self.state = self.state.copy()
                self.state[list(started)] = 0
        if self.policy.recurrent:
            self.seen_state = self.state
            arguments = [*view, self.state]
        if explore:
            context.step = step + self._head_start
            context.observation = view
            context.mask = view[-1] if len(view) > self._leaves else None
            if self._unannounced:
                for hook in self._begin_episode:
                    hook(context, self._unannounced)
                self._unannounced = ()
            for hook in self._begin_step:
                hook(context)
            if self.is_noisy:
                arguments = [*arguments, context.noise]
        key = len(view), explore, self._reads_copy.exploring and self.policy.snapshot.is_held
        call = self._calls.get(key) or self._make_call(*key)
        results = call(*arguments)
        self.results = results
        if self.policy.recurrent:
            self.state = results[-1].astype(np.float32, copy=False)
        actions = results[0]
        if explore and self._choose:
            # This runs at every step, and passing `strict` would nearly double its time.
            context.outputs = dict(zip(self._names, results))  # noqa: B905
            for choose in self._choose:
                actions = choose(context, actions)
        return actions

    def for_one_row(self) -> "Actor":
        """Returns a like actor for one environment. A `hold` of either is one of both."""
        other = Actor(self.policy, 1, self._strategies, self.context.rng, self._head_start)
        other._reads_copy = self._reads_copy
        return other

    def announce_episode(self) -> None:
        """Tells the strategies of a new episode at the next step, and keeps the recurrent state."""
        self._unannounced = range(self.context.num_envs)

    @functools.cached_property
    def knows_chances(self) -> bool:
        """Whether `chances_of` can tell how likely each action was."""
        # Given its noise, a noisy policy's action is nearly certain, however much it explores.
        if self.is_noisy or self.is_perturbed:
            return False
        return self.policy.spaces.actions.discrete and all(map(knows_chances, self._strategies))

    def chances_of(
        self, actions: np.ndarray, steps: np.ndarray, view: View, results: list[np.ndarray]
    ) -> np.ndarray:
        """Returns the probability of each of some exploring actions."""
        size = self.context.action_size
        mask = view[-1] if len(view) > self._leaves else np.ones((len(actions), size), bool)
        choice = Choice(steps, mask, dict(zip(self._names, results, strict=False)))
        chances = (results[0][:, None] == np.arange(size)).astype(np.float64)
        for strategy in self._strategies:
            chances = strategy.chances(chances, choice)
        return chances[np.arange(len(actions)), actions]

    def last_chances(self, actions: np.ndarray) -> np.ndarray:
        """As `chances_of`, for what the last `act` returned."""
        steps = np.full(len(actions), self.context.step)
        return self.chances_of(actions, steps, self.context.observation, self.results)

    def last_noise(self) -> Sample | None:
        """Returns the noise of the last exploring step as a sample, or `None`."""
        packed = self.context.noise
        return None if packed is None else self.policy.noise_layout.unpack(packed, np)

    def hold(self) -> None:
        """Keeps the present weights until the snapshot is released, whatever a burst writes."""
        self._reads_copy.exploring = not self.exploring.reads_snapshot
        masked = self.policy.spaces.mask_key is not None
        largest = Variant(rows=self._decided_rows[-1], masked=masked)
        self._reads_copy.greedy = not self.policy.function(largest).reads_snapshot
        if self._reads_copy.exploring or self._reads_copy.greedy:
            self.policy.copy_weights()
        self.policy.snapshot.hold()

    @property
    def runs_in_numpy(self) -> bool:
        """Whether, since the last `hold`, it reads no variable and needs no further trace."""
        return not (self._reads_copy.exploring or self._reads_copy.greedy)

    @functools.cached_property
    def exploring(self) -> FastFunction:
        """The function that runs the policy while exploring."""
        return self.policy.function(self._variant(len(self.policy.spaces.fields), explore=True))

    @functools.cached_property
    def _decided_rows(self) -> tuple[int, ...]:
        """The sizes that `decide` pads a batch to."""
        if self.policy.spaces.view_bytes > LARGE_VIEW_BYTES:
            return (1,)
        # For a policy that is small enough for NumPy, padding costs less than a second trace.
        return (_MANY_ROWS,) if self.exploring.reads_snapshot else (_FEW_ROWS, _MANY_ROWS)

    def graph(self) -> tuple[Callable[..., Any], list[np.ndarray]]:
        """Returns the exploring policy as a function of tensors, and typical arguments for it."""
        return self.policy.graph(self._variant(len(self.policy.spaces.fields), explore=True))

    def _variant(self, view_size: int, explore: bool) -> Variant:
        perturbed = explore and self.is_perturbed
        rows = 1 if perturbed else self.context.num_envs
        return Variant(
            explores=explore,
            rows=rows,
            masked=view_size > self._leaves,
            noisy=explore and self.is_noisy,
            perturbed=perturbed,
        )

    def decide(self, arguments: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the clean policy's results for some rows of a view and a state.

        It has the weights that `act` has, also while a burst changes the variables.
        """
        lagging = self._reads_copy.greedy and self.policy.snapshot.is_held
        return self.policy.decide_on(arguments, sizes=self._decided_rows, lagging=lagging)

    def decide_with_noise(
        self, arguments: list[np.ndarray], noise: np.ndarray
    ) -> dict[str, np.ndarray]:
        """As `decide`, with a row of the layers' noise for each, and no perturbation."""
        masked = self.policy.spaces.mask_key is not None
        lagging = self._reads_copy.exploring and self.policy.snapshot.is_held
        variant = Variant(rows=1, masked=masked, noisy=True, perturbed=True, lagging=lagging)
        call = self.policy.function(variant).call
        still = np.zeros((1, self.policy.perturbation_size), np.float32)
        rows = [
            call(*(array[row : row + 1] for array in (*arguments, noise)), still)
            for row in range(len(noise))
        ]
        results = map(np.concatenate, zip(*rows, strict=True))
        return dict(zip(self.policy.names, results, strict=False))

    def _make_call(self, view_size: int, explore: bool, lagging: bool) -> Callable[..., Any]:
        variant = self._variant(view_size, explore)._replace(lagging=lagging)
        call = self.policy.function(variant).call

        def one_by_one(*arguments: np.ndarray) -> list[np.ndarray]:
            """Each environment has weights of its own, so each needs a call of its own."""
            if self.context.num_envs == 1:
                return call(*arguments, self.context.perturbation)
            arrays = [*arguments, self.context.perturbation]
            rows = [
                call(*(array[env : env + 1] for array in arrays))
                for env in range(self.context.num_envs)
            ]
            return list(map(np.concatenate, zip(*rows, strict=True)))

        self._calls[view_size, explore, lagging] = one_by_one if variant.perturbed else call
        return self._calls[view_size, explore, lagging]


def _defined_hooks(strategies: Sequence[Strategy], name: str) -> list[Callable[..., Any]]:
    """Returns the hooks of this name that do something, since even an empty call costs time."""
    hooks = [getattr(strategy, name) for strategy in strategies]
    empty = getattr(Strategy, name)
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not empty]
