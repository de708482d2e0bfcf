"""Delete-relaxation heuristics for the cost to the goal. Importing this module needs Numba."""

from typing import NamedTuple

import numpy as np

from keras_noisy._common import checks
from keras_noisy.planning._tables import Tables

#: Compiles a function at its first call, and keeps the result on disk.
compiled = checks.import_extra("numba", "planning").njit(cache=True)

# The zones of LM-cut, in which a literal may lie.
_UNSEEN, _NEAR_GOAL, _NEAR_STATE = range(3)


class Scratch(NamedTuple):
    """What `explore` fills in.

    Attributes:
        distance: The cost of each literal.
        unmet: How many of each operator's preconditions are not reached.
        supporter: Each operator's costliest precondition.
        total: The sum of the costs of each operator's preconditions.
        heap_keys, heap_items: The literals that wait to be expanded, by their cost.
    """

    distance: np.ndarray
    unmet: np.ndarray
    supporter: np.ndarray
    total: np.ndarray
    heap_keys: np.ndarray
    heap_items: np.ndarray


def scratch_for(tables: Tables) -> Scratch:
    literals = len(tables.users.starts) - 1
    operators = len(tables.outcome)
    pushes = literals + len(tables.gives.items)
    return Scratch(
        distance=np.zeros(literals),
        unmet=np.zeros(operators, np.int32),
        supporter=np.zeros(operators, np.int32),
        total=np.zeros(operators),
        heap_keys=np.zeros(pushes),
        heap_items=np.zeros(pushes, np.int32),
    )


@compiled
def explore(
    tables: Tables, flags: np.ndarray, cost: np.ndarray, is_additive: bool, scratch: Scratch
) -> float:
    """Returns h-add, or else h-max, of the state whose propositions are `flags`."""
    distance, unmet, supporter, total, keys, items = scratch
    needs = tables.needs
    users = tables.users
    gives = tables.gives
    distance[:] = np.inf
    total[:] = 0.0
    for operator in range(len(unmet)):
        unmet[operator] = needs.starts[operator + 1] - needs.starts[operator]

    size = 0
    for index in range(tables.propositions + 1):
        literal = _true_literal(flags, tables.propositions, index)
        distance[literal] = 0.0
        if users.starts[literal + 1] > users.starts[literal]:
            keys[size] = 0.0
            items[size] = literal
            size += 1

    # Dijkstra's algorithm. An operator applies once its last precondition is reached.
    while size:
        reached = keys[0]
        literal = items[0]
        size -= 1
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
            before = total[operator] if is_additive else reached
            offered = before + cost[tables.outcome[operator]]
            for spot in range(gives.starts[operator], gives.starts[operator + 1]):
                given = gives.items[spot]
                if offered < distance[given]:
                    distance[given] = offered
                    _sift_up(keys, items, size, offered, given)
                    size += 1
    return distance[-1]


@compiled
def lm_cut(tables: Tables, flags: np.ndarray, scratch: Scratch) -> tuple[float, np.ndarray]:
    """Returns the LM-cut estimate (Helmert and Domshlak, 2009), and `(2, actions)` flags.

    A landmark is a set of actions, one of which is in every plan. The first row marks actions
    that are a landmark by themselves, and the second those in a landmark with other actions.
    """
    cost = tables.cost.copy()
    estimate = 0.0
    marks = np.zeros((2, len(tables.outcome_starts) - 1), np.int8)
    h_max = explore(tables, flags, cost, False, scratch)
    while 1e-9 < h_max < np.inf:
        cut = _cut(tables, flags, cost, scratch)
        least = np.inf
        row = 0
        for outcome in cut:
            least = min(least, cost[outcome])
            if tables.action[outcome] != tables.action[cut[0]]:
                row = 1
        for outcome in cut:
            cost[outcome] -= least
            marks[row, tables.action[outcome]] = 1
        estimate += least
        h_max = explore(tables, flags, cost, False, scratch)
    if h_max == np.inf:
        estimate = np.inf
    return estimate, marks


@compiled
def _cut(tables: Tables, flags: np.ndarray, cost: np.ndarray, scratch: Scratch) -> list[int]:
    """Returns the outcomes that cross from the state's side into the zero-cost goal zone."""
    users = tables.users
    gives = tables.gives
    givers = tables.givers
    zone = np.full(len(scratch.distance), _UNSEEN, np.int8)
    stack = np.empty(len(scratch.distance), np.int32)

    # Backwards from the goal, through operators that cost nothing.
    goal = len(zone) - 1
    zone[goal] = _NEAR_GOAL
    stack[0] = goal
    size = 1
    while size:
        size -= 1
        literal = stack[size]
        for place in range(givers.starts[literal], givers.starts[literal + 1]):
            operator = givers.items[place]
            if scratch.unmet[operator] or cost[tables.outcome[operator]] > 0:
                continue
            supporter = scratch.supporter[operator]
            if zone[supporter] == _UNSEEN:
                zone[supporter] = _NEAR_GOAL
                stack[size] = supporter
                size += 1

    # Forwards from the state, up to the edge of the goal zone.
    for index in range(tables.propositions + 1):
        literal = _true_literal(flags, tables.propositions, index)
        zone[literal] = _NEAR_STATE
        stack[size] = literal
        size += 1
    cut = [0][:0]  # Numba needs to see the type of an empty list.
    is_in_cut = np.zeros(len(cost), np.bool_)
    while size:
        size -= 1
        literal = stack[size]
        for place in range(users.starts[literal], users.starts[literal + 1]):
            operator = users.items[place]
            if scratch.unmet[operator] or scratch.supporter[operator] != literal:
                continue
            outcome = tables.outcome[operator]
            for spot in range(gives.starts[operator], gives.starts[operator + 1]):
                given = gives.items[spot]
                if zone[given] == _UNSEEN:
                    zone[given] = _NEAR_STATE
                    stack[size] = given
                    size += 1
                elif zone[given] == _NEAR_GOAL and not is_in_cut[outcome]:
                    is_in_cut[outcome] = True
                    cut.append(outcome)
    return cut


@compiled
def _true_literal(flags: np.ndarray, propositions: int, index: int) -> int:
    """Returns the literal that holds for a proposition. The last one always holds."""
    if index == propositions:
        return 2 * propositions
    if flags[index]:
        return index
    return propositions + index


# A heap in two arrays. Numba's `heapq` allocates, which would take most of an estimate's time.


@compiled
def _sift_up(keys: np.ndarray, items: np.ndarray, place: int, key: float, item: int) -> None:
    while place and keys[(place - 1) // 2] > key:
        parent = (place - 1) // 2
        keys[place] = keys[parent]
        items[place] = items[parent]
        place = parent
    keys[place] = key
    items[place] = item


@compiled
def _sift_down(keys: np.ndarray, items: np.ndarray, size: int) -> None:
    """Removes the heap's root: moves the entry at index `size` there, and sifts it down."""
    key = keys[size]
    item = items[size]
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and keys[child + 1] < keys[child]:
            child += 1
        if keys[child] >= key:
            break
        keys[place] = keys[child]
        items[place] = items[child]
        place = child
    keys[place] = key
    items[place] = item
