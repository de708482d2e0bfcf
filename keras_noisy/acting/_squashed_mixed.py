"""SAC's policy for mixed actions: a softmax over choices, and a squashed Gaussian for each."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from keras_noisy.acting._squashed import SquashedGaussian
from keras_noisy.actions import MixedActions, MultiCategorical
from keras_noisy.exploration import Context, Strategy, next_pink, restart_pink

Tensor = Any


class MixedPolicy(keras.layers.Layer):
    """Reads an actor's logits, and then the means and log-deviations for each choice.

    The arguments are those of `SquashedGaussian`.
    """

    def __init__(
        self, actions: MixedActions, example: Any, entropy_coef: float, dtype: str
    ) -> None:
        super().__init__(name="gaussian", dtype=dtype)
        self.actions = actions
        self.choices = MultiCategorical(actions.choice_part)
        if [part.shape[1:] for part in keras.tree.flatten(example)] != [(self.width(actions),)]:
            raise ValueError(
                f"For {actions.space}, the actor must give a logit for each of {actions.size} "
                "choices, and then the Box's means and log-deviations for each choice: end it in "
                f"`Dense({self.width(actions)})`. "
                f"Received: {keras.tree.map_structure(np.shape, example)}"
            )
        one_choice = self.moments(example)[:, 0]
        self.amounts = SquashedGaussian(actions.box_part, one_choice, entropy_coef, dtype)
        start = initializers.Constant(math.log(entropy_coef))
        self.log_choice_coef = self.add_weight((), start, name="log_choice_coef")
        self.built = True

    @staticmethod
    def width(actions: MixedActions) -> int:
        """Returns the number of an actor's outputs."""
        return actions.size * (1 + 2 * actions.box_part.size)

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.choices.logits(outputs[:, : self.actions.size], mask)

    def moments(self, outputs: Tensor) -> Tensor:
        """Returns `(B, A, 2 * d)`."""
        return self.actions.by_choice(outputs, width=2 * self.actions.box_part.size)

    def decide(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        logits = self.logits(outputs, mask)
        chosen = self.choices.best(logits)
        moments = self.moments(outputs)
        amounts = self.amounts.decide(self.actions.for_choices(moments, chosen))["action"]
        action = ops.concatenate([ops.cast(chosen, amounts.dtype), amounts], axis=1)
        return {"action": action, "logits": logits, "moments": moments}


class MixedSampling(Strategy):
    """Draws the choices from the policy, and then the amounts as `SquashedSampling` does."""

    def __init__(self, actions: MixedActions) -> None:
        self._actions = actions
        self._choices = MultiCategorical(actions.choice_part)

    def on_episode_begin(self, context: Context, envs: Sequence[int]) -> None:
        size = self._actions.box_part.size
        restart_pink(context, context.memory(self), envs, share=1 / size**2, size=size)

    def choose(self, context: Context, actions: np.ndarray) -> np.ndarray:
        gumbel = self._choices.draw(context.rng, (context.num_envs, self._actions.size))
        chosen = self._choices.sample(context.outputs, gumbel)
        moments = self._actions.for_sampled_choices(context.outputs["moments"], chosen)
        mean, spread = np.split(moments, 2, axis=1)
        noise = next_pink(context, context.memory(self))
        amounts = np.tanh(mean + SquashedGaussian.stddev_of(spread) * noise)
        return np.concatenate([chosen, amounts], axis=1)
