"""Finds the policy that suits an environment or an observation."""

from collections.abc import Iterator
from typing import Any, Protocol

from keras_noisy.acting._policy import Policy
from keras_noisy.envs import Spaces


class Policies(Protocol):
    """The policies of one agent. They share their weights."""

    def of(self, wanted: Spaces) -> Policy:
        """Returns the policy for some spaces, or refuses them."""

    def seeing(self, observation: Any, mask: Any, axes: int) -> Policy:
        """Returns the policy for a user's observation, which has `axes` leading batch axes."""

    def __iter__(self) -> Iterator[Policy]: ...


class OnePolicy:
    """The `Policies` of an agent that acts only in the spaces that it was built for."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def of(self, wanted: Spaces) -> Policy:
        self._policy.spaces.require_same(wanted)
        return self._policy

    def seeing(self, observation: Any, mask: Any, axes: int) -> Policy:
        return self._policy

    def __iter__(self) -> Iterator[Policy]:
        yield self._policy
