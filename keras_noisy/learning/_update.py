"""One update of every objective and target, as a function of tensors."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.learning._flat import FlatWeights
from keras_noisy.learning._objective import Batching, evaluate
from keras_noisy.learning._optimizers import Optimizers
from keras_noisy.learning._step import Plan, Step
from keras_noisy.networks import Networks
from keras_noisy.runtime import Arrays, Tensors

#: A plan for each objective, and one under `PREPARE`.
Plans = dict[str, Plan]
PREPARE = "@prepare"


class Update:
    """Its methods take a feed's tensors, and others whose names start with "@".

    Attributes:
        variables: Every variable that an update may change: the agent's, and its optimizers'.
        gradient_order: The objective and the variable of each gradient that users see.
    """

    def __init__(
        self, networks: Networks, optimizers: Optimizers, feed: Batching, own: Any
    ) -> None:
        self._networks, self.optimizers, self.feed = networks, optimizers, feed
        self._objectives, self._trained = optimizers.objectives, optimizers.trained
        self.variables = [*own, *optimizers.variables]
        pairs = [(name, v) for name, variables in self._trained.items() for v in variables]
        first = {id(variable): name for name, variable in reversed(pairs)}
        self.gradient_order = [(first.get(id(v)), v) for v in own if v.trainable]
        self.gradient_order += [(name, v) for name, v in pairs if first[id(v)] != name]

    def schedules(self, updates: int, count: int) -> Arrays:
        """Returns how far each target moves, and which objectives run, in the next updates."""
        numbers, periods = np.arange(updates + 1, updates + 1 + count), self._objectives.items()
        rows = {f"@due/{name}": numbers % x.every == 0 for name, x in periods if x.every > 1}
        for name, target in self._networks.schedules.items():
            moves = numbers % target.every == 0 if target.every else np.zeros(count, bool)
            rows[f"@target/{name}"] = moves * np.float32(target.tau)
        return rows

    def dry_run(self, plans: Plans, shared: Tensors, row: Tensors) -> None:
        """Fills `plans` with what the losses draw and return, and with the passes that train."""
        plans |= {name: Plan(name) for name in (PREPARE, *self._objectives)}
        tensors = self._prepare(shared, Step(self._networks, plans[PREPARE], None)) | row
        for name in self._objectives:
            step = self._step(plans[name], None)
            with step._tape:
                results = self._evaluate(name, step, tensors)
            step._complete_plan(results["loss"], self._renamed(name, results))
        keys = [key for plan in plans.values() for key in plan.zeros]
        if repeated := {key for key in keys if keys.count(key) > 1}:
            raise ValueError(f"Two objectives return {sorted(repeated)}. Give each its own name.")
        ranking = [x.every for x in self._objectives.values() if "priority" in plans[x.name].zeros]
        if self.feed.prioritized and ranking != [1]:
            raise ValueError('A prioritized replay needs a "priority" from a loss with `every=1`.')

    def prepare(self, plans: Plans, shared: Tensors) -> Tensors:
        """Returns what a burst's updates get of its shared inputs."""
        return self._prepare(_feeds(shared), Step(self._networks, plans[PREPARE], shared))

    def flat_weights(self, written: set[int]) -> FlatWeights | None:
        """Returns what makes a long burst under XLA faster, if it suits the optimizer."""
        suits = FlatWeights.suits(self.optimizers, written)
        return FlatWeights(self._networks, self.optimizers) if suits else None

    @contextlib.contextmanager
    def guard(self, flat: FlatWeights | None) -> Iterator[list[keras.Variable]]:
        """Stands around a burst, and gives the variables that its updates carry their work in."""
        skipped = self._networks.shared_statistics()
        if flat is None:
            yield [v for v in self.variables if id(v) not in skipped]
            return
        flat.load()
        yield [*flat.copies, *(v for v in self.variables if id(v) not in skipped | flat.covered)]
        flat.store()

    def run(self, plans: Plans, tensors: Tensors, flat: FlatWeights | None = None) -> Tensors:
        """Makes the update, and returns its results."""
        if flat is not None:
            flat.show()
        return self._apply(lambda name: self._gradients(plans[name], tensors), tensors, plans, flat)

    def gradients(self, plans: Plans, tensors: Tensors) -> tuple[list[tf.Tensor], Tensors]:
        """Returns the gradients of `gradient_order`, all at the same weights, and the results."""
        found: dict[Any, tf.Tensor] = {}
        results: Tensors = {}
        for name, variables in self._trained.items():
            own, returned = self._gradients(plans[name], tensors)
            scale, results = self.optimizers[name].scale_loss(tf.constant(1.0)), results | returned
            for variable, gradient in zip(variables, own, strict=True):
                found[name, id(variable)] = gradient / tf.cast(scale, gradient.dtype)
        values = [found[x, id(v)] if x else tf.zeros_like(v.value) for x, v in self.gradient_order]
        return values, self._with_total(results)

    def apply(self, tensors: Tensors) -> Tensors:
        """Makes the update from given gradients, which are named by their place in the order."""
        given = {(name, id(v)): tensors[str(i)] for i, (name, v) in enumerate(self.gradient_order)}

        def gradients(name: str) -> tuple[list[tf.Tensor], Tensors]:
            scaled = self.optimizers[name].scale_loss
            return [scaled(given[name, id(v)]) for v in self._trained[name]], {}

        return self._apply(gradients, tensors, {}, None)

    def _apply(
        self,
        gradients: Callable[[str], Any],
        tensors: Tensors,
        plans: Plans,
        flat: FlatWeights | None,
    ) -> Tensors:
        def descend(name: str) -> Tensors:
            values, results = gradients(name)
            if flat is not None:
                flat.descend(name, values)
            elif values:
                self.optimizers[name].apply(values, self._trained[name])
            return results

        results: Tensors = {}
        *earlier, _ = self._objectives
        for name, objective in self._objectives.items():
            with tf.name_scope(name) if earlier else contextlib.nullcontext():
                if objective.every == 1:
                    results |= descend(name)
                else:  # A branch, since zero gradients would still move Adam.
                    zeros = tf.nest.map_structure(tf.constant, plans[name].zeros if plans else {})
                    results |= tf.cond(tensors[f"@due/{name}"], partial(descend, name), zeros.copy)
                if flat is not None and name in earlier:
                    flat.show(name)
        self.optimizers.count_update()
        skipped = self._networks.shared_statistics() | (flat.covered if flat else set())
        with tf.name_scope("move_target"):
            for name in self._networks.targets:
                self._networks.move_target(name, tensors[f"@target/{name}"], skipped)
                if flat is not None:
                    flat.move_target(name, tensors[f"@target/{name}"])
        return self._with_total(results) if plans else {"loss": tf.zeros(())}

    def _prepare(self, shared: Tensors, step: Step) -> Tensors:
        return shared | self.feed.prepare(self._scaled(shared), step)

    def _scaled(self, tensors: Tensors) -> Tensors:
        """Rewards are stored raw, and scaled where a batch is drawn."""
        statistics = self._networks.statistics
        if "reward" not in tensors or not statistics.returns:
            return tensors
        return tensors | {
            "reward": tensors["reward"] / tf.cast(statistics.return_scale(), "float32")
        }

    def _step(self, plan: Plan, drawn: Tensors | None) -> Step:
        own, networks = set(map(id, self._trained[plan.name])), self._networks
        trains = [k for k, x in networks.online.items() if own & set(map(id, x.model.weights))]
        return Step(networks, plan, drawn, trains)

    def _evaluate(self, name: str, step: Step, tensors: Tensors) -> Tensors:
        objective, tensors = self._objectives[name], _feeds(tensors)
        tensors = tensors if objective.raw_rewards else self._scaled(tensors)
        results = evaluate(objective, self.feed.minibatch(tensors), step)
        return {k: x for k, x in results.items() if k != "priority" or self.feed.prioritized}

    def _gradients(self, plan: Plan, tensors: Tensors) -> tuple[list[tf.Tensor], Tensors]:
        name, sources = plan.name, [variable.value for variable in self._trained[plan.name]]
        with tf.GradientTape() as tape:
            results = self._evaluate(name, self._step(plan, tensors), tensors)
            loss = self.optimizers[name].scale_loss(results["loss"])
        found = tape.gradient(loss, sources)
        if sources and all(gradient is None for gradient in found):
            raise ValueError(
                f"The loss of the objective {name!r} has no gradient for any weight that it "
                "trains. Check `trains`, and that the loss uses `step.online`."
            )
        found = [tf.zeros_like(x) if g is None else g for g, x in zip(found, sources, strict=True)]
        return list(map(tf.convert_to_tensor, found)), self._renamed(name, results)

    def _renamed(self, name: str, results: Tensors) -> Tensors:
        several = len(self._objectives) > 1
        return {f"{name}_loss" if several and k == "loss" else k: x for k, x in results.items()}

    def _with_total(self, results: Tensors) -> Tensors:
        if len(self._objectives) == 1:
            return results
        losses = [tf.cast(results[f"{name}_loss"], tf.float32) for name in self._objectives]
        return results | {"loss": tf.add_n(losses)}


def _feeds(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name[0] != "@"}
