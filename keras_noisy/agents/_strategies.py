"""Checks an agent's exploration against its algorithm and its network."""

from typing import Any

from keras_noisy.agents._policy import Policy
from keras_noisy.exploration import LayerNoise, ParameterNoise, Strategy


def as_list(exploration: Any) -> list[Strategy] | None:
    if exploration is None:
        return None
    strategies = list(exploration) if isinstance(exploration, list | tuple) else [exploration]
    if not all(isinstance(strategy, Strategy) for strategy in strategies):
        raise TypeError(
            "`exploration` must be a strategy such as `kn.exploration.EpsilonGreedy(0.1)`, or a "
            f"list of them. Received: {exploration!r}"
        )
    return strategies


def fitted(chosen: list[Strategy], family: str, policy: Policy) -> list[Strategy]:
    """Returns the strategies to run, each followed by its sub-exploration."""
    strategies = []
    for strategy in chosen:
        strategies.append(strategy)
        if isinstance(strategy, ParameterNoise):
            strategies += strategy._companions(policy.spaces.actions.continuous)
    for strategy in strategies:
        if strategy._suits is not None and family not in strategy._suits:
            raise ValueError(
                f"{type(strategy).__name__} is for {' and '.join(strategy._suits)} agents, and "
                f"this is a {family} agent. Pass `exploration=None` for one that suits it."
            )
        if isinstance(strategy, LayerNoise) and not policy.noise_layout.size:
            raise ValueError(
                "LayerNoise needs noisy layers, and the network has none. Add some with "
                "`kn.layers.add_noise(network)`, or pass `exploration=None`."
            )
    return strategies
