"""What `compile` leads to: the optimizers' state, and a learner that is traced for them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.parts import plain_attributes
from keras_noisy.agents._build import Parts
from keras_noisy.agents._descriptions import described
from keras_noisy.agents._settings import Plain
from keras_noisy.layers import layers_by_path
from keras_noisy.learning import Learner, Objective, Optimizers, inner_optimizer, rate_in_effect
from keras_noisy.runtime import CompileOptions, beside, compiling, keras_allows_xla
from keras_noisy.training import Logs, Progress

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent

#: The arguments of `compile` beside the optimizer.
OPTION_NAMES = ("steps_per_execution", "jit_compile", "run_eagerly", "overlap")

MakeObjectives = Callable[[], list[Objective]]


@dataclasses.dataclass
class Compilation:
    """Keeps an agent's optimizers and learner in step with `agent.optimizer` and the options.

    Its methods read the agent's public attributes, and keep nothing of it but its hooks.

    Attributes:
        chosen_optimizer: The config of the optimizer when the user passed it. It is `None` if the
            agent or a file made the optimizer.
        chosen_options: The names of the options that the user passed.
        saved_coverage: For each objective, the variables that a file has optimizer state for.
        traced_with: What the learner's traces hold as constants.
    """

    options: CompileOptions
    chosen_optimizer: dict[str, Any] | None = None
    chosen_options: frozenset[str] = frozenset()
    saved_coverage: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    optimizers: Optimizers | None = None
    learner: Learner | None = None
    traced_with: Sequence[object] = ()

    def optimizers_of(self, optimizer: keras.Optimizer | None) -> Optimizers | None:
        """Returns the optimizers, unless they were made for another `optimizer`."""
        if self.optimizers is None or self.optimizers.shown is not optimizer:
            return None
        return self.optimizers

    def has_default_optimizer(self, agent: "Agent") -> bool:
        """Whether the agent made its optimizer itself, and would make the same one now."""
        if agent.optimizer is None or agent.optimizer.built or self.chosen_optimizer is not None:
            return False
        return described(agent.optimizer) == described(agent.default_optimizer())

    def build_optimizers(self, agent: "Agent", parts: Parts, objectives: MakeObjectives) -> None:
        """Makes whatever state each objective's optimizer still lacks."""
        if _needs_loss_scale(agent.optimizer, parts.networks.models):
            agent.optimizer = keras.optimizers.LossScaleOptimizer(agent.optimizer)
        self.optimizers = self.optimizers_of(agent.optimizer) or Optimizers(agent.optimizer)
        with compiling(), beside(agent.weights):
            self.optimizers.build(
                parts.add_ons.with_objectives(objectives(), agent.trainable_variables),
                parts.networks,
                agent.trainable_variables,
                agent.variables,
                self.saved_coverage,
            )
        parts.scaling.get_slots = self.optimizers.weight_like_slots

    def ready_learner(
        self,
        agent: "Agent",
        *,
        parts: Parts,
        objectives: MakeObjectives,
        progress: Progress,
        rng: np.random.Generator,
    ) -> Learner:
        """Returns the learner, which is a new one if any constant of its traces has changed."""
        if self.optimizers is not None:
            self.optimizers.follow_weights_until_first_update()
        if self.learner is not None:
            if self.traced_with == _constants(agent, parts, objectives):
                return self.learner
            self.learner.stop_thread()
        self.build_optimizers(agent, parts, objectives)
        assert self.optimizers is not None
        self.options.check_xla([agent, *parts.networks.models])
        self.learner = Learner(
            feed=parts.feed,
            networks=parts.networks,
            scaling=parts.scaling,
            optimizers=self.optimizers,
            variables=agent.variables,
            add_ons=parts.add_ons,
            average=parts.average,
            policy=parts.policy,
            strategies=parts.strategies,
            progress=progress,
            rng=rng,
            after_updates=agent.after_updates,
            options=self.options,
        )
        self.traced_with = _constants(agent, parts, objectives)
        return self.learner

    def wait(self) -> None:
        """Returns when no burst is writing the weights. Any thread may call it."""
        if self.learner is not None:
            self.learner.wait()

    def complete_burst(self) -> None:
        """As `wait`, and also counts that burst and writes its priorities."""
        if self.learner is not None:
            self.learner.complete_burst()

    def swap_averages(self, averaged: bool) -> None:
        if self.optimizers is not None:
            self.optimizers.swap_averages(averaged)

    def rate_logs(self, optimizer: keras.Optimizer) -> Logs:
        logs = {"learning_rate": rate_in_effect(optimizer)}
        if self.optimizers is not None:
            logs |= self.optimizers.rate_logs()
        return logs


def checked_options(
    steps_per_execution: int | str | None,
    jit_compile: bool | str | None,
    run_eagerly: bool | None,
    overlap: bool | str | None,
) -> dict[str, Plain]:
    """Returns those options of `compile` that were passed."""
    options: dict[str, Plain] = {}
    if steps_per_execution is not None:
        options["steps_per_execution"] = checks.choice_or_integer(
            "steps_per_execution", steps_per_execution, ("auto",)
        )
    if jit_compile is not None:
        options["jit_compile"] = checks.flag_or_auto("jit_compile", jit_compile)
    if run_eagerly is not None:
        options["run_eagerly"] = checks.flag("run_eagerly", run_eagerly)
    if overlap is not None:
        options["overlap"] = checks.flag_or_auto("overlap", overlap)
    return options


def _needs_loss_scale(optimizer: keras.Optimizer, models: Sequence[keras.layers.Layer]) -> bool:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return False
    layers = [layer for model in models for layer in layers_by_path(model).values()]
    return any(layer.dtype_policy.name == "mixed_float16" for layer in layers)


def _constants(agent: "Agent", parts: Parts, objectives: MakeObjectives) -> list[object]:
    """Returns all that a trace may hold as a constant. Numbers are text, so NaN equals itself."""
    return [
        objectives,
        agent.optimizer,
        _optimizer_constants(inner_optimizer(agent.optimizer)),
        [id(variable) for variable in agent.trainable_variables],
        keras_allows_xla(),
        parts.add_ons.constants(),
        [repr(getattr(agent, name)) for name in OPTION_NAMES],
        _public_values(agent),
    ]


def _optimizer_constants(optimizer: keras.Optimizer) -> list[object]:
    # Keras has no public way to read a schedule. A trace reads a variable afresh, so only another
    # variable or another schedule matters.
    rates = [value for name, value in vars(optimizer).items() if name.endswith("learning_rate")]
    identities = [id(rate) if isinstance(rate, keras.Variable) else rate for rate in rates]
    return [identities, _public_values(optimizer)]


def _public_values(owner: object) -> dict[str, str]:
    """Returns the plain attributes that a user may have assigned since a loss read them."""
    return {
        name: text
        for name, text in plain_attributes(owner).items()
        if not name.startswith("_") and name != "history"
    }
