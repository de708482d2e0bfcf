"""Joins an agent's add-ons to its networks, its objectives and its updates."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from keras_noisy._common.parts import plain_attributes
from keras_noisy.learning._add_on import AddOn, AddOnNetworks
from keras_noisy.learning._inputs import BurstFeed
from keras_noisy.learning._objective import AddOnObjective, Objective, checked_shapes, reduced
from keras_noisy.learning._optimizers import require_objectives
from keras_noisy.learning._step import Nest, Step
from keras_noisy.networks import Builder, Networks
from keras_noisy.runtime import Tensors

#: The result of an update that holds its largest reward bonus, in the environment's units.
LARGEST_BONUS = "_largest_bonus"


class AddOns:
    """The add-ons of one built agent. With none, every method leaves its arguments as they are.

    Making it adds the add-ons' networks to `networks`, which must hold the algorithm's already.

    Attributes:
        variables: Those of the add-ons' networks, but for any that the algorithm's networks share.
    """

    def __init__(self, add_ons: Sequence[AddOn], networks: Networks, builder: Builder) -> None:
        self._add_ons = list(add_ons)
        self.variables: list[keras.Variable] = []
        self._own_variables: list[list[keras.Variable]] = []
        for add_on in add_ons:
            known = _variables_by_id(networks.models)
            _require_unshared_arguments(add_on, known)
            add_on.build_networks(networks.spaces, builder, AddOnNetworks(networks))
            own = [v for key, v in _variables_by_id(networks.models).items() if key not in known]
            self._own_variables.append(own)
            self.variables += own

    def constants(self) -> list[dict[str, str]]:
        """Returns the add-ons' plain attributes as text, since a trace holds them as constants."""
        return [plain_attributes(add_on) for add_on in self._add_ons]

    def with_objectives(
        self, algorithms: list[Objective], trainable: Sequence[keras.Variable]
    ) -> list[Objective]:
        """Returns the algorithm's objectives, kept off the add-ons' weights, then the add-ons'."""
        if not self._add_ons:
            return algorithms
        require_objectives(algorithms)
        excluded = set(map(id, self.variables))
        others = [variable for variable in trainable if id(variable) not in excluded]
        objectives = [
            dataclasses.replace(objective, trains=others) if objective.trains is None else objective
            for objective in algorithms
        ]
        for add_on, own in zip(self._add_ons, self._own_variables, strict=True):
            for objective in _objectives_of(add_on, own):
                if objective.name in [earlier.name for earlier in objectives]:
                    raise ValueError(
                        f"{type(add_on).__name__} has an objective named {objective.name!r}, and "
                        "so does the algorithm or another add-on. Give each its own name."
                    )
                objectives.append(objective)
        return objectives

    def begin_burst(self, shared: Tensors, feed: BurstFeed, step: Step) -> Tensors:
        """Returns a burst's shared data, changed if it holds the steps, as a rollout does."""
        if feed.shares_steps:
            shared, _ = self._change(shared, feed, step)
        return shared

    def begin_update(self, data: Tensors, feed: BurstFeed, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the data for an update's losses, and the add-ons' results."""
        results: Tensors = {}
        if not feed.shares_steps:
            data, results = self._change(data, feed, step)
        for add_on in self._defining("logs"):
            minibatch = feed.transitions(data)
            logs = _checked_logs(add_on, add_on.logs(minibatch.batch, step), taken=results)
            owner = f"{type(add_on).__name__}'s logs"
            results |= reduced(checked_shapes(logs, minibatch.weight, owner), minibatch.weight)
        return data, results

    def _change(self, data: Tensors, feed: BurstFeed, step: Step) -> tuple[Tensors, Tensors]:
        results = {}
        paying = self._defining("reward_bonus")
        if paying:
            if "reward" not in data:
                raise ValueError(
                    f"{type(paying[0]).__name__} defines `reward_bonus`, and this agent learns "
                    "from no rewards. Leave it out, or give it to an agent such as DQN or PPO."
                )
            batch = feed.transitions(data).batch
            bonuses = [_checked_bonus(x, x.reward_bonus(batch, step), batch.reward) for x in paying]
            bonus = tf.add_n(bonuses)
            reward = data["reward"]
            data = data | {
                "reward": reward + tf.cast(tf.reshape(bonus, reward.shape), reward.dtype)
            }
            results[LARGEST_BONUS] = tf.reduce_max(tf.abs(bonus)) * step.return_scale
        for add_on in self._defining("augment"):
            data = feed.with_observations(data, functools.partial(_augmented, add_on, step))
        return data, results

    def _defining(self, hook: str) -> list[AddOn]:
        default = getattr(AddOn, hook)
        return [add_on for add_on in self._add_ons if getattr(type(add_on), hook) is not default]


def _variables_by_id(layers: Sequence[keras.layers.Layer]) -> dict[int, keras.Variable]:
    return {id(variable): variable for layer in layers for variable in layer.variables}


def _require_unshared_arguments(add_on: AddOn, known: Mapping[int, keras.Variable]) -> None:
    """Keras would load a layer that two constructors were given as two layers."""
    arguments = keras.tree.flatten(add_on.get_config())
    layers = [argument for argument in arguments if isinstance(argument, keras.layers.Layer)]
    if _variables_by_id(layers).keys() & known.keys():
        raise ValueError(
            f"{type(add_on).__name__} was given layers that another network of the agent has too, "
            "so a saved agent could not be loaded. Take them in `build_networks`, as in "
            '`networks.get("network").get_layer(name)`.'
        )


def _objectives_of(add_on: AddOn, own: list[keras.Variable]) -> list[AddOnObjective]:
    name = type(add_on).__name__
    listed = add_on.objectives()
    if not (isinstance(listed, list | tuple) and all(isinstance(x, Objective) for x in listed)):
        raise ValueError(
            f"`{name}.objectives` must return a list of `kn.agents.Objective`. "
            f"Received: {listed!r:.200}"
        )
    objectives = []
    for objective in listed:
        if objective.trains is None and not own:
            raise ValueError(
                f"The objective {objective.name!r} would train nothing, since {name} has no "
                'network. Add one in `build_networks`, or pass `trains`, such as `["network"]`.'
            )
        trains = own if objective.trains is None else objective.trains
        fields = vars(dataclasses.replace(objective, trains=trains))
        objectives.append(AddOnObjective(**fields))
    return objectives


def _checked_bonus(add_on: AddOn, bonus: tf.Tensor, reward: tf.Tensor) -> tf.Tensor:
    shape = getattr(bonus, "shape", None)
    if shape is None or tuple(shape) != tuple(reward.shape):
        received = repr(bonus) if shape is None else f"shape {tuple(shape)}"
        raise ValueError(
            f"`{type(add_on).__name__}.reward_bonus` must return a value for each row, of shape "
            f"{tuple(reward.shape)}. Received: {received:.200}"
        )
    return tf.cast(bonus, tf.float32)


def _augmented(add_on: AddOn, step: Step, observation: Nest) -> Nest:
    wanted = _shapes(observation)  # The hook may change a dict in place.
    changed = add_on.augment(observation, step)
    if _shapes(changed) != wanted:
        raise ValueError(
            f"`{type(add_on).__name__}.augment` must return observations of the shape that it got, "
            f"{wanted}. Received: {_shapes(changed)}"
        )
    return changed


def _shapes(nest: Nest) -> Nest:
    """Returns the shape of each part, and `None` for a part that is no tensor."""
    return tf.nest.map_structure(lambda x: x.shape.as_list() if tf.is_tensor(x) else None, nest)


def _checked_logs(add_on: AddOn, logs: object, taken: Tensors) -> Mapping[str, tf.Tensor]:
    name = type(add_on).__name__
    if not isinstance(logs, Mapping):
        raise ValueError(f"`{name}.logs` must return a dict. Received: {logs!r:.200}")
    clashes = logs.keys() & {"loss", "priority", "stop", *taken}
    if clashes:
        raise ValueError(f"`{name}.logs` returns {sorted(clashes)}, which is taken. Rename it.")
    return logs
