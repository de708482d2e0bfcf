"""One network as the policy for problems of different sizes."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from keras_noisy.acting import Policy
from keras_noisy.envs import Spaces
from keras_noisy.imitation._dataset import sizes_of
from keras_noisy.networks import check_space, require_scores


class PoliciesBySize:
    """One policy for each problem size. All share the first policy's weights.

    Attributes:
        first: The policy that the agent was built with.
        by_sizes: The policies, in order of creation.
    """

    def __init__(self, first: Policy) -> None:
        self.first = first
        self.by_sizes = {sizes_of(first.spaces): first}
        self._by_shapes: dict[Hashable, Policy] = {}

    def __iter__(self) -> Iterator[Policy]:
        return iter(self.by_sizes.values())

    def of(self, wanted: Spaces) -> Policy:
        """Returns the policy for a problem's spaces, or refuses spaces that the network lacks."""
        first = self.first
        check_space(first.network.model, wanted)
        sizes = sizes_of(wanted)
        if sizes in self.by_sizes:
            return self.by_sizes[sizes]
        if not (wanted.actions.discrete and first.spaces.actions.discrete):
            first.spaces.require_same(wanted)
            return first
        try:
            network = dataclasses.replace(first.network, spaces=wanted)
            actions = wanted.actions
            outputs = network.example_outputs
            require_scores(network.model, outputs, [actions.size], "logits", actions.space)
        except ValueError as error:
            raise ValueError(
                f"{error}\nThis agent was built for {first.spaces!s:.300}. Problems may differ "
                "in size only if the network takes any size, as `kn.planning.ASNet` does."
            ) from error
        self.by_sizes[sizes] = dataclasses.replace(first, network=network)
        return self.by_sizes[sizes]

    def seeing(self, observation: Any, mask: ArrayLike | None, axes: int) -> Policy:
        """Returns the policy for a user's observation, which has `axes` leading batch axes."""
        if not self.first.spaces.actions.discrete:
            return self.first
        # An invalid observation goes to the first policy, whose checks explain the error.
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
            key = _shapes_of(observation, axes), _shapes_of(mask, 0)
            if key not in self._by_shapes:
                self._by_shapes[key] = self._inferred(observation, mask, axes)
            return self._by_shapes[key]
        return self.first

    def _inferred(self, observation: Any, mask: ArrayLike | None, axes: int) -> Policy:
        known = self.first.spaces
        found = _resized(known, observation, mask, axes)
        if _leaf_shapes(found) == _leaf_shapes(known) and found.actions.size == known.actions.size:
            return self.first
        if sizes_of(found) not in self.by_sizes and mask is None and found.mask_leaf is None:
            # With no mask, only the network's output tells the number of actions.
            network = dataclasses.replace(self.first.network, spaces=found)
            [size] = network.example_outputs.shape[1:]
            actions = spaces.Discrete(size, start=found.actions.space.start)
            found = Spaces(found.observation_space, actions, found.mask_key)
        return self.of(found)


def _leaf_shapes(known: Spaces) -> list[Hashable]:
    return [(leaf.path, leaf.space.shape) for leaf in known.leaves]


def _shapes_of(observation: Any, axes: int) -> Hashable:
    """Returns the nested shapes of an observation, after its first `axes` axes, as a key."""
    if isinstance(observation, Mapping):
        return tuple((key, _shapes_of(observation[key], axes)) for key in sorted(observation))
    if isinstance(observation, tuple):
        return tuple(_shapes_of(part, axes) for part in observation)
    return np.shape(observation)[axes:]


def _resized(known: Spaces, observation: Any, mask: ArrayLike | None, axes: int) -> Spaces:
    """Returns `known` resized to `observation`. The action count changes only with a mask."""
    if mask is None and known.mask_leaf is not None:
        mask = known.mask_leaf.pick(observation)
    actions = known.actions.space
    if mask is not None:
        actions = spaces.Discrete(np.shape(mask)[-1], start=actions.start)
    return Spaces(_fitted(known.observation_space, observation, axes), actions, known.mask_key)


def _fitted(space: Any, value: Any, axes: int) -> spaces.Space:
    """Returns a space like `space` that has the shapes of `value`, after its first `axes` axes."""
    if isinstance(space, spaces.Dict):
        # Keep the known key order: a single-input network concatenates the parts in that order.
        keys = [key for key in {**space.spaces, **value} if key in value]
        return spaces.Dict([(key, _fitted(space.get(key), value[key], axes)) for key in keys])
    if isinstance(space, spaces.Tuple):
        pairs = zip(space, value, strict=True)
        return spaces.Tuple([_fitted(part, entry, axes) for part, entry in pairs])
    example = np.asarray(value, getattr(space, "dtype", None))[(0,) * axes]
    if isinstance(space, spaces.Discrete):
        return space
    if isinstance(space, spaces.MultiDiscrete):
        if example.shape == space.shape:
            return space
        # Unpacking fails unless all entries have one range; otherwise the resized space is unknown.
        [count] = np.unique(space.nvec)
        [start] = np.unique(space.start)
        return spaces.MultiDiscrete(
            np.full_like(example, count), start=np.full_like(example, start)
        )
    # A policy is test-run on a value within the bounds, so these bounds keep any indices valid.
    return spaces.Box(np.asarray(example), np.asarray(example), dtype=example.dtype.type)
