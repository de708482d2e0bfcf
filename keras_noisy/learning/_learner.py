"""The learner: it takes experience, and makes the updates that the experience makes due.

To follow one update, read `Learner.learn` and `Learner.update`, which run on the host, and then
`Learner._update`, which is traced.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.acting import Actor, Experience, Policy
from keras_noisy.exploration import Strategy, show_steps
from keras_noisy.learning._add_ons import AddOns
from keras_noisy.learning._flat import FlatWeights
from keras_noisy.learning._gradients import GradientList, Gradients
from keras_noisy.learning._inputs import Burst, BurstFeed, Inputs
from keras_noisy.learning._interface import LearnerProgress
from keras_noisy.learning._objective import (
    AddOnObjective,
    checked_results,
    is_logged,
    reduced,
    require_consistent,
)
from keras_noisy.learning._optimizers import Optimizers
from keras_noisy.learning._overlap import Overlap
from keras_noisy.learning._plan import DryRun, Plan, PlannedRun, Plans, Supplier
from keras_noisy.learning._probes import make_probe
from keras_noisy.learning._step import Penalties, Step
from keras_noisy.learning._traces import LoadedBurst, Traces, UpdateFunctions
from keras_noisy.learning._weight_average import WeightAverage
from keras_noisy.networks import Networks
from keras_noisy.runtime import Arrays, CompileOptions, Mode, Tensors
from keras_noisy.scaling import Scaling

# A shorter burst takes no longer than handing it to another thread.
_FEWEST_TO_OVERLAP = 8


class Learner:
    """Trains an agent's networks, for one optimizer and one set of options.

    Making one traces the losses once and runs nothing. That refuses a bad loss before any step is
    taken, and finds the names of the logs. An update is traced when the first one is due.

    Args:
        feed: Stores experience, and hands out bursts of updates.
        scaling: Counts the steps, and gives a loss its units.
        optimizers: Has the objectives, and the optimizer and the trained variables of each.
        variables: All the agent's variables.
        add_ons: May change each batch, and add to its results.
        average: Follows the weights, and stands in for them between epochs.
        policy: Gets the new weights after each burst.
        strategies: May try the policy after updates.
        progress: Counts the updates.
        rng: The stream of the losses' draws and of the strategies' trials.
        after_updates: The algorithm's hook.

    Attributes:
        log_keys: The results whose means go into the logs.
    """

    def __init__(
        self,
        *,
        feed: BurstFeed,
        networks: Networks,
        scaling: Scaling,
        optimizers: Optimizers,
        variables: Sequence[keras.Variable],
        add_ons: AddOns,
        average: WeightAverage,
        policy: Policy,
        strategies: Sequence[Strategy],
        progress: LearnerProgress,
        rng: np.random.Generator,
        after_updates: Callable[[Arrays], None],
        options: CompileOptions,
    ) -> None:
        if not any(variable.trainable for variable in variables):
            raise ValueError("The network has no trainable weights.")
        if options.jit_compile is True and not options.allows_xla:
            message = "Keras allows no XLA for this agent, so it runs with `jit_compile=False`."
            warnings.warn(message, stacklevel=3)
        self.feed = feed
        self._networks = networks
        self._scaling = scaling
        self._optimizers = optimizers
        self._objectives = optimizers.objectives
        self._algorithms_objectives = [
            name for name, x in self._objectives.items() if not isinstance(x, AddOnObjective)
        ]
        self._add_ons = add_ons
        self._average = average
        self._policy = policy
        self._strategies = strategies
        self._progress = progress
        self._rng = rng
        self._after_updates = after_updates
        self._overlap_option = options.overlap
        self._overlap = Overlap(policy.snapshot)
        self._gradient_list = GradientList(optimizers, variables)
        self._traces = Traces(
            UpdateFunctions(
                schedules=self._schedules,
                dry_run=self._dry_run,
                prepare=self._prepare,
                update=self._update,
                compute_gradients=self._compute_gradients,
                apply_gradients=self._apply_gradients,
            ),
            networks=networks,
            scaling=scaling,
            optimizers=optimizers,
            variables=[*variables, *optimizers.variables],
            snapshot=policy.snapshot,
            options=options,
        )
        example = feed.example()
        results = dict.fromkeys(["loss", *self._traces.plans(example).result_names])
        self.log_keys = [name for name in results if is_logged(name)]
        feed.set_burst_length(options.steps_per_execution, self._traces.drawn_bytes(example))

    # From experience to bursts, on the host.

    def steps_until_due(self) -> int:
        """Returns how many steps to collect before there is something to learn."""
        return self.feed.steps_until_due()

    def observe(self, experience: Experience) -> Arrays | None:
        """Takes experience. A worker's gradients are applied at once, and give their results."""
        steps = experience.data
        if isinstance(steps, Gradients):
            assert steps.observed is not None
            self._scaling.add(steps.observed, experience.stream)
            self.apply_gradients(steps.values)
            return steps.results
        if steps is not None:
            self.feed.add(experience)
        if isinstance(steps, dict):
            self._scaling.add(steps, experience.stream)
            if experience.chosen is not None:
                steps = steps | {"action": experience.chosen}
            show_steps(self._strategies, steps, self._networks.spaces)
        return None

    def learn(self, actor: Actor | None) -> Iterator[Arrays]:
        """Runs the bursts that are due, unless `start` will, and yields the results of each."""
        if not self.overlaps(actor):
            yield from map(self.update, self.feed.bursts(self._progress.env_steps, flush=False))
        self.probe()

    def flush(self) -> Iterator[Arrays]:
        """As `learn`, at the end of an epoch, where a short burst runs too."""
        yield from map(self.update, self.feed.bursts(self._progress.env_steps, flush=True))
        self.probe()

    def update(self, burst: Burst) -> Arrays:
        """Runs `_update` on each row of a burst, and returns the results."""
        results, weights = self._load(burst).run()
        self._policy.snapshot.publish(weights)
        self._record(burst, results, weights)
        return results

    def probe(self) -> None:
        """Lets each strategy try the policy, as often as the feed says."""
        for draw_states in self.feed.probes():
            for strategy in self._strategies:
                probe = make_probe(
                    policy=self._policy,
                    draw_states=draw_states,
                    step=self._progress.schedule_step,
                    rng=self._rng,
                )
                strategy.adapt(probe)

    def exploration_logs(self) -> dict[str, float]:
        """Returns the values that the strategies have now, such as epsilon."""
        logs: dict[str, float] = {}
        for strategy in self._strategies:
            logs |= strategy.logs(self._progress.schedule_step)
        return logs

    def _record(self, burst: Burst, results: Arrays, weights: np.ndarray) -> None:
        self._progress.updates += len(results["loss"])
        self._average.add(self._progress.updates, lambda: self._policy.snapshot.by_id(weights))
        self.feed.feedback(burst, results)
        self._after_updates(results)

    def _load(self, burst: Burst) -> LoadedBurst:
        if self._scaling.may_move:
            with self._average.forgetting_if_changed():
                self._scaling.before_updates(self._optimizers.learns)
        return self._traces.load(burst, self._rng, self._progress.updates)

    # One update, traced.

    def _update(self, plans: Plans, inputs: Inputs[tf.Tensor], flat: FlatWeights | None) -> Tensors:
        """Descends each objective's loss in turn, moves the targets, and returns the results.

        With `flat`, the same arithmetic runs on copies of the weights that lie in a few vectors.
        """
        if flat is not None:
            flat.show_all()
        inputs, results = self._apply_add_ons(plans, inputs)

        def descend(name: str) -> Tensors:
            gradients, own_results = self._gradients(name, plans, inputs)
            with tf.name_scope("optimizer"):
                self._step_optimizer(name, gradients, flat)
            return own_results

        has_several = len(self._objectives) > 1
        for name in self._objectives:
            with tf.name_scope(name) if has_several else contextlib.nullcontext():
                skipped = plans.objectives[name].zeros
                results |= _if_due(inputs.due.get(name), functools.partial(descend, name), skipped)
                if flat is not None:
                    flat.show_to_later_objectives(name)
        self._optimizers.count_update()
        self._move_targets(inputs.target_rates, flat)
        return self._with_total_loss(results)

    def _gradients(
        self, name: str, plans: Plans, inputs: Inputs[tf.Tensor]
    ) -> tuple[list[tf.Tensor], Tensors]:
        """Returns an objective's gradient for each variable that it trains, and its results."""
        weights = [variable.value for variable in self._optimizers.trained[name]]
        supplier = PlannedRun(plans.objectives[name], inputs.draws)
        with tf.GradientTape() as tape, tf.name_scope("loss"):
            loss, results = self._loss(name, inputs.data, supplier)
            loss = self._optimizers[name].scale_loss(loss)  # It scales only in half precision.
        with tf.name_scope("gradients"):
            gradients = tape.gradient(loss, weights)
        if weights and all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss of the objective {name!r} has no gradient for any weight that it "
                "trains. Check `trains`, and that the loss uses `step.online`."
            )
        dense = [
            tf.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(gradients, weights, strict=True)
        ]
        return dense, results

    def _loss(self, name: str, data: Tensors, supplier: Supplier) -> tuple[tf.Tensor, Tensors]:
        """Returns an objective's loss, and its results, which are scalars except "priority"."""
        objective = self._objectives[name]
        if isinstance(objective, AddOnObjective):
            minibatch = self.feed.transitions(data)
        else:
            minibatch = self.feed.minibatch(data)
        penalties = Penalties(self._networks, trained=self._optimizers.trained_networks[name])
        returned = objective.loss(
            minibatch.batch, Step(self._networks, self._scaling.returns, supplier, penalties)
        )
        results = reduced(checked_results(objective, returned, minibatch.weight), minibatch.weight)
        loss = results["loss"]
        for term in penalties.terms():
            loss += tf.cast(minibatch.share, loss.dtype) * tf.cast(tf.reduce_sum(term), loss.dtype)
        results["loss"] = loss
        if not self.feed.prioritized:
            results.pop("priority", None)
        if self._algorithms_objectives != [name]:
            results = {f"{name}_loss" if key == "loss" else key: x for key, x in results.items()}
        return loss, results

    def _step_optimizer(
        self, name: str, gradients: list[tf.Tensor], flat: FlatWeights | None
    ) -> None:
        if flat is not None:
            flat.step_optimizer(name, gradients)
        elif gradients:
            self._optimizers[name].apply(gradients, self._optimizers.trained[name])

    def _move_targets(self, rates: Tensors, flat: FlatWeights | None) -> None:
        # The statistics write to a network and its target alike.
        statistics = self._scaling.statistics()
        with tf.name_scope("move_target"):
            for name, rate in rates.items():
                pairs = (
                    self._networks.target_pairs(name) if flat is None else flat.target_pairs(name)
                )
                move_target([pair for pair in pairs if id(pair[0]) not in statistics], rate)

    def _schedules(self, updates: int, count: int) -> Inputs[np.ndarray]:
        """Runs on the host: says which objectives are due, and how far each target moves."""
        numbers = np.arange(updates + 1, updates + 1 + count)
        due = {name: numbers % x.every == 0 for name, x in self._objectives.items() if x.every > 1}
        target_rates = {}
        for name, target in self._networks.schedules.items():
            moves = numbers % target.every == 0 if target.every else np.zeros(count, bool)
            target_rates[name] = moves * np.float32(target.tau)
        return Inputs(data={}, draws={}, due=due, target_rates=target_rates)

    def _with_total_loss(self, results: Tensors) -> Tensors:
        """Adds "loss" as the sum of the algorithm's losses, if it has several."""
        names = self._algorithms_objectives
        if len(names) == 1:
            return results
        losses = [tf.cast(results[f"{name}_loss"], tf.float32) for name in names]
        return results | {"loss": tf.add_n(losses)}

    def _prepare(self, shared: Tensors, supplier: Supplier) -> Tensors:
        """Returns what a burst's updates get of its shared data, such as a rollout's advantages."""
        step = Step(self._networks, self._scaling.returns, supplier)
        shared = self._add_ons.begin_burst(shared, self.feed, step)
        return shared | self.feed.prepare(shared, step)

    def _apply_add_ons(
        self, plans: Plans, inputs: Inputs[tf.Tensor]
    ) -> tuple[Inputs[tf.Tensor], Tensors]:
        """Returns the inputs with the add-ons' changes to the batch, and the add-ons' results."""
        step = Step(self._networks, self._scaling.returns, PlannedRun(plans.add_ons, inputs.draws))
        data, results = self._add_ons.begin_update(inputs.data, self.feed, step)
        return inputs._replace(data=data), results

    def _dry_run(self, plans: Plans, shared: Tensors, row: Tensors) -> None:
        """Fills `plans` with what the losses draw and return, and with the passes that train."""
        data = self._prepare(shared, DryRun(plans.prepare)) | row
        run = DryRun(plans.add_ons)
        data, results = self._add_ons.begin_update(
            data, self.feed, Step(self._networks, self._scaling.returns, run)
        )
        run.finish(results)
        for name in self._objectives:
            plans.objectives[name] = Plan()
            run = DryRun(plans.objectives[name])
            with run.tape:
                loss, results = self._loss(name, data, run)
            run.finish(results, loss)
        require_consistent(self._objectives, plans, self.feed.prioritized)

    # Learning on a second thread, while the actor collects.

    def overlaps(self, actor: Actor | None) -> bool:
        """Whether bursts run while `actor` collects. It never depends on a clock."""
        if actor is None or not (self._overlap_option and self.feed.may_lag):
            return False
        if self._overlap_option is True:
            return self.feed.burst_length > 1
        if self.feed.burst_length < _FEWEST_TO_OVERLAP:
            return False
        # On a CPU, a compiled policy would compete with the burst for the same cores.
        return actor.exploring.reads_snapshot or not self._traces.is_on_cpu

    def start(self, actor: Actor | None) -> Iterator[Arrays]:
        """With overlap, runs the bursts that are due, and leaves the last one running.

        Only `actor` may run until `join`, and it acts with the weights from before that burst.
        """
        if actor is None or not self.overlaps(actor):
            return
        for burst in self.feed.bursts(self._progress.env_steps, flush=False):
            if self.feed.has_another():
                yield self.update(burst)
            else:
                loaded = self._load(burst)
                actor.hold()
                self._overlap.start(burst, loaded)

    def wait(self) -> None:
        """Returns when no burst is running. Any thread may call it."""
        self._overlap.wait()

    def complete_burst(self) -> None:
        """Brings the agent's state up to date with a burst left running. The policy still lags."""
        completed = self._overlap.complete()
        if completed is not None:
            burst, (results, weights) = completed
            self._record(burst, results, weights)

    def stop_thread(self) -> None:
        """Completes any running burst, and ends its thread. Call it before dropping the learner."""
        try:
            self.complete_burst()
        finally:
            self._overlap.close()

    def join(self) -> Arrays | None:
        """Gives the policy the weights of the burst left running, and returns its results."""
        try:
            self.complete_burst()
        finally:
            results = self._overlap.release()
        return results

    # The ends of episodes, of epochs and of a `fit`.

    def begin_epoch(self) -> None:
        """Goes on from the weights that the last update left, unless no update can change any."""
        if self._optimizers.learns():
            self._average.resume()
        else:
            self._average.forget()

    def end_epoch(self) -> None:
        """Puts the average of the weights into the network, for validation and for callbacks."""
        if not self._optimizers.keeps_averages:
            self._average.show()

    def cut_episodes(self) -> None:
        """Counts the open episodes as truncated, within a `fit` that goes on with new ones."""
        self.feed.cut_episodes()
        self._scaling.end_episodes()

    def end_episodes(self) -> None:
        """Counts the open episodes as truncated, before the last updates of a `fit`."""
        self.feed.end_episodes()
        self._scaling.end_episodes()

    def discard_waiting(self) -> None:
        """Drops the steps that the statistics have buffered, so that `close` changes no weight."""
        self._scaling.history.discard_waiting()

    def close(self) -> None:
        """Ends a `fit`, also one that failed."""
        self._overlap.close()
        self.feed.close()
        self._scaling.end_episodes()

    def assign_averages(self) -> None:
        """Lets an optimizer that averages the weights put the averages in their place."""
        self._optimizers.assign_averages()
        self._networks.version.advance()

    # An update in two halves, for users and for workers.

    def compute_gradients(self, burst: Burst) -> Gradients:
        """Returns every objective's gradients at the same weights, for a burst of one update."""
        values, results = self._traces.compute_gradients(burst, self._rng)
        rows = {name: value.numpy()[None] for name, value in results.items()}
        return Gradients(values=values, results=rows)

    def apply_gradients(self, gradients: Sequence[tf.Tensor]) -> None:
        """Makes one update from the values that `compute_gradients` gave."""
        columns = self._gradient_list.as_columns(gradients)
        self._scaling.before_updates(self._optimizers.learns)
        weights = self._traces.apply_gradients(columns, self._progress.updates)
        self._progress.updates += 1
        self._average.forget()
        self._policy.snapshot.publish(weights)

    def _compute_gradients(
        self, plans: Plans, inputs: Inputs[tf.Tensor]
    ) -> tuple[list[tf.Tensor], Tensors]:
        gradients = {}
        inputs, results = self._apply_add_ons(plans, inputs)
        for name in self._objectives:
            gradients[name], own_results = self._gradients(name, plans, inputs)
            results |= own_results
        return self._gradient_list.join(gradients), self._with_total_loss(results)

    def _apply_gradients(self, inputs: Inputs[tf.Tensor]) -> None:
        def descend(name: str) -> Tensors:
            self._step_optimizer(name, self._gradient_list.of_objective(name, inputs.data), None)
            return {}

        for name in self._objectives:
            _if_due(inputs.due.get(name), functools.partial(descend, name), skipped={})
        self._optimizers.count_update()
        self._move_targets(inputs.target_rates, None)

    # For the agent.

    def with_feed(self, feed: BurstFeed) -> Self:
        """Returns a learner that takes its bursts from `feed`, and shares this one's traces."""
        other = copy.copy(self)
        other.feed = feed
        return other

    def mode(self) -> Mode:
        """Returns how the feed's bursts run."""
        return self._traces.mode(self.feed.burst_length)

    def graph(self) -> tuple[Callable[..., Tensors], list[np.ndarray]]:
        """Returns one update as a function of tensors, and typical arguments for it."""
        return self._traces.graph(self.feed.example())

    def forget_traces(self) -> None:
        """Call it when a value has changed that the traces hold as a constant."""
        self._traces.forget()


def move_target(pairs: Iterable[tuple[keras.Variable, tf.Tensor]], rate: tf.Tensor | float) -> None:
    """Moves each target weight towards its online weight. It is exact at the rates 0 and 1."""
    for target, online in pairs:
        if "float" in target.dtype:
            share = tf.cast(rate, target.dtype)
            target.assign((1 - share) * target.value + share * tf.convert_to_tensor(online))
        else:
            target.assign(tf.where(rate > 0, online, target.value))


def _if_due(due: tf.Tensor | None, descend: Callable[[], Tensors], skipped: Arrays) -> Tensors:
    """Calls `descend` in the updates where it is due, and gives `skipped` in the others."""
    if due is None:
        return descend()
    # This needs a branch, since zero gradients would still move Adam.
    zeros = {name: tf.constant(value) for name, value in skipped.items()}
    return tf.cond(due, descend, zeros.copy)
