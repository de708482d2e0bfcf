"""The integer tables that tell a shared-weight network how one problem is connected."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np

from keras_noisy.planning import _limits
from keras_noisy.planning._task import Task


def pools_of(schemas: Mapping[str, Sequence[Sequence[str]]]) -> dict[str, list[tuple[str, int]]]:
    """Returns, for each predicate in order, the schemas and slots that it can fill."""
    pools: dict[str, list[tuple[str, int]]] = {}
    for name in sorted(schemas):
        for index, slot in enumerate(schemas[name]):
            pools.setdefault(slot[0], []).append((name, index))
    return dict(sorted(pools.items()))


def wiring(task: Task) -> dict[str, np.ndarray]:
    """Returns a table for each schema that has actions, and each predicate with propositions.

    `slots_SCHEMA` is `(actions, slots)` and holds indices of propositions. `pools_PREDICATE` is
    `(propositions, pools, longest pool)` and holds action indices, padded with the action count.
    """
    pools = pools_of({schema.name: schema.slots for schema in task.domain.schemas})
    first_action = _first_indices(task.actions)
    rows: dict[str, list[list[int]]] = {}
    for (schema, *_), slots in zip(task.actions, task.slots, strict=True):
        rows.setdefault(schema, []).append(slots)
    tables = {f"slots_{name}": np.array(slots, np.int32) for name, slots in rows.items()}

    counts = collections.Counter(atom[0] for atom in task.propositions)
    connections = 0
    for predicate, first_proposition in _first_indices(task.propositions).items():
        # Each use is (proposition, pool, place in that pool, action).
        uses = []
        for pool, (schema, slot) in enumerate(pools[predicate]):
            filled: dict[int, int] = {}
            for action, slots in enumerate(rows.get(schema, ()), first_action.get(schema, 0)):
                proposition = slots[slot] - first_proposition
                place = filled.get(proposition, 0)
                filled[proposition] = place + 1
                uses.append((proposition, pool, place, action))
        propositions, pool_numbers, places, actions = np.array(uses).T
        shape = counts[predicate], len(pools[predicate]), int(places.max()) + 1
        connections += math.prod(shape)
        _limits.PREDICATE_CONNECTIONS.check(math.prod(shape), f"the predicate `{predicate}`")
        _limits.CONNECTIONS.check(connections, is_partial=True)
        table = np.full(shape, len(task.actions), np.int32)
        table[propositions, pool_numbers, places] = actions
        tables[f"pools_{predicate}"] = table
    return tables


def _first_indices(items: Sequence[tuple[str, ...]]) -> dict[str, int]:
    """Returns where each schema's actions, or each predicate's atoms, begin in a sorted list."""
    first: dict[str, int] = {}
    for index, item in enumerate(items):
        first.setdefault(item[0], index)
    return first
