"""What agents with a replay and a target network share."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy._common.seeds import seed_stream
from keras_noisy.agents import _target
from keras_noisy.agents._agent import Agent
from keras_noisy.agents._collector import Experience
from keras_noisy.agents._memory import Memory
from keras_noisy.agents._networks import Seeds
from keras_noisy.agents._passes import Network, Passes, SequencePasses
from keras_noisy.agents._policy import Variant
from keras_noisy.agents._recurrent import Recurrent
from keras_noisy.exploration import ParameterNoise
from keras_noisy.exploration._parameter_noise import ADAPTATION_STEPS
from keras_noisy.layers._samples import NoiseLayout
from keras_noisy.replay import Prioritized, Transition, Uniform
from keras_noisy.replay._storage import Storage
from keras_noisy.replay._transition import to_columns
from keras_noisy.runtime._burst import Arrays, Tensors
from keras_noisy.runtime._compiling import trace

Tensor = Any

_DEFAULT_CAPACITY, _DEFAULT_REPLAY_BYTES = 100_000, 2_000_000_000
# An automatic burst: enough updates to hide the call, few enough steps for a fresh policy.
_BURST_UPDATES, _PRIORITIZED_BURST_UPDATES, _BURST_STEPS, _BURST_BYTES = 64, 32, 256, 32_000_000


class OffPolicyAgent(Agent):
    """Learns by a TD loss on replayed transitions. `DQN` describes the arguments."""

    sequence_length: int | None = None
    burn_in = 0
    #: See `NoiseLayout`.
    _draws_per_pass: int | None = None

    def __init__(
        self,
        network: keras.Model | None,
        *,
        gamma: float,
        n_step: int,
        batch_size: int,
        learning_starts: int,
        updates_per_step: float,
        target_update_interval: int | None,
        tau: float,
        replay: Uniform | None,
        hidden_units: int | Sequence[int] | None,
        noisy: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not isinstance(replay, Uniform | None):
            raise TypeError(
                "`replay` must be a `kn.replay.Uniform(capacity)` or a "
                f"`kn.replay.Prioritized(capacity)`. Received: {replay!r}"
            )
        interval = checks.optional_integer("target_update_interval", target_update_interval)
        self._declare(
            gamma=checks.number("gamma", gamma, 0, 1),
            n_step=checks.integer("n_step", n_step),
            batch_size=checks.integer("batch_size", batch_size),
            learning_starts=checks.integer("learning_starts", learning_starts, 0),
            updates_per_step=checks.positive("updates_per_step", updates_per_step),
            target_update_interval=interval,
            tau=checks.positive("tau", tau, 1),
            replay=replay,
        )
        self._declare_shaping(hidden_units=hidden_units, noisy=noisy)
        # Counted in parts of an update, so that no rounding adds up.
        self._ratio = Fraction(self.updates_per_step).limit_denominator(10**9).as_integer_ratio()
        self._warm_up_left, self._owed, self._unadapted_steps = self.learning_starts, 0, 0
        self._lost_replay = False

    @property
    def replay(self) -> Uniform | None:
        """The replay buffer. A default one exists once the agent is built."""
        return self._resolved.get("replay", self._settings["replay"])

    @property
    def target_network(self) -> keras.Model | None:
        """The slow copy of the network, once the agent is built."""
        return self._models.get("target")

    def compute_td_loss(
        self, batch: Transition, online: Callable[..., Any], target: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss and the replay priority of each transition, both `(B,)`.

        Override it for a variant of the algorithm. It is traced, so use `keras.ops` or `tf`.

        Args:
            batch: Tensors of raw observations. Discrete actions count from 0.
            online: Maps observations to the network's outputs. Each call has its own noise.
                Dropout and the like train in the call on `batch.observation`.
            target: The same for the target network, with no gradient.
        """
        raise NotImplementedError

    def update_target(self, tau: float | None = None) -> None:
        """Moves the target network towards the network by `tau`, or else by the agent's own."""
        self._require_built()
        rate = self.tau if tau is None else checks.number("tau", tau, 0, 1)
        _target.move(self._models["target"], self.network, rate)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        replay = self._memory.replay
        contents = replay.get_state() if self._lends_state else copy.deepcopy(replay.get_state())
        state["replay"] = [type(replay).__name__, replay.capacity, contents]
        owed = [self._owed, self._ratio[1]]
        return state | {"due": [self._warm_up_left, owed, self._unadapted_steps]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        replay = self._memory.replay
        self._memory.end_episodes()
        self._warm_up_left, (owed, parts), self._unadapted_steps = state["due"]
        self._owed, self._lost_replay = owed * self._ratio[1] // parts, "replay" not in state
        if self._lost_replay:
            self._warm_up_left, self._owed = self.learning_starts, 0
            self._build_memory(replay)
            return
        replay.set_state(state["replay"][2])

    def _check_state(self, state: dict[str, Any]) -> None:
        super()._check_state(state)
        replay = self._memory.replay
        if "replay" in state and state["replay"][:2] != [type(replay).__name__, replay.capacity]:
            raise ValueError(
                "Its replay is {}({}), and this agent's is ".format(*state["replay"])
                + f"{replay}. Leave `replay` out, or save with `include_replay=False`."
            )

    def _default_network(self, seeds: Seeds) -> keras.Model:
        raise NotImplementedError

    def _check_outputs(self) -> None:
        """Refuses a network whose outputs the algorithm cannot use."""
        raise NotImplementedError

    def _default_replay(self, capacity: int) -> Uniform:
        return Uniform(capacity)

    def _diagnose(self, passes: Passes) -> Tensors:
        """Returns further results of an update."""
        return {}

    def _build(self) -> None:
        seeds = seed_stream(self._streams.seed_for("networks"))
        network = self._resolve("network", lambda: self._default_network(seeds))
        self._build_policy(network, recurrent=self.sequence_length is not None)
        self._check_outputs()
        target = self._models["target"] = _target.make(self._policy)
        self._pair = network, target
        if self._policy.recurrent:
            self._pair = self._policy.recurrent.sequences, Recurrent(target).sequences
        self._noise_samples: int | None = None
        self._layouts: dict[int, list[NoiseLayout]] = {}
        capacity = min(
            _DEFAULT_CAPACITY, _DEFAULT_REPLAY_BYTES // Storage(1, self._spaces).row_bytes
        )
        self._build_memory(self._resolve("replay", lambda: self._default_replay(capacity)))

    def _build_memory(self, replay: Uniform) -> None:
        self._memory = Memory(
            replay,
            self._spaces,
            self._streams.learn,
            gamma=self.gamma,
            n_step=self.n_step,
            sequence_length=self.sequence_length,
            burn_in=self.burn_in,
        )
        self._auto_length: int | None = None

    def _burst_length(self) -> int:
        if self.steps_per_execution != "auto":
            return int(self.steps_per_execution)
        if self._auto_length is None:
            prioritized = isinstance(self.replay, Prioritized)
            most = _PRIORITIZED_BURST_UPDATES if prioritized else _BURST_UPDATES
            fitting = _BURST_BYTES // sum(array.nbytes for array in self._example()[0].values())
            self._auto_length = max(
                1, min(most, fitting, int(_BURST_STEPS * self.updates_per_step))
            )
        return self._auto_length

    def _steps_until_update(self) -> int:
        earned, parts = self._ratio
        missing = self._burst_length() * parts - self._owed
        return max(1, self._warm_up_left + math.ceil(missing / earned))

    def _observe(self, experience: Experience) -> None:
        if self._lost_replay:
            self._lost_replay = False
            warnings.warn(
                f"This agent was saved without its replay. It collects {self.learning_starts} "
                "steps before it learns again.",
                stacklevel=2,
            )
        self._memory.store(experience)
        self._normalize_by(experience.columns)
        warming = min(self._warm_up_left, experience.steps)
        self._warm_up_left -= warming
        self._owed += (experience.steps - warming) * self._ratio[0]
        self._unadapted_steps += experience.steps

    def _end_episodes(self) -> None:
        self._memory.end_episodes()

    def _learn(self, boundary: str | None) -> Iterator[Arrays]:
        memory, length, parts = self._memory, self._burst_length(), self._ratio[1]
        while len(memory.replay) and self._owed // parts >= (1 if boundary else length):
            count = min(length, self._owed // parts)
            slots, inputs = memory.draw(count, self.batch_size, self.env_steps)
            assert self._learner is not None
            results = self._learner.run(self._with_noise(inputs, self._streams.learn), None, length)
            self._owed -= count * parts
            memory.replay._set_priorities(slots, results.get("priority"))
            yield results
        while len(memory.replay) and self._unadapted_steps >= ADAPTATION_STEPS:
            self._unadapted_steps -= ADAPTATION_STEPS
            for strategy in self._strategies:
                if isinstance(strategy, ParameterNoise):
                    self._adapt(strategy)

    def _adapt(self, strategy: ParameterNoise) -> None:
        policy, rng, rows = self._policy, self._streams.learn, 64
        slots = rng.integers(len(self._memory.replay), size=rows)
        view = list(self._memory.storage.take(slots, self._spaces.fields).values())
        mask = None if self._spaces.mask_key is None else view[-1]
        view += [np.zeros((rows, policy.state_size), np.float32)] if policy.recurrent else []
        outputs = []
        for extra in ([], [strategy._draw(rng, 1, policy.perturbation_size)]):
            variant = Variant(rows, mask is not None, perturbed=bool(extra))
            results = policy.function(variant, self._fallback()).call(*view, *extra)
            outputs.append(dict(zip(policy.names, results, strict=True)))
        strategy._adapt(outputs[0], outputs[1], mask, self.env_steps)

    def _with_noise(self, inputs: Arrays, rng: np.random.Generator) -> Arrays:
        """Adds to some updates' inputs as many noise samples as the loss takes."""
        count, size = inputs["reward"].shape[:2]
        layout = self._noise_layouts(size)[0]
        if not layout.size:
            return inputs
        if self._noise_samples is None:
            row = {name: rows[0] for name, rows in inputs.items()}
            trace(lambda *x: self._loss(dict(zip(row, x, strict=True))), list(row.values()))
        assert self._noise_samples is not None
        noise = layout.draw(rng, count * self._noise_samples)
        return inputs | {"noise": noise.reshape(count, self._noise_samples, -1)}

    def _noise_layouts(self, batch_size: int) -> list[NoiseLayout]:
        if batch_size not in self._layouts:
            networks = self.network, self.target_network
            self._layouts[batch_size] = [
                NoiseLayout(network, batch_size, self._draws_per_pass) for network in networks
            ]
        return self._layouts[batch_size]

    def _one_update(self, columns: Arrays, rng: np.random.Generator) -> tuple[Arrays, Arrays]:
        inputs = self._with_noise({name: column[None] for name, column in columns.items()}, rng)
        return {name: rows[0] for name, rows in inputs.items()}, {}

    def _batch_inputs(self, batch: Transition) -> tuple[Arrays, Arrays]:
        if self._policy.recurrent:
            raise ValueError("A recurrent agent learns from sequences, which only `fit` makes.")
        return self._one_update(to_columns(batch, self._spaces), self._streams.learn)

    def _example(self) -> tuple[Arrays, Arrays]:
        return self._one_update(self._memory.example(self.batch_size), np.random.default_rng(0))

    def _train_on_batch(self, batch: Transition) -> Arrays:
        results = super()._train_on_batch(batch)
        sampled, slots = self._memory.replay._last_sample
        if batch is sampled:
            self._memory.replay._set_priorities(slots, results.get("priority"))
        return results

    def _scheduled_inputs(self, count: int) -> Arrays:
        rates = np.zeros(count, np.float32)
        if interval := self.target_update_interval:
            rates[(-self.updates - 1) % interval :: interval] = self.tau
        return {"target_rate": rates}

    def _loss(self, inputs: Tensors) -> Tensors:
        online, target = map(Network, self._pair, self._noise_layouts(inputs["reward"].shape[0]))
        passes = (SequencePasses if self._policy.recurrent else Passes)(
            self._policy, online, target, inputs
        )
        returned = self.compute_td_loss(passes.batch, passes.online, passes.target)
        shapes = [tuple(part.shape) for part in keras.tree.flatten(returned)]
        if shapes != [tuple(passes.batch.reward.shape)] * 2:
            raise ValueError(
                "`compute_td_loss` must return (loss, priority), each of shape "
                f"{tuple(passes.batch.reward.shape)}. Received: shapes {shapes}"
            )
        self._noise_samples = passes.samples_taken
        loss, priority = passes.reduce(*returned)
        for penalty in passes.penalties or ():
            loss += tf.cast(tf.reduce_sum(penalty), loss.dtype)
        wanted = {"priority": priority} if isinstance(self.replay, Prioritized) else {}
        return {"loss": loss} | wanted | self._diagnose(passes)

    def _after_update(self, inputs: Tensors) -> None:
        with tf.name_scope("move_target"):
            _target.move(self._models["target"], self.network, inputs["target_rate"])

    def _describe(self) -> dict[str, str]:
        replay, row_bytes = self._memory.replay, self._memory.storage.row_bytes
        size = f"{len(replay):,} held, {replay.capacity * row_bytes / 1e6:,.1f} MB when full"
        return super()._describe() | {"Replay": f"{replay}, {size}"}
