"""An action with both choices and amounts, such as which machine to run and at what power."""

from typing import Any

import numpy as np
from gymnasium import spaces
from keras import ops

from keras_noisy.actions._actions import Actions, Part
from keras_noisy.actions._box import BoxActions
from keras_noisy.actions._distribution import Distribution
from keras_noisy.actions._multi_discrete import MultiCategorical, MultiDiscreteActions
from keras_noisy.actions._nested import Nested, joined_box, joined_choices, sorts_of_parts

Tensor = Any


class MixedActions(Nested):
    """A nest of discrete and `Box` parts. The network's form is floats, with the choices first.

    A policy network gives a logit for each choice, and then the `Box` entries for each choice. The
    amounts of an action are the mean of those of its choices, so that each machine can have a power
    of its own.

    Attributes:
        choice_part, box_part: All the parts of each sort, joined.
    """

    space_class = spaces.Dict
    description = "mixed actions"
    suitable_agents = "`kn.agents.PPO` or `SAC`"
    output_name = "a logit for each choice and then the Box entries for each choice,"

    @classmethod
    def takes(cls, space: spaces.Space) -> bool:
        return sorts_of_parts(space) == {"choice", "box"}

    def _set_up_flat_form(self, parts: list[Part]) -> None:
        self.choice_part = MultiDiscreteActions(joined_choices(parts))
        self.box_part = BoxActions(joined_box(parts))
        choices = self.choice_part.choices
        shape = (len(choices) + self.box_part.size,)
        Actions.__init__(
            self, None, shape=shape, dtype=np.float32, size=sum(choices), choices=choices
        )
        self.policy_size = self.size * (1 + self.box_part.size)

    def chosen(self, actions: Tensor) -> Tensor:
        return actions[:, : len(self.choices)]

    def amounts(self, actions: Tensor) -> Tensor:
        """Returns the `Box` entries of a batch in the network's form."""
        return actions[:, len(self.choices) :]

    def one_hot(self, chosen: Tensor, dtype: str) -> Tensor:
        """Turns `(B, entries)` choices into `(B, A)` flags. Every export has its ops."""
        entry_of_column = np.repeat(np.arange(len(self.choices), dtype=np.int32), self.choices)
        choice_of_column = np.arange(self.size) - self.starts[entry_of_column]
        spread = ops.take(ops.cast(chosen, "int32"), entry_of_column, axis=1)
        return ops.cast(ops.equal(spread, choice_of_column.astype(np.int32)[None]), dtype)

    def by_choice(self, outputs: Tensor, width: int) -> Tensor:
        """Returns `(B, A, width)`: what follows the logits in a policy network's outputs."""
        return ops.reshape(outputs[:, self.size :], (-1, self.size, width))

    def for_choices(self, by_choice: Tensor, chosen: Tensor) -> Tensor:
        """Returns `(B, width)`: the mean of the rows of `by_choice` that were chosen."""
        flags = ops.expand_dims(self.one_hot(chosen, by_choice.dtype), -1)
        return ops.sum(by_choice * flags, axis=1) / len(self.choices)

    def for_sampled_choices(self, by_choice: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """As `for_choices`, in NumPy."""
        rows = np.arange(len(chosen))[:, None]
        return by_choice[rows, chosen + self.starts].sum(axis=1) / len(self.choices)

    def clip(self, actions: np.ndarray) -> np.ndarray:
        entries = len(self.choices)
        clipped = actions.copy()
        clipped[..., entries:] = self.box_part.clip(actions[..., entries:])
        return clipped

    def are_legal(self, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.choice_part.are_legal(self.chosen(actions).astype(np.int32), masks)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self.choice_part.probabilities(logits)

    def policy_distribution(self, log_stddev: float, dtype: str) -> Distribution:
        return ChoicesThenAmounts(self, self.box_part.policy_distribution(log_stddev, dtype))

    def imitation_distribution(self) -> Distribution:
        return ChoicesThenAmounts(self, self.box_part.imitation_distribution())


class ChoicesThenAmounts(Distribution):
    """Draws the choices, and then the amounts around the means of those choices."""

    entropy_coef = MultiCategorical.entropy_coef

    def __init__(self, actions: MixedActions, amounts: Distribution) -> None:
        self.layer = amounts.layer
        self._actions = actions
        self._choices = MultiCategorical(actions.choice_part)
        self._amounts = amounts

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        choices = self._choices.decide(self._logits(outputs), mask)
        means = self._means(outputs)
        amounts = self._amounts.decide(self._actions.for_choices(means, choices["action"]), None)
        action = ops.concatenate([ops.cast(choices["action"], means.dtype), amounts["action"]], 1)
        return choices | amounts | {"action": action, "means": means}

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        draws = [self._choices.draw(rng, shape)]
        if self._amounts.is_random:
            draws.append(self._amounts.draw(rng, (*shape[:-1], self._actions.box_part.size)))
        return np.concatenate(draws, axis=-1)

    def sample(self, decided: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
        size = self._actions.size
        chosen = self._choices.sample(decided, drawn[:, :size])
        amounts = self._actions.for_sampled_choices(decided["means"], chosen)
        if self._amounts.is_random:
            amounts = self._amounts.sample(decided | {"action": amounts}, drawn[:, size:])
        return np.concatenate([chosen, amounts], axis=1, dtype=amounts.dtype)

    def log_probability(self, outputs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        chosen = ops.cast(self._actions.chosen(action), "int32")
        means = self._actions.for_choices(self._means(outputs), chosen)
        of_choices = self._choices.log_probability(self._logits(outputs), chosen, mask)
        of_amounts = self._amounts.log_probability(means, self._actions.amounts(action), None)
        return of_choices + of_amounts

    def entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The deviation of the amounts is the same for all choices, and so is their entropy."""
        of_amounts = self._amounts.entropy(self._means(outputs)[:, 0], None)
        # The bonus is for the choices alone. It would let the deviation grow without end.
        return self._choices.entropy(self._logits(outputs), mask) + ops.stop_gradient(of_amounts)

    def overshoot(self, outputs: Tensor) -> Tensor | None:
        by_choice = self._amounts.overshoot(self._means(outputs))
        return None if by_choice is None else ops.mean(by_choice, axis=1)

    def imitation_loss(self, outputs: Tensor, labels: Any, mask: Tensor | None) -> Tensor:
        chosen = ops.cast(self._actions.chosen(labels.action), "int32")
        means = self._actions.for_choices(self._means(outputs), chosen)
        wanted = labels._replace(action=self._actions.amounts(labels.action))
        of_choices = -self._choices.log_probability(self._logits(outputs), chosen, mask)
        return of_choices + self._amounts.imitation_loss(means, wanted, None)

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self._actions.size]

    def _means(self, outputs: Tensor) -> Tensor:
        return self._actions.by_choice(outputs, width=self._actions.box_part.size)
