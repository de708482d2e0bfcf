"""Stops a network from passing between agents that would read different actions from it.

For a `Box` of size `d`, most agents take a network's `(B, d)` outputs as the actions, and SAC takes
their `tanh`. The shapes are the same, so each agent records its reading on the network.
"""

import keras

_ATTRIBUTE = "_keras_noisy_squashed"


def read_as_actions(network: keras.Model) -> None:
    """Records that the outputs are actions, and refuses a network whose outputs SAC squashes."""
    if _is_squashed(network) is True:
        raise ValueError(
            f"'{network.name}' is the actor of a SAC, which acts on the `tanh` of its outputs. "
            "This agent acts on the outputs themselves, so its actions would differ. Pass "
            '`keras.Sequential([network, keras.layers.Activation("tanh")])` to keep them.'
        )
    setattr(network, _ATTRIBUTE, False)


def read_as_squashed(network: keras.Model, is_saved: bool) -> None:
    """Records that the actions are the outputs' `tanh`, and refuses another agent's network.

    Args:
        network: An actor that gives means alone.
        is_saved: Whether it comes from a saved SAC, which acted on the `tanh` whatever its origin.
    """
    if _is_squashed(network) is False and not is_saved:
        raise ValueError(
            f"'{network.name}' is the network of another agent, which acts on its outputs. SAC "
            "acts on their `tanh`, so its actions would differ. Go on with `TD3(network)` or "
            "`PPO(network)`, which keep the actions, or give SAC a new actor."
        )
    setattr(network, _ATTRIBUTE, True)


def _is_squashed(network: keras.Model) -> bool | None:
    """Returns how an agent has read the outputs, or `None` if none is known to have."""
    if hasattr(network, _ATTRIBUTE):
        return getattr(network, _ATTRIBUTE)
    # A default network that was saved or copied alone loses the record, but keeps its names. SAC's
    # own default has twice the outputs, so it is never asked about.
    layer_names = {layer.name for layer in network.layers}
    if network.name in ("policy_network", "actor") and {"hidden_1", "head"} <= layer_names:
        return False
    return None
