"""Imitation learning on many problems at once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.agents import _loop
from keras_noisy.agents._imitation import _dataset
from keras_noisy.agents._imitation._batches import OBJECTIVES, Batches, score
from keras_noisy.agents._imitation._course import EpochCourse
from keras_noisy.agents._imitation._learning_rates import checked_steps
from keras_noisy.agents._imitation._penalties import PENALTIES
from keras_noisy.agents._imitation._problem import Problem, by_name, noting
from keras_noisy.agents._imitation._rollouts import Reports, open_player
from keras_noisy.agents._imitation._student import Student
from keras_noisy.agents._imitation._workers import remote_reports
from keras_noisy.agents._persistent import PathLike
from keras_noisy.runtime._burst import Arrays, Tensors

# Enough updates to hide the call into TensorFlow, few enough for Ctrl-C to be prompt.
_BURST_UPDATES = 50


@register
class Imitation(Student):
    """Learns one policy from teachers on many problems, as the ASNets trainer does.

    In each epoch the student plays every problem, the teachers label the states that it meets,
    and it learns from all the labels so far (Toyer et al., 2020; DAgger, Ross et al., 2011).

    Args:
        network: Maps observations to logits `(B, A)`. If it takes any size, as
            `kn.planning.ASNet` does, problems may differ in size. `None` makes one.
        objective: `"any_good_action"` copies all the cheapest actions, `"single_action"` one of
            them, and `"max_advantage"` lowers the expected cost.
        batch_size: Shared equally among the problems that have data, each share rounded up.
        rollouts_per_epoch: The episodes that are played on each problem.
        batches_per_epoch: The updates of an epoch.
        l1, l2, group_lasso: The coefficient of each penalty on the weights.
        learning_rate_steps: `(epoch, rate)` pairs. Epochs count from 0, over all `fit` calls.
        hidden_units: The widths of the default network's hidden layers.
        mask_key: As in `Agent`.
        seed: As in `Agent`.

    Examples:
        >>> problem = kn.Problem("CartPole-v1", lambda state, info: int(state[2] + state[3] > 0))
        >>> agent = kn.agents.Imitation(batches_per_epoch=50, seed=0)
        >>> agent.fit([problem], epochs=1, verbose=0).history["step"]
        [50]
    """

    _update_logs = ("loss", "imitation_loss", *(f"{name}_penalty" for name in PENALTIES))

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        objective: str = "any_good_action",  # It does not punish a tie broken the other way.
        batch_size: int = 64,  # The ASNets papers' value.
        rollouts_per_epoch: int = 25,  # On three problems, about the papers' 70.
        batches_per_epoch: int = 300,  # The first paper's value.
        l1: float = 0.0,
        l2: float = 0.0,
        group_lasso: float = 0.0,
        learning_rate_steps: Sequence[tuple[int, float]] | None = None,
        hidden_units: int | Sequence[int] | None = None,
        mask_key: str | None = "auto",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(network, mask_key=mask_key, seed=seed, name=name)
        self._declare(
            objective=checks.choice("objective", objective, list(OBJECTIVES)),
            batch_size=checks.integer("batch_size", batch_size),
            rollouts_per_epoch=checks.integer("rollouts_per_epoch", rollouts_per_epoch),
            batches_per_epoch=checks.integer("batches_per_epoch", batches_per_epoch),
            l1=checks.number("l1", l1),
            l2=checks.number("l2", l2),
            group_lasso=checks.number("group_lasso", group_lasso),
            learning_rate_steps=checked_steps(learning_rate_steps),
        )
        self._declare_shaping(hidden_units=hidden_units)
        self._data: _dataset.Dataset = {}

    def fit(  # type: ignore[override]
        self,
        problems: Problem | Sequence[Problem] | None = None,
        *,
        epochs: int,
        dataset: PathLike | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        workers: Any = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains for `epochs` more epochs.

        Args:
            problems: What to play. Each goes on with the data that it has under its name.
            epochs: Each plays every problem, and then makes `batches_per_epoch` updates.
            dataset: A file from `save_dataset`, to train on all of it. No teacher is then asked,
                and `problems`, which may be left out, only measure success.
            callbacks: As in `Agent.fit`.
            workers: A `kn.distributed.Ray`, to play and label the problems in parallel.
            verbose: As in `Agent.fit`.

        Raises:
            ValueError: If no problem has any data, or a teacher's answer has the wrong form.
        """
        epochs, named = checks.integer("epochs", epochs), by_name(problems)
        if workers is not None and not hasattr(workers, "_pool"):
            raise TypeError(f"`workers` must be a `kn.distributed.Ray`. Received: {workers!r}")
        given = None if dataset is None else _dataset.read(dataset)
        if not (named or given):
            raise ValueError("There is no data to train on. Pass `problems`, or a `dataset`.")
        with contextlib.ExitStack() as opened:
            players = {n: opened.enter_context(open_player(self, n, p)) for n, p in named.items()}
            blanks = {name: player.blank for name, player in players.items()}
            for name, examples in (blanks | (given or {})).items():
                _dataset.require_same(name, self._data, examples, "This agent")
                _dataset.require_same(
                    name, {name: examples}, blanks.get(name, examples), "The file"
                )
                with noting(name):
                    self._build_for(examples.spaces)

            @contextlib.contextmanager
            def open_reports() -> Iterator[Reports]:
                if workers is None or not named:
                    yield lambda seeds: (players[n].play(seeds[n], given is None) for n in seeds)
                else:
                    with remote_reports(self, workers, named, given is None) as reports:
                        yield reports

            self._ready_learner()
            course = EpochCourse(self, blanks, open_reports, epochs, given)
            thresholds = {player.reward_threshold for player in players.values()}
            threshold = thresholds.pop() if len(thresholds) == 1 else None
            course.params["reward_thresholds"] = {"episode_return": threshold, "success_rate": 1.0}
            return _loop.run(self, course, callbacks, verbose)

    def save_dataset(self, path: PathLike) -> None:
        """Writes every problem's labelled states and their counts to one HDF5 file.

        The file replaces an earlier one in a single step. A callback may call this.
        """
        if not any(self._data.values()):
            raise ValueError("This agent has no data to save. Call `fit` first.")
        _dataset.write(self._data, path)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # Rollouts always sample the policy, and the network must stand alone to go on to PPO.
        del config["exploration"], config["normalize_observations"]
        return config

    def get_state(self) -> dict[str, Any]:
        # Under this key, `include_replay=False` leaves it out.
        return super().get_state() | {"replay": _dataset.to_state(self._data)}

    def set_state(self, state: dict[str, Any]) -> None:
        data = _dataset.from_state(state.get("replay", []))
        super().set_state(state)
        self._data = data

    def _default_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(1e-3)  # The ASNets papers' choice.

    def _loss(self, inputs: Tensors) -> Tensors:
        imitation, regularizers = score(self, inputs)
        results = {"imitation_loss": imitation}
        for name, penalty in PENALTIES.items():
            value = getattr(self, name) * penalty(self.network) if getattr(self, name) else 0.0
            results[f"{name}_penalty"] = tf.cast(value, imitation.dtype)
        return {"loss": tf.add_n([*results.values(), regularizers])} | results

    def _example(self) -> tuple[Arrays, Arrays]:
        examples = _dataset.Examples(self._spaces)
        examples.add([bytes(examples.row.itemsize)])
        batches = Batches(self, [examples])
        inputs = batches.draw(np.random.default_rng(0), 1)
        return {name: rows[0] for name, rows in inputs.items()}, batches.shared

    def _batch_inputs(self, batch: Any) -> tuple[Arrays, Arrays]:
        raise TypeError(
            "Imitation learns in `fit`, from problems or a data set. For a loop of your own, "
            "apply `kn.losses.any_good_action_loss` or another objective to `agent.network`."
        )

    def _burst_length(self) -> int:
        chosen = _BURST_UPDATES if self.steps_per_execution == "auto" else self.steps_per_execution
        return min(int(chosen), self.batches_per_epoch)

    def _log_step(self) -> int:
        """Updates, since training on a data set need take no environment step."""
        return self.updates

    def _describe(self) -> dict[str, str]:
        count = sum(map(len, self._data.values()))
        size = sum(len(examples) * examples.row.itemsize for examples in self._data.values())
        text = f"{count:,} examples of {len(self._data)} problems, {size / 1e6:,.1f} MB"
        return super()._describe() | {"Data set": text}
