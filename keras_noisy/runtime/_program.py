"""A list of NumPy calls, sorted by how often each must run."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# A function, the slot of its first argument, that of its second, and that of its result. It is a
# plain tuple, since unpacking one is the fastest. In place of a second slot, `_UNARY` says that
# there is none, and `_MANY` that the first entry is a list of slots.
Instruction = tuple[Callable[..., np.ndarray], Any, int, int]
_UNARY = -1
_MANY = -2


class Stage(enum.IntEnum):
    """How often a value changes: never, with the weights, with held noise, or at each call."""

    CONSTANT = 0
    WEIGHTS = 1
    HELD = 2
    CALL = 3


class _Call(NamedTuple):
    function: Callable[..., np.ndarray]
    slots: Sequence[int]


class Program:
    """Records calls whose arguments and results lie in numbered slots.

    Attributes:
        values: A typical value for each slot. Each call is made once, when it is recorded.
        stages: The stage of each slot.
    """

    def __init__(self) -> None:
        self.values: list[np.ndarray] = []
        self.stages: list[Stage] = []
        self._calls: dict[int, _Call] = {}
        self._alternatives: dict[int, int] = {}

    def store(self, value: np.ndarray, stage: Stage) -> int:
        """Returns a new slot that holds an argument, a weight or a constant."""
        self.values.append(value)
        self.stages.append(stage)
        return len(self.values) - 1

    def call(self, function: Callable[..., np.ndarray], *slots: int) -> int:
        """Returns a new slot for the result of a call."""
        stage = max((self.stages[slot] for slot in slots), default=Stage.CONSTANT)
        result = self.store(function(*(self.values[slot] for slot in slots)), stage)
        self._calls[result] = _Call(function, slots)
        return result

    def shape(self, slot: int) -> tuple[int, ...]:
        return np.shape(self.values[slot])

    def is_fixed(self, slot: int) -> bool:
        """Whether the value usually stays the same from one call of the program to the next."""
        return self.stages[slot] is not Stage.CALL

    def offer(self, slot: int, alternative: int) -> None:
        """Notes another way to the same value. Call it before any call reads `slot`."""
        self._alternatives[slot] = alternative

    def finish(self, outputs: Sequence[int]) -> tuple[dict[Stage, list[Instruction]], list[int]]:
        """Returns the instructions that the outputs need, and the slots of those outputs.

        An alternative is taken if it leaves fewer instructions for each call.
        """
        taken: dict[int, int] = {}
        needed = self._needed(outputs, taken)
        for slot, alternative in reversed(self._alternatives.items()):
            if slot in needed:
                tried = self._needed(outputs, taken | {slot: alternative})
                if self._cost(tried) < self._cost(needed):
                    taken[slot] = alternative
                    needed = tried
        instructions: dict[Stage, list[Instruction]] = {stage: [] for stage in Stage}
        for result in sorted(needed):
            function, slots = self._calls[result]
            arguments = [taken.get(slot, slot) for slot in slots]
            instructions[self.stages[result]].append(_instruction(function, arguments, result))
        return instructions, [taken.get(slot, slot) for slot in outputs]

    def _needed(self, outputs: Sequence[int], taken: Mapping[int, int]) -> set[int]:
        needed = set()
        waiting = list(outputs)
        while waiting:
            slot = waiting.pop()
            slot = taken.get(slot, slot)
            if slot in self._calls and slot not in needed:
                needed.add(slot)
                waiting += self._calls[slot].slots
        return needed

    def _cost(self, slots: set[int]) -> int:
        return sum(not self.is_fixed(slot) for slot in slots)


def run(instructions: list[Instruction], values: list[np.ndarray]) -> None:
    for function, first, second, result in instructions:
        if second >= 0:
            values[result] = function(values[first], values[second])
        elif second == _UNARY:
            values[result] = function(values[first])
        else:
            values[result] = function(*[values[slot] for slot in first])


def _instruction(function: Callable[..., np.ndarray], slots: list[int], result: int) -> Instruction:
    if len(slots) == 1:
        return function, slots[0], _UNARY, result
    if len(slots) == 2:
        return function, slots[0], slots[1], result
    return function, slots, _MANY, result
