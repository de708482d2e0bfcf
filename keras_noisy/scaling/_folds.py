"""Switches the folded layers of an agent between raw units and scaled ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_noisy.layers import layers_by_path
from keras_noisy.scaling._affine import (
    Affine,
    Counterparts,
    Values,
    assign,
    current,
    with_counterparts,
)
from keras_noisy.scaling._folded import FoldedInput
from keras_noisy.scaling._intercept import Interceptor, intercepting
from keras_noisy.scaling._outputs import FoldedOutput


class Folds:
    """The first and last layers of users' networks. With none, every method does nothing."""

    def __init__(self, inputs: list[FoldedInput], outputs: list[FoldedOutput]) -> None:
        self.inputs = inputs
        self.outputs = outputs

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def variables(self) -> list[keras.Variable]:
        return [x.variable for x in self.inputs] + [x.layer.statistics for x in self.outputs]

    def within(self, model: keras.Model) -> "Folds":
        """Returns those that belong to one model."""
        layers = set(map(id, layers_by_path(model).values()))
        return Folds(
            [x for x in self.inputs if id(x.affine.layer) in layers],
            [x for x in self.outputs if id(x.affines[0].layer) in layers],
        )

    def scaled_weights(self, copies: Sequence[Counterparts] = ()) -> Values:
        values: Values = {}
        for fold, affine in self._affines(copies):
            fold.to_scaled(affine, values)
        return values

    @contextlib.contextmanager
    def reading_scaled_weights(self, copies: Sequence[Counterparts] = ()) -> Iterator[None]:
        """Within the block, the networks compute their function from `scaled_weights`."""
        hosts: dict[int, tuple[Affine, list[FoldedInput | FoldedOutput]]] = {}
        for fold, affine in self._affines(copies):
            if affine.hosts:
                hosts.setdefault(id(affine.layer), (affine, []))[1].append(fold)
        pairs: list[tuple[keras.layers.Layer, Interceptor]] = []
        for affine, folds in hosts.values():
            interceptor = functools.partial(_call_scaled, folds)
            pairs += [(host, interceptor) for host in affine.hosts]
        with intercepting(pairs):
            yield

    @contextlib.contextmanager
    def learning(self, copies: Sequence[Counterparts]) -> Iterator[None]:
        """Within the block, the variables themselves hold the scaled weights."""
        assign(self.scaled_weights(copies))
        try:
            with self.reading_scaled_weights(copies):
                yield
        finally:
            values: Values = {}
            for fold, affine in self._affines(copies):
                fold.to_raw(affine, values)
            assign(values)

    @contextlib.contextmanager
    def trying(self, copies: Sequence[Counterparts]) -> Iterator[None]:
        """As `learning`, but puts the weights back as they were."""
        scaled = self.scaled_weights(copies)
        before = {key: (variable, current({}, variable)) for key, (variable, _) in scaled.items()}
        assign(scaled)
        try:
            with self.reading_scaled_weights(copies):
                yield
        finally:
            assign(before)

    def _affines(
        self, copies: Sequence[Counterparts]
    ) -> Iterator[tuple[FoldedInput | FoldedOutput, Affine]]:
        for fold in self.inputs:
            for affine in with_counterparts(fold.affine, copies):
                yield fold, affine
        for output in self.outputs:
            for own in output.affines:
                for affine in with_counterparts(own, copies):
                    yield output, affine


def _call_scaled(
    folds: list[FoldedInput | FoldedOutput],
    call: Callable[..., Any],
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A network of one layer has both its input and its output there."""
    for fold in folds:
        if isinstance(fold, FoldedInput):
            inputs = fold.standardize(inputs)
    outputs = call(inputs, *args, **kwargs)
    for fold in folds:
        if isinstance(fold, FoldedOutput):
            outputs = fold.scale_result(outputs)
    return outputs
