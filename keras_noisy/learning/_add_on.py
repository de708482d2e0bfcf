"""The base of add-ons."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from keras_noisy._common import configs
from keras_noisy._common.parts import constructor_arguments
from keras_noisy.envs import Spaces
from keras_noisy.exploration import Strategy
from keras_noisy.learning._objective import Objective
from keras_noisy.learning._step import Nest, Step
from keras_noisy.networks import Builder, Networks, Target
from keras_noisy.replay import Transition


class AddOnNetworks:
    """An agent's networks, as an add-on's `build_networks` sees them."""

    def __init__(self, networks: Networks) -> None:
        self._networks = networks

    def add(
        self,
        name: str,
        model: keras.layers.Layer,
        *,
        target: Target | None = None,
        inputs: Sequence[Sequence[int]] | None = (),
    ) -> Nest:
        """Adds a network of the add-on, as `Agent.add_network` adds one of the algorithm."""
        network = self._networks.add(
            name, model, target=target, inputs=inputs, is_recurrent=False, draws=None
        )
        return network.example_outputs

    def get(self, name: str) -> keras.Model:
        """Returns a network that was added before, such as "network", to share its layers."""
        return self._networks.get(name).model


class AddOn:
    """Brings networks, objectives, a change to the batch or logs to any agent.

    Override the hooks that you need, and pass `add_ons=[...]` to an agent. Whatever the algorithm,
    a hook's `batch` is a `kn.Transition` of tensors, whose rewards are divided by
    `step.return_scale`, and whose `weight` is 0 for a row that is only padding. For `Imitation` it
    has observations and their masks alone.

    The hooks that get a `step` are traced, as a loss is. Keep all that training changes in the
    weights of your networks: the agent saves those, and sends them to its workers. To load such an
    agent from a file, register the class with `keras.saving.register_keras_serializable`.

    Examples:
        >>> class Jitter(kn.agents.AddOn):
        ...     def augment(self, observation, step):
        ...         return observation + 0.01 * step.normal(observation.shape)
        >>> agent = kn.agents.DQN(add_ons=[Jitter()])
    """

    def build_networks(self, spaces: Spaces, builder: Builder, networks: AddOnNetworks) -> None:
        """Override it to call `networks.add(name, model)` for each network that the add-on needs.

        `spaces` and `builder` are as in `Agent.build_networks`. The networks see single steps, also
        in a recurrent agent. The algorithm does not train them.
        """

    def objectives(self) -> list[Objective]:
        """Override it to list losses that run after the algorithm's, in each update.

        Each has its own optimizer state, and is logged as `NAME_loss`. `trains=None` means the
        add-on's own networks. A list may name the algorithm's too, as an auxiliary task would.
        """
        return []

    def reward_bonus(self, batch: Transition, step: Step) -> tf.Tensor:
        """Override it to return what is added to `batch.reward`, `(B,)`, before any loss sees it.

        It runs on each batch from a replay, and once on each rollout. Neither the stored rewards
        nor the logged returns change. It sees observations that are not augmented.
        """
        return keras.ops.zeros_like(batch.reward)

    def augment(self, observation: Nest, step: Step) -> Nest:
        """Override it to return a batch of raw observations, changed, in the same shape.

        It runs when `reward_bonus` does, on the observations and again on the next observations.
        Every loss sees the results. The agent still acts on what the environment shows.
        """
        return observation

    def logs(self, batch: Transition, step: Step) -> Mapping[str, tf.Tensor]:
        """Override it to return scalars, or values `(B,)`, whose means are then logged."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, from the attributes of the same names.

        They may be plain values and Keras objects.
        """
        return constructor_arguments(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Makes an instance from what `get_config` returned."""
        return cls(**configs.deserialize(config))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


def checked_add_ons(add_ons: object) -> list[AddOn] | None:
    """Returns an agent's argument as a list, or `None` if it has no add-on."""
    if add_ons is None:
        return None
    listed: list[Any] = list(add_ons) if isinstance(add_ons, list | tuple) else [add_ons]
    if any(isinstance(add_on, Strategy) for add_on in listed):
        raise TypeError(f"A strategy goes into `exploration`. Received: add_ons={add_ons!r}")
    if not all(isinstance(add_on, AddOn) for add_on in listed):
        raise TypeError(
            "`add_ons` must be a list of instances of `kn.agents.AddOn` subclasses. "
            f"Received: {add_ons!r}"
        )
    return listed or None
