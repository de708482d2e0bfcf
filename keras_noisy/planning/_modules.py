"""One layer of an Action Schema Network."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

Tensor = Any


class Modules(keras.layers.Layer):
    """One layer: a dense module for each schema, or for each predicate.

    Args:
        counts: For each wiring table, how many neighbours an item has: its slots or its pools.
        neighbour_size, own_size: The feature widths of a neighbour and of the item itself.
        width: `None` gives one logit.
    """

    def __init__(
        self,
        counts: dict[str, int],
        neighbour_size: int,
        own_size: int,
        width: int | None,
        dropout: float,
        seeds: Iterator[int | None],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.counts = tuple(counts.items())
        dense = []
        for key, count in self.counts:
            module = keras.layers.Dense(
                width or 1,
                activation="elu" if width else None,
                kernel_initializer=keras.initializers.GlorotUniform(next(seeds)),
                name=key.partition("_")[2].replace("/", "_"),
                dtype=self.dtype_policy,
            )
            module.build((None, count * neighbour_size + own_size))
            dense.append(module)
        self.dense = dense
        # One dropout mask per batch: a mask per row would take three quarters of an update's time.
        self.drop = keras.layers.Dropout(
            dropout, (None, 1, None), seed=next(seeds), name="dropout", dtype=self.dtype_policy
        )
        self.built = True

    def call(
        self, others: Tensor, own: Tensor, wiring: dict[str, Tensor], training: bool = False
    ) -> Tensor:
        """Takes `(neighbours, B, size)` and `(items, B, size)`, and returns `(items, B, width)`."""
        is_pooled = self.counts[0][0].startswith("pools")
        if is_pooled:
            # Padding indexes this row of -1. No ELU output is lower, and an empty pool gives -1.
            others = ops.concatenate([others, ops.zeros_like(others[:1]) - 1], 0)
        pairs = zip(self.counts, self.dense, strict=True)
        present = [(wiring[key], module) for (key, _), module in pairs if key in wiring]
        ends = list(itertools.accumulate(table.shape[0] for table, _ in present))
        parts = []
        for (table, module), mine in zip(present, ops.split(own, ends[:-1]), strict=True):
            if not is_pooled:
                seen = _gather(others, table, rank=2)
            elif table.shape[2] == 1:
                seen = _gather(others, table[:, :, 0], rank=2)
            else:
                seen = ops.max(_gather(others, table, rank=3), 2)
            width = table.shape[1] * others.shape[-1]
            seen = ops.reshape(ops.transpose(seen, (0, 2, 1, 3)), (-1, width))
            x = module(ops.concatenate([seen, ops.reshape(mine, (-1, own.shape[-1]))], -1))
            parts.append(ops.reshape(x, (table.shape[0], -1, module.units)))
        return self.drop(ops.concatenate(parts, 0), training=training)


def _gather(items: Tensor, table: Tensor, rank: int) -> Tensor:
    """Returns the `(B, size)` features of each item that `table` lists.

    A table has `rank` axes if the rows of the batch share it, and else a last one for the row.
    """
    if len(table.shape) == rank:
        return ops.take(items, table, axis=0)
    rows = ops.shape(items)[1]
    flat = ops.reshape(items, (-1, items.shape[-1]))
    return ops.take(flat, table * rows + ops.arange(rows, dtype="int32"), axis=0)
