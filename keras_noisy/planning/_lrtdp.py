"""Labelled real-time dynamic programming (Bonet and Geffner, 2003). Importing it needs Numba."""

import time
from typing import NamedTuple

import numpy as np

from keras_noisy.planning._heuristics import Scratch, compiled, explore, scratch_for
from keras_noisy.planning._tables import Tables

# A state is solved when a backup changes no value reachable under its policy by more than this.
_RESIDUAL = 1e-4
# A full graph takes about 200 MB, and is then cleared.
_MOST_NODES = 2_000_000
_MOST_STATE_BYTES = 100_000_000
_EDGES_PER_NODE = 4
_LONGEST_TRIAL = 5000
# The number of backups between checks of the deadline.
_SLICE = 2000
# The search draws outcomes with a linear congruential generator of its own.
_MULTIPLIER = 48271
_MODULUS = 2**31 - 1
# The entries of `_Graph.counters`.
_NODES, _EDGES, _STAMP, _RANDOM, _IS_FULL = range(5)


class _Graph(NamedTuple):
    """The states met so far. An edge is one outcome of a legal action.

    Attributes:
        counters: Indexed by `_NODES` and the like.
        slots: A hash table of node indices plus one, so that 0 means empty.
        first, last: The range of a node's edges. `first` is -1 until it is expanded.
        stamp: Marks the nodes that the running check has seen.
    """

    counters: np.ndarray
    slots: np.ndarray
    states: np.ndarray
    value: np.ndarray
    solved: np.ndarray
    first: np.ndarray
    last: np.ndarray
    stamp: np.ndarray
    edge_outcome: np.ndarray
    edge_target: np.ndarray
    dead_end_cost: float


class Search:
    """Solves states on demand, guided by h-add, and caches their values between queries.

    That heuristic may overestimate, so a value is that of a good policy, not always the best.
    """

    def __init__(self, tables: Tables, dead_end_cost: float) -> None:
        self._tables = tables
        self._dead_end_cost = dead_end_cost
        self._scratch = scratch_for(tables)
        self._clear()
        # Compile up front, so that compilation does not count against a query's time limit.
        _solve(tables, self._graph, self._scratch, np.zeros(tables.propositions, np.int8), 0)

    def value(self, flags: np.ndarray, deadline: float) -> float:
        """Returns the expected cost from the state whose propositions are `flags`."""
        flags = np.ascontiguousarray(flags)
        while True:
            if self._graph.counters[_IS_FULL]:
                self._clear()
            value = _solve(self._tables, self._graph, self._scratch, flags, _SLICE)
            if value >= 0:
                return value
            if time.monotonic() > deadline:
                raise TimeoutError

    def _clear(self) -> None:
        words = self._tables.propositions // 64 + 1
        size = min(_MOST_NODES, _MOST_STATE_BYTES // (8 * words))
        self._graph = _Graph(
            counters=np.zeros(5, np.int64),
            slots=np.zeros(2 * size, np.int32),
            states=np.zeros((size, words), np.int64),
            value=np.zeros(size),
            solved=np.zeros(size, bool),
            first=np.zeros(size, np.int32),
            last=np.zeros(size, np.int32),
            stamp=np.zeros(size, np.int32),
            edge_outcome=np.zeros(_EDGES_PER_NODE * size, np.int32),
            edge_target=np.zeros(_EDGES_PER_NODE * size, np.int32),
            dead_end_cost=self._dead_end_cost,
        )


@compiled
def _solve(tables: Tables, graph: _Graph, scratch: Scratch, flags: np.ndarray, work: int) -> float:
    """Runs trials for about `work` backups. Returns the state's value, or -1 if it is unsolved."""
    root = _node(tables, graph, scratch, flags)
    trail = np.empty(_LONGEST_TRIAL, np.int32)
    while work > 0 and not (graph.solved[root] or graph.counters[_IS_FULL]):
        node = root
        length = 0
        while not graph.solved[node] and length < _LONGEST_TRIAL:
            trail[length] = node
            length += 1
            work -= 1
            value, edge = _backup(tables, graph, scratch, node)
            graph.value[node] = value
            if edge < 0:
                break
            graph.counters[_RANDOM] = (graph.counters[_RANDOM] * _MULTIPLIER + 1) % _MODULUS
            left = graph.counters[_RANDOM] / _MODULUS - tables.chance[graph.edge_outcome[edge]]
            while left > 0 and _goes_on(tables, graph, node, edge):
                edge += 1
                left -= tables.chance[graph.edge_outcome[edge]]
            node = graph.edge_target[edge]
        while length:
            length -= 1
            work -= _check_solved(tables, graph, scratch, trail[length])
            if not graph.solved[trail[length]]:
                break
    if graph.solved[root] and not graph.counters[_IS_FULL]:
        return graph.value[root]
    return -1.0


@compiled
def _check_solved(tables: Tables, graph: _Graph, scratch: Scratch, root: int) -> int:
    """Marks the greedy policy's reachable states as solved if converged. Returns their count."""
    graph.counters[_STAMP] += 1
    stamp = graph.counters[_STAMP]
    graph.stamp[root] = stamp
    has_converged = True
    waiting = [root]
    seen = [root][:0]  # Numba needs to see the type of an empty list.
    while waiting:
        node = waiting.pop()
        if graph.solved[node]:
            continue
        seen.append(node)
        value, edge = _backup(tables, graph, scratch, node)
        if abs(value - graph.value[node]) > _RESIDUAL:
            has_converged = False
            continue
        while edge >= 0:
            target = graph.edge_target[edge]
            if graph.stamp[target] != stamp:
                graph.stamp[target] = stamp
                waiting.append(target)
            if not _goes_on(tables, graph, node, edge):
                break
            edge += 1
    for node in seen[::-1]:
        if has_converged:
            graph.solved[node] = True
        else:
            graph.value[node] = _backup(tables, graph, scratch, node)[0]
    return len(seen)


@compiled
def _backup(tables: Tables, graph: _Graph, scratch: Scratch, node: int) -> tuple[float, int]:
    """Returns the best action's cost and its first edge. The edge is -1 if giving up is best."""
    if graph.first[node] < 0:
        _expand(tables, graph, scratch, node)
    outcomes = graph.edge_outcome
    targets = graph.edge_target
    actions = tables.action
    best = graph.dead_end_cost
    chosen = -1
    # The expected cost so far, and the first edge, of the action that the loop has reached.
    total = 0.0
    start = graph.first[node]
    for edge in range(graph.first[node], graph.last[node]):
        outcome = outcomes[edge]
        total += tables.chance[outcome] * (tables.cost[outcome] + graph.value[targets[edge]])
        if edge + 1 == graph.last[node] or actions[outcomes[edge + 1]] != actions[outcome]:
            if total < best:
                best = total
                chosen = start
            total = 0.0
            start = edge + 1
    return best, chosen


@compiled
def _goes_on(tables: Tables, graph: _Graph, node: int, edge: int) -> bool:
    """Whether the next edge is another outcome of the same action."""
    action = tables.action[graph.edge_outcome[edge]]
    return edge + 1 < graph.last[node] and tables.action[graph.edge_outcome[edge + 1]] == action


@compiled
def _expand(tables: Tables, graph: _Graph, scratch: Scratch, node: int) -> None:
    """Adds an edge for each outcome of each legal action, or notes that the graph is full."""
    count = tables.propositions
    counters = graph.counters
    effects = tables.effects
    graph.first[node] = counters[_EDGES]
    graph.last[node] = counters[_EDGES]
    room = min(len(graph.value) - counters[_NODES], len(graph.edge_target) - counters[_EDGES])
    if room <= len(tables.action):
        counters[_IS_FULL] = 1
        return
    holds = np.zeros(2 * count + 2, np.int8)  # Whether each literal holds.
    after = np.empty(count, np.int8)
    for index in range(count):
        holds[index] = graph.states[node, index >> 6] >> (index & 63) & 1
        holds[count + index] = 1 - holds[index]
    holds[2 * count] = 1
    for action in range(len(tables.outcome_starts) - 1):
        if not _all_hold(holds, tables.preconditions.starts, tables.preconditions.items, action):
            continue
        for outcome in range(tables.outcome_starts[action], tables.outcome_starts[action + 1]):
            for index in range(count):
                after[index] = holds[index]
            for value in range(2):  # What is both deleted and added ends up true.
                for operator in range(*_span(tables.operator_starts, outcome)):
                    if _all_hold(holds, tables.needs.starts, tables.needs.items, operator):
                        for place in range(*_span(effects.starts, operator)):
                            if (effects.items[place] < count) == value:
                                after[effects.items[place] % count] = value
            graph.edge_outcome[counters[_EDGES]] = outcome
            graph.edge_target[counters[_EDGES]] = _node(tables, graph, scratch, after)
            counters[_EDGES] += 1
    graph.last[node] = counters[_EDGES]


@compiled
def _node(tables: Tables, graph: _Graph, scratch: Scratch, flags: np.ndarray) -> int:
    """Returns the node of a state. A new one starts at the heuristic's value."""
    new = graph.counters[_NODES]
    states = graph.states
    if new + 1 == len(graph.value):
        graph.counters[_IS_FULL] = 1
        return 0
    digest = 0
    for word in range(states.shape[1]):
        bits = 0
        for index in range(64 * word, min(64 * word + 64, len(flags))):
            bits |= np.int64(flags[index]) << (index & 63)  # type: ignore[assignment]
        states[new, word] = bits
        digest = (digest ^ bits ^ bits >> 31) * 6364136223846793005
    slot = (digest >> 24 & 0xFFFFFFFFFF) % len(graph.slots)
    while graph.slots[slot]:
        known = graph.slots[slot] - 1
        word = 0
        while word < states.shape[1] and states[known, word] == states[new, word]:
            word += 1
        if word == states.shape[1]:
            return known
        slot = (slot + 1) % len(graph.slots)
    graph.slots[slot] = new + 1
    graph.counters[_NODES] = new + 1
    estimate = explore(tables, flags, tables.cost, True, scratch)
    graph.value[new] = min(estimate, graph.dead_end_cost)
    graph.first[new] = -1
    graph.solved[new] = estimate == 0 or estimate == np.inf  # The goal, or a sure dead end.
    # Fall back to h-max: if an overestimate looked like a dead end, search would never revisit it.
    if graph.dead_end_cost <= estimate < np.inf:
        graph.value[new] = explore(tables, flags, tables.cost, False, scratch)
    return new


@compiled
def _all_hold(holds: np.ndarray, starts: np.ndarray, literals: np.ndarray, index: int) -> bool:
    place = starts[index]
    while place < starts[index + 1] and holds[literals[place]]:
        place += 1
    return place == starts[index + 1]


@compiled
def _span(starts: np.ndarray, index: int) -> tuple[int, int]:
    return starts[index], starts[index + 1]
