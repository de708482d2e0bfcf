"""The one convention for a loss: it sees `(return - offset) / scale`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.layers import OutputUnits, ReturnScale, returns_in
from keras_noisy.networks import Network, Networks, layers_of
from keras_noisy.runtime import Arrays
from keras_noisy.scaling import _moves as moves
from keras_noisy.scaling._outliers import FEWEST_TO_JUDGE, Limits
from keras_noisy.scaling._outputs import (
    FAR_LEVEL,
    FoldedOutput,
    InsideOutput,
    Move,
    Output,
    OutsideOutput,
    ScaleOutputs,
    shifted,
)
from keras_noisy.scaling._rewards import Returns, RewardHistory

# A user's network learns returns of these scales as they are. The first is that of a rare reward
# of about 1, and the second that of rewards of a few units at each step.
_NEAR_SCALES = 1 / 100, 8.0


class ReturnSettings(NamedTuple):
    """How an agent scales its rewards.

    Attributes:
        setting: Its `normalize_rewards`.
        may_fold: Whether the last layers of a user's network may hold the scale.
        user_models: The networks that the user has passed.
        scale_outputs: Its hook, if the acting network estimates returns.
        gamma, n_step: The discount, and the most rewards that a row sums.
        least_scale: As in `RewardHistory`.
    """

    setting: bool | str
    may_fold: bool
    user_models: list[keras.Model]
    scale_outputs: ScaleOutputs | None
    gamma: float
    n_step: int
    least_scale: float | str


class ReturnScaling:
    """Holds the units of an agent's losses, and every output that estimates returns.

    The offset is 0 unless the values lie so far from 0 that float32 could not tell actions apart.
    It is taken off as a potential, `reward - offset * (1 - discount)`, so it changes no error and
    no policy, whether or not episodes terminate.

    Attributes:
        history: `None` if rewards are not scaled.
        measured: What the history gave last, with the scale that is in use.
        units: Holds the scale and the offset.
        limits: Holds the `Limits` of the rewards, so that workers get them with the weights.
    """

    def __init__(self, networks: Networks, settings: ReturnSettings) -> None:
        self.outputs: list[Output] = []
        self.history: RewardHistory | None = None
        self.units = keras.Variable([1.0, 0.0], dtype="float32", trainable=False, name="units")
        self.limits = keras.Variable(np.array(Limits()), dtype="float64", trainable=False)
        self.read_variables()
        self._settings = settings
        self._scalings: dict[str, ScaleOutputs] = {}
        self._outside: OutsideOutput | None = None
        self._folded: list[str] = []
        self._inside: list[ReturnScale] = []
        self.measured = Returns()
        if settings.setting is not False:
            self.history = RewardHistory(settings.gamma, settings.least_scale)
            self._find_outputs(networks)
        self.adopt_scale()

    @property
    def folded(self) -> list[FoldedOutput]:
        return [output for output in self.outputs if isinstance(output, FoldedOutput)]

    @property
    def statistics(self) -> list[keras.Variable]:
        return [layer.statistics for layer in self._inside]

    @property
    def scale(self) -> Any:
        return self.units[0] if self.history else 1.0

    @property
    def offset(self) -> Any:
        return self.units[1] if self.history else 0.0

    # On the host.

    def read_variables(self) -> None:
        """Call it after assigning to `units` or `limits`. Each burst reads a copy of them."""
        self._units = self.units.numpy().tolist()
        self._limits = Limits(*self.limits.numpy().tolist())

    def set_units(self, scale: float, offset: float) -> None:
        units = np.array([scale, offset], np.float32)
        if units.tolist() != self._units:
            self.units.assign(units)
            self._units = units.tolist()

    def adopt_scale(self) -> None:
        """Takes the scale that the networks were trained with, until the history has its own."""
        measured = [x.layer.read() for x in self.outputs]
        scale = next((units.scale for units in measured if units.seen > 0), 1.0)
        self.set_units(scale, self._units[1])

    def measure(self, memory: float, seen: int, has_learned: bool, is_young: bool) -> None:
        """Moves the scale of a loss, which no output depends on."""
        assert self.history is not None
        returns = self.history.measure(memory)
        if is_young:
            self.adopt_scale()
        scale, offset = self._units
        if self._may_stay_raw(returns) and (scale == 1 or not has_learned):
            returns = Returns(scale=1.0, level=0.0, peak=returns.peak)
        elif is_young:
            returns = returns._replace(scale=max(returns.scale, scale))
        elif has_learned and not moves.is_off(scale, returns.scale) and self.measured.peak:
            returns = returns._replace(scale=scale)
        self.measured = returns
        self.set_units(returns.scale, offset)
        self._limits = self.history.limits if seen >= FEWEST_TO_JUDGE else Limits()
        self.limits.assign(np.array(self._limits))

    def next_move(self, seen: int, may_change_offset: bool) -> Move:
        """Moves the offset, and returns where the outputs are to follow."""
        returns = self.measured
        scale, old_offset = self._units
        offset = old_offset
        if may_change_offset and not returns.is_level_free:
            offset = 0.0
        elif may_change_offset and abs(returns.level - offset) > FAR_LEVEL * scale:
            offset = float(np.float32(returns.level)) if self._has_values else 0.0
        if offset != old_offset:
            self.set_units(scale, offset)
        return Move(OutputUnits(scale, returns.level, seen, returns.peak), old_offset, offset)

    def scale_rewards(self, columns: Arrays) -> Arrays:
        """Returns a burst's columns, with their raw rewards as a loss sees them."""
        if self.history is None or "reward" not in columns:
            return columns
        scale, offset = self._units
        limits = self._limits
        rewards = columns["reward"].astype(np.float64)
        if "discount" not in columns:  # These are single steps, which a worker has not counted.
            discount = self._settings.gamma * ~columns["terminated"]
            rewards = limits.apply(rewards)
        elif limits.has_wild or offset:
            discount, fewest, most = self._spans(columns["discount"].astype(np.float64))
            is_wild_alone = limits.apply(rewards) != rewards
            rewards = np.where(is_wild_alone, limits.apply(rewards, fewest, most), rewards)
        if offset:
            rewards = rewards - offset * (1 - discount)
        return columns | {"reward": (rewards / scale).astype(np.float32)}

    # In a trace.

    @contextlib.contextmanager
    def in_loss(self) -> Iterator[None]:
        """Within the block, a default network gives returns in the units of a loss."""
        with returns_in(self._inside, unit=self.scale, offset=self.offset):
            yield

    def for_loss(self, name: str, outputs: Any) -> Any:
        """Brings the outputs of any other network into the units of a loss."""
        if name not in self._scalings:
            return outputs
        return self._scalings[name](outputs, self._own_scale(name) / self.scale)

    @contextlib.contextmanager
    def in_policy(self) -> Iterator[None]:
        """Within the block, a default network leaves the offset out, so that actions differ."""
        with returns_in(self._inside, unit=None, offset=self.offset):
            yield

    def for_policy(self, outputs: Any) -> Any:
        """Returns the acting network's outputs in the rewards' units, without the offset."""
        if "network" not in self._scalings or "network" in self._folded:
            return outputs
        return self._scalings["network"](outputs, self._own_scale("network"))

    def for_user(self, outputs: Any) -> Any:
        """As `for_policy`, with the offset."""
        outputs = self.for_policy(outputs)
        if "network" not in self._scalings or not self.offset:
            return outputs
        return shifted(outputs, self.offset, self._scalings["network"])

    def _own_scale(self, name: str) -> Any:
        if name in self._folded:
            return 1.0
        assert self._outside is not None
        return self._outside.layer.statistics[0]

    def _find_outputs(self, networks: Networks) -> None:
        settings = self._settings
        others: dict[str, Network] = {}
        for name, network in networks.online.items():
            is_users = network.model in settings.user_models
            layers = _layers_in(network.model, is_users)
            self._inside += layers
            if name in networks.targets:
                self._inside += _layers_in(networks.targets[name].model, is_users)
            self.outputs += [InsideOutput(x, [network]) for x in layers if x.trainable]
            if name == "network":
                scaling = settings.scale_outputs
            else:
                scaling = _times if name in networks.value_names else None
            if scaling and not layers and _has_returns(network, scaling):
                self._scalings[name] = scaling
                others[name] = network
        self.outputs.sort(key=lambda output: output.layer.power != 1)
        self._has_inside = bool(self.outputs)
        self._has_values = bool(self.outputs or others)
        for name, network in list(others.items()):
            fold = FoldedOutput(ReturnScale(), [network], [self._scalings[name]])
            if settings.setting == "auto" and settings.may_fold and _can_fold(fold, self.folded):
                self.outputs.append(fold)
                self._folded.append(name)
                del others[name]
        # A file of an agent with no inside layer has this one, even if no output needs it.
        is_needed = "network" in others or (others and settings.may_fold)
        if is_needed or not self.outputs:
            scalings = [self._scalings[name] for name in others]
            layer = ReturnScale(name="return_scale")
            self._outside = OutsideOutput(layer, list(others.values()), scalings)
            self._outside.gave_returns = settings.setting == "auto"
            self.outputs.append(self._outside)
            networks.models.append(layer)
        else:
            self._scalings = {name: x for name, x in self._scalings.items() if name not in others}

    def _may_stay_raw(self, returns: Returns) -> bool:
        settings = self._settings
        if settings.setting != "auto" or not settings.user_models or self._has_inside:
            return False
        is_near = _NEAR_SCALES[0] <= returns.scale <= _NEAR_SCALES[1]
        return is_near and abs(returns.level) <= 4 * FAR_LEVEL * max(returns.scale, 1 / 4)

    def _spans(self, discount: np.ndarray) -> Sequence[np.ndarray]:
        """Returns each row's exact discount, and the least and the most that its weights add to."""
        gamma = self._settings.gamma
        powers = gamma ** np.arange(self._settings.n_step + 1)
        totals = np.cumsum(powers[:-1])
        matches = np.abs(discount[..., None] - powers[1:]) <= 1e-6 * powers[1:]
        is_known = matches.sum(-1) == 1
        steps = matches.argmax(-1)
        return (
            np.where(is_known, powers[1:][steps], discount),
            np.where(is_known, totals[steps], 1),
            np.where(is_known, totals[steps], totals[-1]),
        )


def _layers_in(model: keras.layers.Layer, is_users: bool) -> list[ReturnScale]:
    """A default network that a user has wrapped is, scale and all, a part of their function."""
    found = layers_of(ReturnScale, model)
    return [layer for layer in found if not is_users or layer in model.layers]


def _times(outputs: Any, scale: Any) -> Any:
    return outputs * tf.cast(scale, outputs.dtype)


def _has_returns(network: Network, scale_outputs: ScaleOutputs) -> bool:
    ones = tf.nest.map_structure(tf.ones_like, network.example_outputs)
    scaled = tf.nest.flatten(scale_outputs(ones, tf.constant(2.0)))
    return any(np.any(np.asarray(part) != 1) for part in scaled)


def _can_fold(fold: FoldedOutput, earlier: list[FoldedOutput]) -> bool:
    taken = {id(affine.layer) for other in earlier for affine in other.affines}
    return bool(fold.affines) and all(
        affine.kernels[0].trainable and id(affine.layer) not in taken for affine in fold.affines
    )
