"""Delete-relaxation heuristics for the cost to the goal. Importing this module needs Numba."""

from typing import NamedTuple

import numpy as np

from keras_noisy._common import checks
from keras_noisy.planning._tables import Tables

#: Compiles a function at its first call, and keeps the result on disk.
compiled = checks.import_extra("numba", "planning").njit(cache=True)


class Scratch(NamedTuple):
    """What `explore` fills in.

    Attributes:
        distance: The cost of each literal.
        unmet: How many of each operator's preconditions are not reached.
        supporter: Each operator's costliest precondition.
    """

    distance: np.ndarray
    unmet: np.ndarray
    supporter: np.ndarray
    total: np.ndarray
    heap_keys: np.ndarray
    heap_items: np.ndarray


def scratch_for(tables: Tables) -> Scratch:
    literals, operators = len(tables.users.starts) - 1, len(tables.outcome)
    pushes = literals + len(tables.gives.items)
    by_operator = np.zeros(operators, np.int32), np.zeros(operators, np.int32), np.zeros(operators)
    return Scratch(np.zeros(literals), *by_operator, np.zeros(pushes), np.zeros(pushes, np.int32))


@compiled
def explore(tables: Tables, flags: np.ndarray, cost: np.ndarray, adds: bool, own: Scratch) -> float:
    """Returns h-add, or without `adds` h-max, of the state whose propositions are `flags`."""
    distance, unmet, supporter, total, keys, items = own
    needs, users, gives, count = tables.needs, tables.users, tables.gives, tables.propositions
    distance[:], total[:], size = np.inf, 0.0, 0
    for operator in range(len(unmet)):
        unmet[operator] = needs.starts[operator + 1] - needs.starts[operator]
    for index in range(count + 1):
        literal = 2 * count if index == count else index if flags[index] else count + index
        distance[literal] = 0.0
        if users.starts[literal + 1] > users.starts[literal]:
            keys[size], items[size], size = 0.0, literal, size + 1
    while size:
        reached, literal, size = keys[0], items[0], size - 1
        _sift_down(keys, items, size)
        if reached > distance[literal]:
            continue
        for place in range(users.starts[literal], users.starts[literal + 1]):
            operator = users.items[place]
            unmet[operator] -= 1
            total[operator] += reached
            if unmet[operator]:
                continue
            supporter[operator] = literal
            offered = (total[operator] if adds else reached) + cost[tables.outcome[operator]]
            for spot in range(gives.starts[operator], gives.starts[operator + 1]):
                given = gives.items[spot]
                if offered < distance[given]:
                    distance[given] = offered
                    _sift_up(keys, items, size, offered, given)
                    size += 1
    return distance[-1]


@compiled
def lm_cut(tables: Tables, flags: np.ndarray, own: Scratch) -> tuple[float, np.ndarray]:
    """Returns the LM-cut estimate (Helmert and Domshlak, 2009), and `(2, actions)` flags.

    A landmark is a set of actions, one of which is in every plan. The first row marks actions
    that are a landmark by themselves, and the second those in a landmark with other actions.
    """
    cost, estimate = tables.cost.copy(), 0.0
    marks = np.zeros((2, len(tables.outcome_starts) - 1), np.int8)
    rest = explore(tables, flags, cost, False, own)
    while 1e-9 < rest < np.inf:
        cut = _cut(tables, flags, cost, own)
        least, is_shared = np.inf, 0
        for outcome in cut:
            least = min(least, cost[outcome])
            is_shared |= tables.action[outcome] != tables.action[cut[0]]
        for outcome in cut:
            cost[outcome] -= least
            marks[is_shared, tables.action[outcome]] = 1
        estimate, rest = estimate + least, explore(tables, flags, cost, False, own)
    return (np.inf if rest == np.inf else estimate), marks


@compiled
def _cut(tables: Tables, flags: np.ndarray, cost: np.ndarray, own: Scratch) -> list[int]:
    """Returns the outcomes that cross from the state's side into the zero-cost goal zone."""
    users, gives, givers, count = tables.users, tables.gives, tables.givers, tables.propositions
    unseen, near_goal, near_state = 0, 1, 2
    zone, stack = np.zeros(len(own.distance), np.int8), np.empty(len(own.distance), np.int32)
    zone[-1], stack[0], size = near_goal, len(zone) - 1, 1
    while size:
        literal, size = stack[size - 1], size - 1
        for place in range(givers.starts[literal], givers.starts[literal + 1]):
            operator = givers.items[place]
            before = own.supporter[operator]
            if not (own.unmet[operator] or cost[tables.outcome[operator]] > 0 or zone[before]):
                zone[before], stack[size], size = near_goal, before, size + 1
    for index in range(count + 1):
        literal = 2 * count if index == count else index if flags[index] else count + index
        zone[literal], stack[size], size = near_state, literal, size + 1
    cut, is_in_cut = [0][:0], np.zeros(len(cost), np.bool_)
    while size:
        literal, size = stack[size - 1], size - 1
        for place in range(users.starts[literal], users.starts[literal + 1]):
            operator = users.items[place]
            if own.unmet[operator] or own.supporter[operator] != literal:
                continue
            for spot in range(gives.starts[operator], gives.starts[operator + 1]):
                given, outcome = gives.items[spot], tables.outcome[operator]
                if zone[given] == unseen:
                    zone[given], stack[size], size = near_state, given, size + 1
                elif zone[given] == near_goal and not is_in_cut[outcome]:
                    is_in_cut[outcome] = True
                    cut.append(outcome)
    return cut


# A heap in two arrays. Numba's `heapq` allocates, which would take most of an estimate's time.


@compiled
def _sift_up(keys: np.ndarray, items: np.ndarray, place: int, key: float, item: int) -> None:
    while place and keys[(place - 1) // 2] > key:
        parent = (place - 1) // 2
        keys[place], items[place], place = keys[parent], items[parent], parent
    keys[place], items[place] = key, item


@compiled
def _sift_down(keys: np.ndarray, items: np.ndarray, size: int) -> None:
    """Removes the heap's root: moves the entry at index `size` there, and sifts it down."""
    key, item, place = keys[size], items[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and keys[child + 1] < keys[child]:
            child += 1
        if keys[child] >= key:
            break
        keys[place], items[place], place = keys[child], items[child], child
    keys[place], items[place] = key, item
