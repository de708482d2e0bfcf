"""The integer tables that tell a shared-weight network how one problem is connected."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_noisy.planning._task import Task

# The network gathers a feature vector per entry: at width 16, this limit is 320 MB per state.
_MOST_ENTRIES = 5_000_000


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
    users: list[dict[tuple[str, int], list[int]]] = [
        {pool: [] for pool in pools[atom[0]]} for atom in task.propositions
    ]
    rows: dict[str, list[list[int]]] = {}
    for index, (action, slots) in enumerate(zip(task.actions, task.slots, strict=True)):
        rows.setdefault(action[0], []).append(slots)
        for slot, proposition in enumerate(slots):
            users[proposition][action[0], slot].append(index)
    tables = {f"slots_{name}": np.array(slots, np.int32) for name, slots in rows.items()}
    for predicate in sorted({atom[0] for atom in task.propositions}):
        own = [u for atom, u in zip(task.propositions, users, strict=True) if atom[0] == predicate]
        shape = len(own), len(own[0]), max(len(pool) for u in own for pool in u.values())
        if np.prod(shape) > _MOST_ENTRIES:
            raise ValueError(
                f"`{predicate}` needs over {_MOST_ENTRIES:,} connections. Use fewer objects."
            )
        table = tables[f"pools_{predicate}"] = np.full(shape, len(task.actions), np.int32)
        for row, used in zip(table, own, strict=True):
            for entries, pool in zip(row, used.values(), strict=True):
                entries[: len(pool)] = pool
    return tables
