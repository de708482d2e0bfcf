"""Action Schema Networks."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy._common.paths import PathLike
from keras_noisy._common.seeds import seed_stream
from keras_noisy.envs import MASK
from keras_noisy.layers import NoisyDense, copy_model, layers_by_path, noisy_layers
from keras_noisy.planning import _limits, _union
from keras_noisy.planning._env import ALONE, COUNTS, SHARED, ProblemSpace
from keras_noisy.planning._modules import Modules
from keras_noisy.planning._reading import blaming, read_domain
from keras_noisy.planning._wiring import pools_of
from keras_noisy.saving import migrate_asnet_config

Tensor = Any

# Training problems are too small to show many loops, so a network hardly learns to leave one. A
# loop comes from a near tie, which this much of the log of the counts breaks. Clear choices stand.
_REPEAT_PENALTY = 0.5


class _Features(NamedTuple):
    """The inputs of the first layer. Features have the shape `(items, B, size)`."""

    propositions: Tensor
    actions: Tensor
    wiring: dict[str, Tensor]


@register
class ASNet(keras.Model):
    """A policy network for every problem of one PDDL domain (Toyer et al., 2018 and 2020).

    Action layers and proposition layers alternate. An action's module reads the propositions in
    its schema's slots. A proposition's module max-pools the actions that use it, for each slot
    that it can fill. Each also sees its own previous features. Weights belong to a schema or a
    predicate and never to an object, so their number does not depend on the problem.

    It maps a batch of observations from `kn.planning.load` to logits `(B, actions)`. Its config
    holds the schemas, so it loads without the file and without plado.

    Args:
        domain: The domain's PDDL file.
        heuristics: Whether each action also gets its landmark flags and its execution count, which
            inform it beyond its receptive field. Load the problems with `heuristics=True` too.
        hidden_units: The width of each module.
        proposition_layers: Their number. Each extends the receptive field by one action.
        dropout: The rate after each hidden layer, in training.
        seed: Seeds the initial weights and the dropout. `None` follows
            `keras.utils.set_random_seed`.
    """

    #: Tells `Imitation` that one call can take a list of batches, each of one problem.
    takes_lists = True

    def __init__(
        self,
        domain: PathLike | Mapping[str, Any],
        *,
        heuristics: bool = False,
        hidden_units: int = 16,  # This and the next two are the papers' values.
        proposition_layers: int = 2,
        dropout: float = 0.1,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Half precision would round the wiring's indices.
        super().__init__(**{"name": "asnet", **kwargs, "autocast": False})
        self.hidden_units = checks.integer("hidden_units", hidden_units)
        self.proposition_layers = checks.integer("proposition_layers", proposition_layers)
        self.dropout = checks.number("dropout", dropout, 0, 0.99)
        self.seed = checks.optional_integer("seed", seed, 0)
        self.heuristics = checks.flag("heuristics", heuristics)
        self._digests: tuple[tuple[str, int], ...] = ()
        if isinstance(domain, Mapping):
            schemas = domain
        else:
            read = read_domain(domain).schemas
            schemas = {schema.name: schema.slots for schema in read}
            with blaming(domain):
                _limits.MODULES.check(len(schemas) + len(pools_of(schemas)))
            self._digests = tuple((schema.name, schema.digest) for schema in read)
        self._schemas = tuple((name, tuple(map(tuple, schemas[name]))) for name in sorted(schemas))
        self.stack = self._make_layers()
        self.built = True

    def _make_layers(self) -> list[Modules]:
        """Returns layers of actions and of propositions in turn. The last one gives the logits."""
        slots = {f"slots_{name}": len(atoms) for name, atoms in self._schemas}
        pools = {f"pools_{name}": len(uses) for name, uses in pools_of(dict(self._schemas)).items()}
        width = self.hidden_units
        modules = functools.partial(Modules, seeds=seed_stream(self.seed), dtype=self.dtype_policy)
        hidden = functools.partial(modules, width=width, dropout=self.dropout)
        # A proposition starts with two flags, and an action with its legality and any heuristics.
        proposition_size = 2
        action_size = 5 if self.heuristics else 1
        layers = []
        for depth in range(1, self.proposition_layers + 1):
            actions = hidden(
                slots,
                neighbour_size=proposition_size,
                own_size=action_size,
                name=f"actions_{depth}",
            )
            propositions = hidden(
                pools, neighbour_size=width, own_size=proposition_size, name=f"propositions_{depth}"
            )
            layers += [actions, propositions]
            proposition_size = width
            action_size = width
        logits = modules(
            slots, neighbour_size=width, own_size=width, width=None, dropout=0.0, name="logits"
        )
        return [*layers, logits]

    def call(self, inputs: Any, training: bool = False) -> Any:
        """Returns logits for a batch, or a list of them for a list of equal-sized batches.

        A list is faster: each of its batches is of one problem, so its rows share their wiring.
        """
        if not isinstance(inputs, list):
            return ops.transpose(self._logits(self._read(inputs, is_shared=False), training))
        parts = [self._read(batch, is_shared=True) for batch in inputs]
        if len(parts) == 1:
            return [ops.transpose(self._logits(parts[0], training))]

        wirings = [part.wiring for part in parts]
        slots = list(dict(self.stack[0].counts))
        pools = list(dict(self.stack[1].counts))
        action_places = _union.places(wirings, slots)
        proposition_places = _union.places(wirings, pools)
        joined = _Features(
            propositions=_union.join_items([x.propositions for x in parts], proposition_places),
            actions=_union.join_items([x.actions for x in parts], action_places),
            wiring=_union.join_tables(wirings, slots, proposition_places)
            | _union.join_tables(wirings, pools, action_places),
        )
        logits = self._logits(joined, training)
        return [ops.transpose(ops.take(logits, places, axis=0)) for places in action_places]

    def _read(self, inputs: Any, is_shared: bool) -> _Features:
        """Returns the input features of the propositions and of the actions, and the wiring.

        A table of the wiring has a last axis for the batch, unless all rows share it.
        """
        self._check(inputs)
        wiring = {}
        for key, tables in inputs.items():
            if len(tables.shape) <= 2:
                continue
            if is_shared or tables.shape[0] == 1:
                _require_one_problem(tables)
                wiring[key] = ops.cast(tables[0], "int32")
            else:
                wiring[key] = ops.cast(ops.moveaxis(tables, 0, -1), "int32")

        def features(*values: Tensor) -> Tensor:
            """Items come first and the batch second, so that a gather moves whole blocks."""
            return ops.stack([ops.transpose(ops.cast(x, self.compute_dtype)) for x in values], -1)

        actions = [inputs[MASK]]
        if self.heuristics:
            alone = ops.cast(inputs[ALONE], "float32")
            shared = ops.cast(inputs[SHARED], "float32")
            count = ops.cast(inputs[COUNTS], "float32")
            # Larger problems have longer episodes, so compress the count. It stays unbounded, so
            # that a policy caught in a loop never sees the same input twice.
            actions += [alone, shared, 1 - ops.maximum(alone, shared), ops.log1p(count)]
        return _Features(features(inputs["truth"], inputs["goal"]), features(*actions), wiring)

    def _logits(self, features: _Features, training: bool) -> Tensor:
        # Each layer updates one kind of item from the other kind, so the two swap roles.
        newest = features.propositions
        previous = features.actions
        for layer in self.stack:
            updated = layer(newest, previous, features.wiring, training=training)
            previous = newest
            newest = updated
        logits = newest[:, :, 0]
        if self.heuristics and not training:  # In training, the network would learn to cancel it.
            return logits - _REPEAT_PENALTY * features.actions[:, :, -1]
        return logits

    def get_config(self) -> dict[str, Any]:
        return {
            "schemas": {name: list(map(list, atoms)) for name, atoms in self._schemas},
            "digests": dict(self._digests),
            "heuristics": self.heuristics,
            "hidden_units": self.hidden_units,
            "proposition_layers": self.proposition_layers,
            "dropout": self.dropout,
            "seed": self.seed,
            # `kn.layers.add_noise` may have replaced modules.
            "noisy": {path: layer.get_config() for path, layer in noisy_layers(self).items()},
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = migrate_asnet_config(config)
        noisy = config.pop("noisy")
        schemas = dict(config.pop("schemas"))
        digests = dict(config.pop("digests"))
        network = cls(schemas, **config)
        network._digests = tuple(digests.items())
        if not noisy:
            return network
        modules = layers_by_path(network)
        replacements = {}
        for path, arguments in noisy.items():
            module = NoisyDense.from_config(arguments)
            module.build_from_config(modules[path].get_build_config())
            replacements[id(modules[path])] = module
        return copy_model(network, replacements)

    def _check(self, inputs: Any) -> None:
        if not (isinstance(inputs, Mapping) and {"truth", "goal", MASK} <= inputs.keys()):
            raise ValueError("ASNet takes the observations of a problem from `kn.planning.load`.")
        self._require_shapes({key: x.shape[1:] for key, x in inputs.items()})

    def check_space(self, space: gym.Space) -> None:
        """Raises if a problem with this observation space does not suit the weights."""
        if not isinstance(space, ProblemSpace):
            return
        self._require_shapes({key: part.shape for key, part in space.items()})
        if COUNTS in space.keys() and not self.heuristics:  # noqa: SIM118 (`in` tests a sample)
            raise ValueError(
                "This ASNet would ignore the problem's heuristics. Give the ASNet "
                "`heuristics=True` too, or load the problem without it."
            )
        # An ASNet that was made from a mapping of schemas has their slots, and no digests.
        slots = {schema.name: tuple(schema.slots) for schema in space.schemas}
        digests = {schema.name: schema.digest for schema in space.schemas}
        changed = {name for name, own in self._schemas if slots.get(name, own) != own}
        changed |= {name for name, own in self._digests if digests.get(name, own) != own}
        if changed:
            raise ValueError(
                f"The actions {sorted(changed)} have other atoms, or another order of parameters, "
                "than in this ASNet's domain, so its weights do not suit them. Use that domain's "
                "file, or make an ASNet of this one."
            )

    def _require_shapes(self, shapes: Mapping[str, Any]) -> None:
        if self.heuristics and COUNTS not in shapes:
            raise ValueError(
                "This ASNet takes heuristics. Load the problem with `heuristics=True`."
            )
        known = dict(self.stack[0].counts + self.stack[1].counts)
        for key, shape in shapes.items():
            if len(shape) > 1 and known.get(key) != shape[1]:
                raise ValueError(
                    f"This ASNet is for a domain with the actions {list(dict(self._schemas))}, and "
                    f"the problem's `{key}` does not fit it. Make an ASNet of the problem's domain."
                )


def _require_one_problem(tables: Tensor) -> None:
    if tf.is_symbolic_tensor(tables):
        return
    values = np.asarray(tables)
    if (values != values[:1]).any():
        raise ValueError(
            "Each batch in a list must be of one problem. Pass a batch of several problems by "
            "itself, not in a list."
        )
